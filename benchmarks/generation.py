"""New tokens per second of GPT-2 124M beside transformers' `generate`, on a GPU in bf16 or else on a CPU in fp32.

The weights are random, and no token ends a sequence. The prompts of a batch have different lengths. Prefill is timed,
but compilation and graph capture are not: they are part of the first call, which is reported separately.
"""

import argparse
import contextlib
import functools
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from harness import print_header, print_row

LIBRARIES = ("lexkiln", "transformers, default cache", "transformers, static cache")
BATCH_SIZES = (1, 32)
TEMPERATURES = {"greedy": 0.0, "sampled": 0.8}
TOP_K = 50
VOCAB_SIZE = 50257
MIN_PROMPT_LENGTH = 8
MAX_PROMPT_LENGTH = 128
NEW_TOKEN_COUNTS = {"cuda": 128, "cpu": 32}
REPEAT_COUNT = 2  # The fastest call counts, so a recompilation in the first one does not.

GenerateFunction = Callable[[float], list[list[int]]]  # From the temperature to the new ids of each prompt.


class Contestant(NamedTuple):
    library: str
    batch_size: int
    device_type: str


def create_prompts(batch_size: int) -> list[list[int]]:
    generator = np.random.default_rng(0)
    lengths = generator.integers(MIN_PROMPT_LENGTH, MAX_PROMPT_LENGTH + 1, batch_size)
    return [generator.integers(VOCAB_SIZE, size=length).tolist() for length in lengths]


def build_lexkiln_function(prompts: list[list[int]], device: torch.device, dtype: torch.dtype) -> GenerateFunction:
    from lexkiln.distributed.mesh import SINGLE_RANK_GROUP
    from lexkiln.distributed.parameter_spec import create_weight_initializer, materialize_parameters
    from lexkiln.inference.config import GenerationConfig
    from lexkiln.inference.generation import BatchGenerator
    from lexkiln.models.config import GptConfig
    from lexkiln.models.gpt import GptForCausalLM
    from lexkiln.training.device import setup_inference_device

    setup_inference_device("cuda" if device.type == "cuda" else "cpu")
    model_config = GptConfig(family="gpt2", layers=12, hidden=768, heads=12, context=1024, vocab_size=VOCAB_SIZE)
    model = GptForCausalLM(model_config, SINGLE_RANK_GROUP, dtype).eval()
    materialize_parameters(model, create_weight_initializer(0), SINGLE_RANK_GROUP, device, dtype)
    generators = {}
    for temperature in TEMPERATURES.values():
        config = GenerationConfig(
            max_new_tokens=NEW_TOKEN_COUNTS[device.type], temperature=temperature, top_k=TOP_K, batch_size=len(prompts)
        )
        generators[temperature] = BatchGenerator(model, prompts, config, VOCAB_SIZE, eos_token_ids=())
    return lambda temperature: generators[temperature].generate_completions()


def build_transformers_function(
    prompts: list[list[int]], device: torch.device, dtype: torch.dtype, has_static_cache: bool
) -> GenerateFunction:
    """With the static cache on a GPU, transformers compiles its decoding step and replays it as a CUDA graph."""
    import transformers

    with device:
        model: Any = transformers.GPT2LMHeadModel(transformers.GPT2Config(eos_token_id=None))
    model.to(dtype).eval()
    width = max(map(len, prompts))
    input_ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    attention_mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device)

    def generate(temperature: float) -> list[list[int]]:
        sampling = {"do_sample": True, "temperature": temperature, "top_k": TOP_K} if temperature else {}
        output_ids = model.generate(
            input_ids,
            attention_mask=attention_mask,
            max_new_tokens=NEW_TOKEN_COUNTS[device.type],
            cache_implementation="static" if has_static_cache else None,
            **sampling,
        )
        return output_ids[:, width:].tolist()

    return generate


@functools.cache
def get_generate_function(contestant: Contestant) -> GenerateFunction:
    prompts = create_prompts(contestant.batch_size)
    device = torch.device(contestant.device_type)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    if contestant.library == "lexkiln":
        return build_lexkiln_function(prompts, device, dtype)
    return build_transformers_function(prompts, device, dtype, "static" in contestant.library)


def measure_call_seconds(contestant: Contestant, temperature: float) -> float:
    """Return the duration of one call, which ends with the new ids on the host."""
    generate = get_generate_function(contestant)
    start_time = time.perf_counter()
    completions = generate(temperature)
    seconds = time.perf_counter() - start_time
    assert sum(map(len, completions)) == contestant.batch_size * NEW_TOKEN_COUNTS[contestant.device_type]
    return seconds


def measure_generation(batch_sizes: tuple[int, ...] = BATCH_SIZES) -> list[dict[str, Any]]:
    """Return a row for each batch size and library: `first_call_s`, and the tokens/s `greedy` and `sampled`.

    Each contestant has its own process, so call this under `if __name__ == "__main__"`. On a GPU, their first calls
    run concurrently, because compilation takes most of the time. The timed calls run one at a time.
    """
    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    contestants = [Contestant(library, size, device_type) for size in batch_sizes for library in LIBRARIES]
    with contextlib.ExitStack() as stack:
        pools = {}
        first_calls = {}
        for contestant in contestants:
            pools[contestant] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            first_calls[contestant] = pools[contestant].submit(measure_call_seconds, contestant, 0.0)
            if device_type == "cpu":
                first_calls[contestant].result()
        rows = [contestant._asdict() | {"first_call_s": call.result()} for contestant, call in first_calls.items()]
        for row, (contestant, pool) in zip(rows, pools.items(), strict=True):
            for name, temperature in TEMPERATURES.items():
                calls = [pool.submit(measure_call_seconds, contestant, temperature) for _ in range(REPEAT_COUNT)]
                min_seconds = min(call.result() for call in calls)
                row[name] = contestant.batch_size * NEW_TOKEN_COUNTS[device_type] / min_seconds
        for pool in pools.values():
            pool.shutdown(wait=False)  # Each process takes about a second to exit.
    return rows


def print_generation_table(rows: list[dict[str, Any]]) -> None:
    """Print the `rows` of `measure_generation`, with lexkiln's speedup over each peer in parentheses."""
    title = f"GPT-2 124M on {rows[0]['device_type']}"
    print_header(title, "batch", *(f"{name}, new tokens/s" for name in TEMPERATURES), "first call, seconds")
    lexkiln_rows = {row["batch_size"]: row for row in rows if row["library"] == "lexkiln"}
    for row in rows:
        lexkiln_row = lexkiln_rows[row["batch_size"]]
        cells = [
            f"{row[name]:,.1f}" + ("" if row is lexkiln_row else f" ({lexkiln_row[name] / row[name]:.2f}x)")
            for name in TEMPERATURES
        ]
        print_row(row["library"], row["batch_size"], *cells, f"{row['first_call_s']:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=BATCH_SIZES)
    print_generation_table(measure_generation(tuple(parser.parse_args().batch_sizes)))


if __name__ == "__main__":
    main()

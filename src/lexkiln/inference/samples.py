"""Generates a few sample texts from a run, for reports and dashboards."""

import torch

from lexkiln.distributed.mesh import Mesh
from lexkiln.inference.config import GenerationConfig
from lexkiln.inference.generation import BatchGenerator
from lexkiln.models.gpt import GptForCausalLM
from lexkiln.models.registry import build_meta_model
from lexkiln.training.checkpoint.model_settings import resolve_model_settings
from lexkiln.training.checkpoint.pretrained import PretrainedModelSource
from lexkiln.training.run_directory import RunDirectory

_SAMPLE_COUNT = 3
_MAX_NEW_TOKENS = 60
_MAX_PARAMETER_COUNT = 5e8  # The model is loaded and run on one CPU.


def generate_sample_texts(run: RunDirectory) -> list[dict[str, str]]:
    """Return unconditional samples from the latest checkpoint of `run`, or none if it is not a small enough GPT."""
    meta_model = build_meta_model(run.read_model_config())
    if not isinstance(meta_model, GptForCausalLM) or meta_model.count_parameters() > _MAX_PARAMETER_COUNT:
        return []
    source = PretrainedModelSource(run.directory)
    model = source.load_model(Mesh(device=torch.device("cpu")))
    assert isinstance(model, GptForCausalLM)
    tokenizer = source.tokenizer
    eos_token_ids = resolve_model_settings(source).eos_token_ids
    prompts = [[tokenizer.bos_token_id]]
    samples = []
    for seed in range(_SAMPLE_COUNT):
        config = GenerationConfig(max_new_tokens=_MAX_NEW_TOKENS, seed=seed)
        generator = BatchGenerator(model, prompts, config, tokenizer.vocab_size, eos_token_ids)
        (new_ids,) = generator.generate_completions()
        samples.append({"text": tokenizer.decode(new_ids)})
    return samples

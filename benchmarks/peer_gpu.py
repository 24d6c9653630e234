"""Times a recipe's model in transformers at its best on a GPU: bf16, compiled, fused AdamW and a padded vocabulary.

The batch is already on the device and needs no attention mask, and no trainer surrounds the loop.
"""

import itertools
import tempfile
import time
from typing import Any

import torch
import transformers
from gpu_inputs import draw_word_counts
from gpu_profile import StepMeasurement, start_profiler, stop_profiler
from peer_objectives import OBJECTIVES
from peer_trainer import StepTimer

from lexkiln.models.hf.config_conversion import convert_to_hf_config
from lexkiln.pretrain.config import PretrainingRecipe

_VOCABULARY_MULTIPLE = 128
_WARMUP_STEPS = 2
_SPECIAL_TOKEN_COUNT = 2  # [CLS] and [SEP]


def _build_compiled_model(recipe: PretrainingRecipe) -> Any:
    objective = OBJECTIVES[recipe.model.architecture.model_class]
    settings = convert_to_hf_config(recipe.model) | objective.config_overrides
    if "vocab_size" in settings:
        settings["vocab_size"] += -settings["vocab_size"] % _VOCABULARY_MULTIPLE
    with torch.device("cuda"):
        model = objective.model_class.from_config(transformers.AutoConfig.for_model(**settings)).train()
    # The layers are compiled one by one, and the head with the loss, so that the compile time is independent of depth.
    for module in model.modules():
        if isinstance(module, transformers.modeling_layers.GradientCheckpointingLayer):
            module.compile()
    model.base_model.forward = torch.compiler.disable(model.base_model.forward)
    return torch.compile(model)


def _draw_batch(recipe: PretrainingRecipe, batch_size: int) -> dict[str, torch.Tensor]:
    config = recipe.model
    if config.architecture.model_class == "vit":
        pixels = torch.randn(batch_size, config.channels, config.image_size, config.image_size)
        return {"pixel_values": pixels, "labels": torch.randint(len(config.labels), (batch_size,))}
    input_ids = torch.randint(config.vocab_size, (batch_size, recipe.train.seq_len))
    is_unscored = torch.rand(input_ids.shape) > getattr(recipe.objective, "mask_rate", 1.0)
    return {"input_ids": input_ids, "labels": input_ids.masked_fill(is_unscored, -100)}


def measure_pretraining(recipe: PretrainingRecipe, micro_batch_size: int, step_count: int) -> StepMeasurement:
    model = _build_compiled_model(recipe)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    batch = {name: tensor.cuda() for name, tensor in _draw_batch(recipe, micro_batch_size).items()}
    micro_batch_count = recipe.train.global_batch // micro_batch_size

    def run_steps(count: int) -> None:
        for _ in range(count):
            for _ in range(micro_batch_count):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model(**batch).loss / micro_batch_count
                loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()

    run_steps(_WARMUP_STEPS)
    start_time = time.perf_counter()
    run_steps(step_count)
    step_seconds = (time.perf_counter() - start_time) / step_count
    profiler = start_profiler()
    run_steps(1)
    item_count = micro_batch_count * batch["labels"].numel()
    return StepMeasurement(item_count / step_seconds, 1000 * step_seconds, stop_profiler(profiler))


class _ProfilingStepTimer(StepTimer):
    """Also profiles the last step."""

    def on_step_end(self, arguments: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == state.max_steps:
            self.kernel_milliseconds = stop_profiler(self._profiler)
            return
        super().on_step_end()
        if state.global_step == state.max_steps - 1:
            self._profiler = start_profiler()


def measure_finetuning(batch_size: int, step_count: int) -> StepMeasurement:
    """Time BERT-base on rows of SST-2's lengths with Trainer, in bf16 and with each batch padded to its longest row."""
    lengths = draw_word_counts("sst2", batch_size * step_count) + _SPECIAL_TOKEN_COUNT
    model = transformers.BertForSequenceClassification(transformers.BertConfig())
    rows = [torch.randint(1, model.config.vocab_size, (length,)) for length in lengths.tolist()]

    def pad_rows(batch_rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        input_ids = torch.nn.utils.rnn.pad_sequence(batch_rows, batch_first=True)
        return {"input_ids": input_ids, "attention_mask": (input_ids > 0).long(), "labels": input_ids[:, 0] % 2}

    timer = _ProfilingStepTimer()
    with tempfile.TemporaryDirectory() as directory:
        arguments = transformers.TrainingArguments(
            directory,
            max_steps=step_count,
            per_device_train_batch_size=batch_size,
            optim="adamw_torch_fused",
            bf16=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        transformers.Trainer(model, arguments, pad_rows, rows, callbacks=[timer]).train()
    durations = [end - start for start, end in itertools.pairwise(timer.step_end_times[step_count // 2 :])]
    step_seconds = sum(durations) / len(durations)
    return StepMeasurement(batch_size / step_seconds, 1000 * step_seconds, timer.kernel_milliseconds)

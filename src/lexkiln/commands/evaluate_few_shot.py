"""The zero-shot and few-shot tasks of the `evaluate` command."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lexkiln import storage
from lexkiln.commands.validation import ValidationContext
from lexkiln.config import build_config
from lexkiln.data.labeled.splits import write_predictions
from lexkiln.evaluation.few_shot.config import USER_TASK_NAME, FewShotTaskConfig, MultipleChoiceConfig
from lexkiln.evaluation.few_shot.dataset import FewShotDataset, load_few_shot_dataset
from lexkiln.inference.config import InferenceConfig

log = logging.getLogger(__name__)


class StandardTaskEvaluationConfig(InferenceConfig, FewShotTaskConfig):
    """The settings of `evaluate lambada`, `evaluate piqa` and the other standard tasks."""


class MultipleChoiceEvaluationConfig(InferenceConfig, MultipleChoiceConfig):
    """The settings of `evaluate multiple-choice`."""


def validate_few_shot(
    task_name: str, data: str | Path, out: Path | None, overrides: Sequence[str], context: ValidationContext
) -> tuple[InferenceConfig, FewShotDataset | None]:
    """Return the config, and the dataset if its files are available."""
    config: MultipleChoiceEvaluationConfig | StandardTaskEvaluationConfig
    if task_name == USER_TASK_NAME:
        config = build_config(MultipleChoiceEvaluationConfig, overrides)
    else:
        config = build_config(StandardTaskEvaluationConfig, overrides)
    if out:
        storage.require_empty_directory(out)
    if not all(context.is_available(name) for name in (str(data), *config.explicit_files.values())):
        return config, None
    return config, load_few_shot_dataset(task_name, data, config)


def evaluate_few_shot(
    model_name: str | Path, dataset: FewShotDataset, config: InferenceConfig, out: Path | None
) -> dict[str, Any]:
    """Return the result of `evaluate`, and write each example's scores to `out` if it is given."""
    from lexkiln.distributed.mesh import Mesh
    from lexkiln.inference.few_shot import FewShotScorer
    from lexkiln.inference.loglikelihood import require_finite_loglikelihoods
    from lexkiln.models.gpt import GptForCausalLM
    from lexkiln.training.checkpoint.pretrained import PretrainedModelSource

    source = PretrainedModelSource(model_name)
    source.require_lm_head("gpt", f"the task {dataset.task.name}")
    source.tokenizer.require_coverage(dataset.sample_texts(), "evaluate a model whose tokenizer covers this language")
    scorer = FewShotScorer(dataset, source.tokenizer)
    model, device = config.load_model(source)
    assert isinstance(model, GptForCausalLM)
    scores = scorer.score_model(model, Mesh(device=device))
    require_finite_loglikelihoods(list(scores.metrics.values()))
    result = {
        "task": dataset.task.name,
        "examples": len(dataset.examples),
        "shots": len(dataset.shots[0]),
        "metrics": scores.metrics,
        "standard_errors": scores.standard_errors,
    }
    if scores.truncated_count:
        log.warning(
            f"{scores.truncated_count:,} prompt(s) exceed the model's context of {model.config.context:,} tokens, "
            "and lost their start"
        )
        result["truncated"] = {dataset.split: scores.truncated_count}
    if dataset.drop_counts:
        result["dropped"] = dict(dataset.drop_counts)
    if out:
        lines = (json.dumps(prediction, ensure_ascii=False) + "\n" for prediction in scores.predictions)
        write_predictions(out / "predictions.jsonl", "".join(lines))
    return result

"""Datasets, pre-trained models and finished fine-tuning runs that the fine-tuning tests share."""

import functools

import pytest

from lexkiln import api
from support.runs import make_pretrain_kwargs
from support.tasks import CONVERGENCE_OVERRIDES, FP32_CPU_OVERRIDES, write_task_datasets


@pytest.fixture(scope="session")
def task_data(home):
    """The directory that has one subdirectory of data per task."""
    return write_task_datasets(home / "tasks")


@pytest.fixture(scope="session")
def pretrained_for(home, trained, prepared):
    """A function that returns the pre-trained run to fine-tune for a task and a recipe."""

    @functools.cache
    def pretrain_byte_level_bert():
        api.pretrain(**make_pretrain_kwargs("bert-tiny", prepared["bpe"], home / "bytes-bert"))
        return home / "bytes-bert"

    def get_pretrained_run(task, recipe):
        if task == "sft":  # The conversations need a longer context than the other runs have.
            return trained(recipe, "train.seq_len=96")
        # The English WordPiece tokenizer of the default BERT does not cover the Japanese treebank.
        return pretrain_byte_level_bert() if (task, recipe) == ("parse", "bert-tiny") else trained(recipe)

    return get_pretrained_run


@pytest.fixture(scope="session")
def finetuned(home, task_data, pretrained_for):
    """A function that returns the cached result of a finished run. Tests must not modify its directory, `out`."""
    results = {}

    def get_finetuning_result(task, recipe="bert-tiny", *overrides):
        key = (task, recipe, overrides)
        if key not in results:
            results[key] = api.finetune(
                task,
                model=pretrained_for(task, recipe),
                data=task_data / task,
                out=home / f"tuned-{len(list(home.glob('tuned-*')))}",
                set=[*FP32_CPU_OVERRIDES, *(overrides or CONVERGENCE_OVERRIDES)],
            )
        return results[key]

    return get_finetuning_result

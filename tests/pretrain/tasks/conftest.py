"""Fixtures for the tests of the pre-training tasks."""

import pytest

from lexkiln.pretrain.job import build_job
from lexkiln.pretrain.worker import build_pretraining_task
from support.runs import make_pretrain_kwargs


@pytest.fixture
def build_task(tmp_path):
    """Return a function that builds the task of a recipe without training it, and returns it with its tokenizer."""

    def build(recipe, data, *overrides):
        all_overrides = make_pretrain_kwargs(recipe, None, None, *overrides)["set"]
        job = build_job(recipe, data, tmp_path / "unused", None, all_overrides, 1)
        return build_pretraining_task(job, job.recipe), job.tokenizer

    return build

"""Fixtures for the tests of runs and their checkpoints."""

import pytest

from lexkiln import api
from lexkiln.training.run_directory import RunDirectory
from support.runs import make_pretrain_kwargs


@pytest.fixture
def run(tmp_path):
    return RunDirectory(tmp_path / "run")


@pytest.fixture
def pretrain(data_for, run):
    """A function that trains gpt-tiny in `run`, or resumes it."""
    return lambda *overrides, **options: api.pretrain(
        **make_pretrain_kwargs("gpt-tiny", data_for("gpt"), run.directory, *overrides, **options)
    )

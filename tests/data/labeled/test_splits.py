"""Tests of split detection and holdout splits."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.data.labeled.splits import find_split_files, split_holdout
from lexkiln.errors import UserError


@pytest.fixture
def ambiguous_directory(tmp_path):
    for name in ("train_a.csv", "train_b.csv", "valid-1.csv", "valid-2.csv", "latest.csv"):
        (tmp_path / name).touch()
    return tmp_path


def test_find_split_files_rejects_ambiguous_candidates(ambiguous_directory):
    with pytest.raises(UserError, match="several files could be the train split"):
        find_split_files(ambiguous_directory, ExampleReadConfig(), "train")


def test_find_split_files_uses_explicit_file_and_groups_shards(ambiguous_directory):
    files_by_split = find_split_files(ambiguous_directory, ExampleReadConfig(train_file="train_b.csv"), "train")
    stems = {split: [path.stem for path in paths] for split, paths in files_by_split.items()}
    assert stems == {"train": ["train_b"], "dev": ["valid-1", "valid-2"]}


@given(st.lists(st.integers(0, 30), min_size=1))
def test_split_holdout_partitions_examples_by_content(values):
    retained, holdout = split_holdout(values, 0.2, str)
    assert sorted(retained + holdout) == sorted(values)
    assert retained
    assert set(retained).isdisjoint(holdout)


@given(st.lists(st.integers(0, 30), min_size=1))
def test_split_holdout_is_independent_of_order(values):
    _, holdout = split_holdout(values, 0.2, str)
    _, reversed_holdout = split_holdout(values[::-1], 0.2, str)
    assert set(reversed_holdout) == set(holdout)

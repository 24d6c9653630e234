"""Pre-training on a weighted mixture of prepared datasets."""

import logging

import numpy as np
import pytest

from lexkiln import api
from lexkiln.data.prepared.mixture import DatasetMixture
from lexkiln.errors import UserError
from lexkiln.pretrain.job import build_job
from lexkiln.pretrain.worker import build_pretraining_task
from lexkiln.training.run_directory import RunDirectory
from support.runs import TINY_OVERRIDES, assert_same_training, make_pretrain_kwargs, run_cli_json, write_text_jsonl


@pytest.fixture(scope="module")
def data_root(tmp_path_factory, tokenizers):
    """A directory with the datasets q, z and j. Each repeats only its letter, which identifies a token's source."""
    directory = tmp_path_factory.mktemp("datasets")
    for letter, document_count in {"q": 40, "z": 10, "j": 5}.items():
        texts = [letter * (50 + index) for index in range(document_count)]
        corpus = write_text_jsonl(directory / f"{letter}.jsonl", texts)
        api.prepare(corpus, out=directory / letter, tokenizer=tokenizers["bpe"], set=["val_fraction=0.2"])
    return directory


@pytest.fixture(scope="module")
def weighted_sources(data_root):
    return [f"{data_root}/q=1", f"{data_root}/z=3"]


@pytest.fixture(scope="module")
def mixed_run(weighted_sources, tmp_path_factory):
    """The directory and the result of a finished run on `weighted_sources`."""
    directory = tmp_path_factory.mktemp("mixed") / "run"
    return directory, api.pretrain(**make_pretrain_kwargs("gpt-tiny", weighted_sources, directory))


def assign_samples(data_root, first_sample_index):
    """Return the dataset index and the index within that dataset of 10,000 samples of a 70/29/1 mixture."""
    mixture = DatasetMixture([f"{data_root}/q=70%", f"{data_root}/z=29%", f"{data_root}/j=1%"])
    return mixture.assign_samples(np.arange(first_sample_index, first_sample_index + 10_000))


@pytest.mark.parametrize("first_sample_index", [0, 10**11])
def test_mixture_matches_weights_in_every_hundred_samples(data_root, first_sample_index):
    dataset_indices, _ = assign_samples(data_root, first_sample_index)
    counts_per_hundred = np.eye(3)[dataset_indices].reshape(100, 100, 3).sum(1)
    assert np.abs(counts_per_hundred - [70, 29, 1]).max() <= 1


@pytest.mark.parametrize("first_sample_index", [0, 10**11])
def test_mixture_assigns_consecutive_samples_of_each_dataset(data_root, first_sample_index):
    dataset_indices, local_indices = assign_samples(data_root, first_sample_index)
    assert all((np.diff(local_indices[dataset_indices == index]) == 1).all() for index in range(3))


def test_mixture_default_weights_are_proportional_to_token_counts(data_root):
    assert DatasetMixture([data_root / "q", data_root / "z"]).weights[0] == pytest.approx(0.83, abs=0.04)


def test_mixture_rejects_different_tokenizers(data_root, prepared):
    with pytest.raises(UserError, match="different tokenizers"):
        DatasetMixture([data_root / "q", prepared["unigram"]])


@pytest.mark.parametrize(
    ("sources", "message"),
    [(["q=2", "z"], "a weight for every"), (["q=0", "z=1"], "a number above 0"), (["q", "q"], "given twice")],
)
def test_mixture_rejects_invalid_sources(data_root, sources, message):
    with pytest.raises(UserError, match=message):
        DatasetMixture([f"{data_root}/{source}" for source in sources])


def test_batch_token_ratio_matches_weights(weighted_sources, tmp_path):
    job = build_job("gpt-tiny", weighted_sources, tmp_path / "run", None, TINY_OVERRIDES, 1)
    batch = build_pretraining_task(job, job.recipe).build_train_batch(np.arange(40))
    text = job.tokenizer.decode(batch.inputs["labels"].tolist())
    assert text.count("z") / text.count("q") == pytest.approx(3, rel=0.03)


@pytest.mark.slow
def test_pretrain_logs_epochs_of_each_dataset(data_root, weighted_sources, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lexkiln"), "propagate", True)
    with caplog.at_level(logging.INFO, "lexkiln"):
        api.pretrain(**make_pretrain_kwargs("gpt-tiny", weighted_sources, tmp_path, stop_at=1))
    seq_len = 31
    sample_count = 23  # 75% of 6 steps of 5 samples
    window_count = DatasetMixture(data_root / "z").first_dataset.open_split("train").element_count // seq_len
    assert f"z: 75.0% of the tokens, {sample_count / window_count:.3g} epochs" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("letter", ["q", "z"])
def test_pretrain_reports_val_loss_of_each_dataset(data_root, mixed_run, tmp_path, letter):
    directory, result = mixed_run
    kwargs = make_pretrain_kwargs("gpt-tiny", data_root / letter, tmp_path, "optimizer.lr=0", init=directory)
    expected_loss = api.pretrain(**kwargs)["val_loss"]
    assert result[f"val_loss/{letter}"] == pytest.approx(expected_loss, rel=1e-5)


@pytest.mark.slow
def test_pretrain_val_loss_is_weighted_mean_over_datasets(mixed_run):
    _, result = mixed_run
    assert result["val_loss"] == pytest.approx(result["val_loss/q"] / 4 + 3 * result["val_loss/z"] / 4)


@pytest.mark.slow
def test_resume_rejects_changed_weights(data_root, mixed_run):
    directory, _ = mixed_run
    with pytest.raises(UserError, match="the --data fingerprint differs"):
        api.pretrain(**make_pretrain_kwargs("gpt-tiny", [f"{data_root}/q=1", f"{data_root}/z=2"], directory))


@pytest.mark.slow
def test_ranks_flag_resumes_mixture_in_path_with_shell_metacharacters(weighted_sources, mixed_run, tmp_path):
    expected_directory, _ = mixed_run
    run_directory = tmp_path / "my run; $(x) 実験"
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", weighted_sources, run_directory, stop_at=3))
    path_arguments = ["--data", weighted_sources[0], "--data", weighted_sources[1], "--out", run_directory]
    # Parsing the output as JSON also checks that only one process prints the result.
    result = run_cli_json("pretrain", "gpt-tiny", *path_arguments, "--ranks", 2, "--set", *TINY_OVERRIDES)
    assert result["out"] == str(run_directory)
    assert_same_training(run_directory, expected_directory)


@pytest.mark.slow
def test_pretrain_takes_weights_from_mapping(data_root, tmp_path):
    weights_by_directory = {data_root / "q": 1, str(data_root / "z"): 3}
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", weights_by_directory, tmp_path, "train.steps=1"))
    assert [dataset["share"] for dataset in RunDirectory(tmp_path).read_provenance()["data"]] == [0.25, 0.75]

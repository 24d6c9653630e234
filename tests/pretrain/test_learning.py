"""Short runs on real corpora, compared with a unigram model."""

import numpy as np
import pytest

from lexkiln import api
from lexkiln.data.prepared.dataset import PreparedDataset

pytestmark = pytest.mark.slow
SMALL_MODEL = ["model.layers=2", "model.hidden=64", "train.seq_len=64"]


def compute_unigram_loss(data_directory):
    dataset = PreparedDataset(data_directory)
    train_ids, validation_ids = (np.concatenate(list(dataset.open_split(name))) for name in ("train", "validation"))
    counts = np.bincount(train_ids, minlength=dataset.tokenizer.vocab_size) + 1
    return -np.log(counts / counts.sum())[validation_ids].mean()


@pytest.mark.parametrize(
    ("recipe", "corpus", "kind", "step_count", "metric", "margin"),
    [
        ("gpt-tiny", "enwiki/wiki_0[0-3].xz", "bpe", 250, "val_loss", 1.0),
        ("modernbert-tiny", "aozora/utf8", "wordpiece", 350, "val_mask_loss", 0.3),
    ],
)
def test_pretrain_loss_falls_below_unigram_loss(recipe, corpus, kind, step_count, metric, margin, shared, tmp_path):
    api.tokenizer(shared / corpus, out=tmp_path / "tokenizer", set=[f"kind={kind}", "vocab_size=2048"])
    api.prepare(shared / corpus, out=tmp_path / "data", tokenizer=tmp_path / "tokenizer")
    overrides = [*SMALL_MODEL, f"train.steps={step_count}"]
    result = api.pretrain(recipe, data=tmp_path / "data", out=tmp_path / "run", set=overrides)
    assert result[metric] < compute_unigram_loss(tmp_path / "data") - margin

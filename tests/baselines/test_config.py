"""Settings that a baseline does not support are rejected before any data is read."""

import pytest

from lexkiln import api
from lexkiln.errors import UserError


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("rnn-lm", {"set": ["model.bidirectional=true"]}, "unknown key"),
        ("rnn-tag", {"set": ["parallel.tensor=2"], "ranks": 2}, "needs a Transformer"),
        ("seq2seq", {"set": ["parallel.zero=3"]}, "seq2seq does not support parallel.zero=3"),
        ("transformer", {"set": ["parallel.tensor=3"], "ranks": 3}, "does not divide"),
        ("ngram", {"ranks": 2}, "takes no ranks"),
    ],
)
def test_baseline_rejects_unsupported_settings(name, options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        api.baseline(name, data=tmp_path, out=tmp_path / "run", **options)

"""`baseline seq2seq` and `baseline transformer`, end to end and in several parallel layouts."""

import pytest
from PIL import Image

from lexkiln import api
from support.ranks import run_baseline_jobs, run_on_ranks
from support.runs import assert_same_training
from support.toys import LAYOUT_COMPARISON_OVERRIDES, train_small_baseline, write_number_translation_corpus

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("error:Glyph .* missing")
@pytest.mark.parametrize(
    ("name", "model_override"), [("seq2seq", "model.attention=additive"), ("transformer", "model.layers=1")]
)
def test_translation_learns_japanese_targets_and_plots_attention(name, model_override, tmp_path):
    data = write_number_translation_corpus(tmp_path / "pairs")
    overrides = [model_override, "train.steps=200", "optimizer.lr=0.02", "model.dropout=0"]
    result = train_small_baseline(name, data, tmp_path / "run", *overrides)
    assert min(result["metrics"].values()) > 85
    # Matplotlib would fail on the second input if it parsed the dollar signs as a formula.
    predictions = api.predict(tmp_path / "run", "One five two.", "one $\\x$", set=[f"heat_maps={tmp_path / 'maps'}"])
    first, second = predictions["predictions"]
    assert first["output"] == "二 五 一 。"
    assert "unknown_words" not in first
    assert second["unknown_words"][0] == "$"
    assert Image.open(tmp_path / "maps" / "1.png").size == (350, 350)  # Each axis has four words and EOS.


def test_rnn_translation_on_two_ranks_matches_single_rank(tmp_path):
    job = {
        "name": "seq2seq",
        "data": write_number_translation_corpus(tmp_path / "pairs", 40),
        "set": [*LAYOUT_COMPARISON_OVERRIDES, "model.attention=none"],
    }
    run_on_ranks(2, run_baseline_jobs, [job | {"out": tmp_path / "two_ranks"}])
    api.baseline(**job, out=tmp_path / "single_rank")
    assert_same_training(tmp_path / "two_ranks", tmp_path / "single_rank")


def test_transformer_with_tensor_parallelism_and_zero_matches_single_rank(tmp_path, subtests):
    job = {"name": "transformer", "data": write_number_translation_corpus(tmp_path / "pairs", 40)}
    overrides = [*LAYOUT_COMPARISON_OVERRIDES, "model.mlp=45", "train.micro_batch=2", "beam.width=1"]
    expected = api.baseline(**job, out=tmp_path / "single_rank", set=overrides)
    layouts = [["parallel.zero=1"], ["parallel.zero=3"], ["parallel.zero=3", "parallel.activation_checkpointing=true"]]
    jobs = [
        job | {"out": tmp_path / f"layout{index}", "set": [*overrides, "parallel.tensor=2", *layout]}
        for index, layout in enumerate(layouts)
    ]
    for layout, result in zip(layouts, run_on_ranks(4, run_baseline_jobs, jobs)[-1], strict=True):
        with subtests.test(layout=layout):
            assert_same_training(result["out"], tmp_path / "single_rank")
            assert result["metrics"] == expected["metrics"]

"""The README that `export` writes."""

import shutil

import pytest
from huggingface_hub import ModelCard

from lexkiln import api
from support.runs import make_pretrain_kwargs, read_metric_column

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def project_directory(prepared, tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    data = shutil.copytree(prepared["bpe"], directory / "<script>a|b&")
    api.pretrain(**make_pretrain_kwargs("gpt-tiny", data, directory / "run", stop_at=1))
    api.export(directory / "run", out=directory / "model")
    return directory


def test_model_card_lists_recipe_data_and_scores(project_directory):
    card = ModelCard.load(project_directory / "model/README.md")
    (val_loss,) = read_metric_column(project_directory / "run", "val_loss")
    assert card.data.library_name == "transformers"
    assert "1 of 6 steps" in card.text
    assert "model.layers: 2" in card.text
    assert r"| \<script\>a\|b\& | 1 |" in card.text
    assert f"| val_loss | {val_loss:.4g} |" in card.text


def test_model_card_contains_no_local_path(project_directory):
    assert str(project_directory) not in ModelCard.load(project_directory / "model/README.md").text

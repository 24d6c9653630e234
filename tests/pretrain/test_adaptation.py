"""`--init` with an extended tokenizer, or with other RoPE settings."""

import pytest
import torch
import transformers

from lexkiln import api
from lexkiln.commands.verify_reference import compute_max_logit_difference
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.distributed.mesh import Mesh
from lexkiln.distributed.parameter_spec import get_named_parameters
from lexkiln.errors import UserError
from lexkiln.pretrain.job import build_job
from lexkiln.training.checkpoint import vocabulary_growth
from lexkiln.training.checkpoint.pretrained import PretrainedModelSource
from support.ranks import run_on_ranks, run_pretrain_jobs
from support.runs import assert_same_training, make_pretrain_kwargs, read_checkpoint_tensors, write_text_jsonl

pytestmark = pytest.mark.slow
YARN = ("model.rope_scaling=yarn", "model.rope_factor=2")


@pytest.mark.parametrize(
    ("model", "grown_names"),
    [
        (("gpt-tiny",), {"tokens.weight", "head.weight"}),
        (("gpt2-tiny", "model.vocab_size=702"), {"tokens.weight"}),  # One new token takes a padding row.
        (("bert-tiny",), {"tokens.weight", "head.bias"}),
    ],
)
def test_added_special_tokens_start_at_mean_of_their_pieces(model, grown_names, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary_growth, "_CHUNK_ROW_COUNT", 50)
    parent = trained(*model)
    special_tokens = ["<|the question|>", "<|answer|>"]
    api.tokenizer(extend=parent, out=tmp_path, set={"special_tokens": special_tokens})
    source = PretrainedModelSource(parent)
    parameters = get_named_parameters(source.copy_for_tokenizer(Tokenizer.load(tmp_path)).load_model(Mesh()))
    for name, stored in read_checkpoint_tensors(parent).items():
        expected = stored
        if name in grown_names:
            new_rows = [stored[source.tokenizer.encode(token)].mean(0) for token in special_tokens]
            expected = torch.cat([stored[: source.tokenizer.vocab_size], torch.stack(new_rows)])
        torch.testing.assert_close(parameters[name].data, expected)


def test_init_with_extended_tokenizer_matches_across_layouts_and_resumes(trained, tmp_path):
    parent = trained("gpt-tiny")
    texts = [f"{index}番目の電車で学校に行きました。The train is late." * 3 for index in range(80)]
    corpus = write_text_jsonl(tmp_path / "corpus.jsonl", texts)
    vocab_size = api.tokenizer(corpus, extend=parent, out=tmp_path / "tokenizer", set="new_tokens=21")["vocab_size"]
    api.prepare(corpus, out=tmp_path / "data", tokenizer=tmp_path / "tokenizer")
    single_job, sharded_job = (
        make_pretrain_kwargs("gpt-tiny", tmp_path / "data", tmp_path / name, *layout, init=parent)
        for name, layout in [("single", ()), ("sharded", ("parallel.tensor=2", "parallel.zero=3"))]
    )
    api.pretrain(**single_job, stop_at=2)
    api.pretrain(**single_job)
    run_on_ranks(4, run_pretrain_jobs, [sharded_job])
    assert_same_training(sharded_job["out"], single_job["out"])
    api.export(sharded_job["out"], out=tmp_path / "export")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "export").vocab_size == vocab_size == 722


def test_init_extends_context_with_yarn_and_resumes(trained, data_for, tmp_path):
    overrides = (*YARN, "model.rope_theta=500", "train.seq_len=62")
    job = make_pretrain_kwargs("gpt-tiny", data_for("gpt"), tmp_path / "run", *overrides, init=trained("gpt-tiny"))
    api.pretrain(**job, stop_at=1)
    api.pretrain(**job, stop_at=2)
    api.export(job["out"], out=tmp_path / "export")
    hf_config = transformers.AutoConfig.from_pretrained(tmp_path / "export")
    expected = {"rope_type": "yarn", "factor": 2, "rope_theta": 500, "original_max_position_embeddings": 31}
    assert hf_config.rope_parameters.items() >= expected.items()
    assert hf_config.max_position_embeddings == 62
    assert compute_max_logit_difference(job["out"], tmp_path / "export") < 1e-4

    def resolve_scaling(*overrides):
        model = build_job("gpt-tiny", data_for("gpt"), tmp_path / "next", job["out"], overrides, 1).recipe.model
        return model.rope_scaling, model.rope_factor, model.rope_original_context, model.rope_beta_fast

    assert resolve_scaling() == ("yarn", 2, 31, 32)
    assert resolve_scaling("model.rope_scaling=yarn", "model.rope_factor=4") == ("yarn", 4, 31, 32)
    assert resolve_scaling("model.rope_scaling=llama3", "model.rope_factor=4") == ("llama3", 4, 31, 4)
    assert resolve_scaling("model.rope_scaling=null") == (None, None, None, None)


def test_init_rejects_rope_settings_for_learned_positions(trained, data_for, tmp_path):
    with pytest.raises(UserError, match="contradicts --init"):
        build_job("gpt-tiny", data_for("gpt"), tmp_path, trained("gpt2-tiny"), YARN, 1)

"""Special token ids, generation settings and image preprocessing are preserved by import, training and export."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lexkiln import api
from lexkiln.errors import UserError
from lexkiln.models.hf.inherited_settings import read_inherited_settings

GREEDY_OVERRIDES = ["temperature=0", "max_new_tokens=12"]
PREPROCESSOR_CONFIG = {"size": 16, "resample": 2, "do_resize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def read_json(path):
    return json.loads(path.read_text())


def update_json(path, **fields):
    path.write_text(json.dumps((read_json(path) if path.exists() else {}) | fields))


@pytest.fixture
def gpt2_directory(trained, tmp_path):
    api.export(trained("gpt2-tiny"), out=tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def continue_training(data_for):
    """A function that trains the model `source` for one step."""

    def train_one_step(recipe, source, run_directory):
        overrides = [
            "train.steps=1",
            "train.seq_len=16",
            "train.global_batch=2",
            "train.val_examples=2",
            "train.precision=fp32",
        ]
        api.pretrain(recipe, data=data_for(recipe), out=run_directory, init=source, set=overrides)

    return train_one_step


@pytest.mark.slow
@pytest.mark.parametrize("file_name", ["config.json", "generation_config.json"])
def test_generate_stops_at_every_eos_token(file_name, trained, tmp_path):
    api.export(trained("gpt2-tiny"), out=tmp_path / "model")
    weights = load_file(tmp_path / "model/model.safetensors")
    generator = torch.Generator().manual_seed(0)
    # Random weights give varied tokens, whereas a briefly trained model repeats one.
    weights = {name: torch.randn(tensor.shape, generator=generator) for name, tensor in weights.items()}
    save_file(weights, tmp_path / "model/model.safetensors", {"format": "pt"})
    generated_ids = api.generate(tmp_path / "model", prompt="The class of", set=GREEDY_OVERRIDES)["ids"]
    stop_id = list(dict.fromkeys(generated_ids))[1]
    update_json(tmp_path / "model" / file_name, eos_token_id=[700, stop_id])
    api.export(tmp_path / "model", out=tmp_path / "export")
    for directory in (tmp_path / "model", tmp_path / "export"):
        prompt = transformers.AutoTokenizer.from_pretrained(directory)("The class of", return_tensors="pt")
        output = transformers.AutoModelForCausalLM.from_pretrained(directory).generate(**prompt, max_new_tokens=12)
        *expected, last_id = output[0, prompt.input_ids.shape[1] :].tolist()
        assert last_id == stop_id
        assert api.generate(directory, prompt="The class of", set=GREEDY_OVERRIDES)["ids"] == expected


@pytest.mark.slow
def test_export_keeps_generation_settings_from_config_json(gpt2_directory, tmp_path):
    update_json(gpt2_directory / "config.json", do_sample=True, temperature=0.3, bos_token_id=5)
    api.export(gpt2_directory, out=tmp_path / "export")
    settings = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export").generation_config
    assert (settings.do_sample, settings.temperature, settings.bos_token_id) == (True, 0.3, 5)


@pytest.mark.slow
def test_run_keeps_settings_after_its_starting_model_is_deleted(gpt2_directory, continue_training, tmp_path):
    eod_token_id = read_json(gpt2_directory / "config.json")["eos_token_id"]
    update_json(gpt2_directory / "config.json", bos_token_id=5, pad_token_id=6)
    update_json(gpt2_directory / "generation_config.json", eos_token_id=[7, 8], do_sample=True, top_k=3)
    source = gpt2_directory
    for name in ("parent", "child"):
        run = tmp_path / name
        continue_training("gpt2-tiny", source, run)
        shutil.rmtree(source)
        source = run
    api.export(source, out=tmp_path / "export")
    config = read_json(tmp_path / "export/config.json")
    assert (config["bos_token_id"], config["pad_token_id"]) == (5, 6)
    expected = {"eos_token_id": [7, 8, eod_token_id], "do_sample": True, "top_k": 3}
    assert read_json(tmp_path / "export/generation_config.json") == expected


@pytest.mark.slow
def test_export_keeps_image_settings(trained, continue_training, tmp_path, subtests):
    model = tmp_path / "model"
    api.export(trained("mae-tiny"), out=model)
    (model / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR_CONFIG))
    update_json(model / "config.json", norm_pix_loss=False, mask_ratio=0.5)
    run = tmp_path / "run"
    continue_training("mae-tiny", model, run)
    for source, norm_pix_loss in [(model, False), (run, True)]:
        with subtests.test(source.name):
            export_directory = tmp_path / f"{source.name}-export"
            api.export(source, out=export_directory)
            assert read_json(export_directory / "preprocessor_config.json") == PREPROCESSOR_CONFIG
            assert read_json(export_directory / "config.json")["norm_pix_loss"] is norm_pix_loss
    assert read_json(tmp_path / "model-export/config.json")["mask_ratio"] == 0.5


@pytest.mark.parametrize(("content", "message"), [('{"eos_token_id": "end"}', "eos_token_id='end'"), ("[]", "object")])
def test_read_inherited_settings_rejects_invalid_generation_config(content, message, tmp_path):
    (tmp_path / "generation_config.json").write_text(content)
    with pytest.raises(UserError, match=message):
        read_inherited_settings(tmp_path)

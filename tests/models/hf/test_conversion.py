"""Import and export of every model family, with transformers as the reference implementation."""

import functools
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from lexkiln import api
from lexkiln.commands.verify_reference import compute_max_logit_difference
from lexkiln.config import flatten_dict
from lexkiln.distributed.mesh import Mesh
from lexkiln.errors import UserError
from lexkiln.models.hf.config_fields import check_fields, is_classified_field
from lexkiln.models.hf.name_maps import HF_NAME_MAPS
from lexkiln.nn.attention import PackedSequences
from lexkiln.training.checkpoint.pretrained import PretrainedModelSource
from support.corpora import read_prepared_documents
from support.ranks import run_on_ranks
from support.runs import make_pretrain_kwargs, read_checkpoint_tensors
from support.sharded import compute_sharded_logit_differences

LOGIT_TOLERANCE = 1e-4
# Each entry is a recipe followed by its overrides.
TRAINED_MODELS = [
    ("gpt-tiny", "model.kv_heads=2", "model.head_size=12"),
    ("gpt-tiny", "model.family=llama", "model.tied=true"),
    ("gpt2-tiny",),
    ("gpt2-tiny", "model.tied=false"),
    ("bert-tiny",),
    ("bert-tiny", "model.family=roberta", "objective.pairs=none"),
    ("bert-tiny", "model.family=xlm-roberta", "objective.pairs=none"),
    ("bert-tiny", "model.family=distilbert", "objective.pairs=none"),
    ("albert-tiny", "model.embedding_size=16"),
    ("modernbert-tiny", "model.window=4", "model.layers=4"),
    ("vit-tiny",),
    ("mae-tiny",),
]
SHARED_MODULES = ["cache_utils.py", "masking_utils.py", "modeling_layers.py", "modeling_utils.py", "utils/generic.py"]
# The shared modules read these only in multi-token prediction layers, which no supported family has.
MTP_FIELDS = {"chain_hidden_post_norm", "logits_mup_width_multiplier", "mtp_hidden_states_first", "unpadded_vocab_size"}
COMMON_FIELDS = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
TOKEN_ID_FIELDS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
TEXT_FIELDS = COMMON_FIELDS | TOKEN_ID_FIELDS | {"vocab_size": 701, "max_position_embeddings": 40}
IMAGE_FIELDS = COMMON_FIELDS | {"intermediate_size": 45, "image_size": 16, "patch_size": 4}
# The config fields of a tiny model of each transformers class.
HF_CONFIGS = {
    "GPT2LMHeadModel": TEXT_FIELDS,
    "LlamaForCausalLM": {**TEXT_FIELDS, "intermediate_size": 45, "num_key_value_heads": 2, "rope_theta": 500.0},
    "Qwen3ForCausalLM": {
        **TEXT_FIELDS,
        "intermediate_size": 45,
        "num_key_value_heads": 2,
        "head_dim": 6,
        "tie_word_embeddings": True,
    },
    "BertForPreTraining": {**TEXT_FIELDS, "intermediate_size": 45, "hidden_act": "relu"},
    "RobertaForMaskedLM": {**TEXT_FIELDS, "intermediate_size": 45, "hidden_act": "relu"},
    "XLMRobertaForMaskedLM": {**TEXT_FIELDS, "intermediate_size": 45},
    "DistilBertForMaskedLM": {**TEXT_FIELDS, "hidden_dim": 45, "activation": "relu", "sinusoidal_pos_embds": True},
    "AlbertForPreTraining": {**TEXT_FIELDS, "intermediate_size": 45, "embedding_size": 8},
    "ModernBertForMaskedLM": {
        **TEXT_FIELDS,
        "intermediate_size": 45,
        "local_attention": 6,
        "num_hidden_layers": 3,
        "global_attn_every_n_layers": 2,
        "hidden_activation": "silu",
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
    "ViTForImageClassification": {**IMAGE_FIELDS, "id2label": {0: "red", 1: "blue", 2: "green"}},
    "ViTMAEForPreTraining": {
        **IMAGE_FIELDS,
        "decoder_hidden_size": 16,
        "decoder_num_attention_heads": 2,
        "decoder_num_hidden_layers": 1,
        "decoder_intermediate_size": 9,
    },
}


@pytest.fixture(scope="module")
def hf_models(tmp_path_factory):
    """The directories of tiny models saved by transformers, by class name. Noise moves every parameter off 0 and 1."""
    root_directory = tmp_path_factory.mktemp("hf-models")
    torch.manual_seed(0)
    for class_name, fields in HF_CONFIGS.items():
        model_class = getattr(transformers, class_name)
        model = model_class(model_class.config_class(**fields))
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) * 0.2
        model.save_pretrained(root_directory / class_name)
    return {class_name: root_directory / class_name for class_name in HF_CONFIGS}


@pytest.fixture
def copy_model(hf_models, tmp_path):
    """A function that copies one of `hf_models`, updates its config `fields`, and transforms its tensors."""

    def copy_and_edit(class_name, fields=(), transform_tensors=lambda tensors: tensors):
        directory = shutil.copytree(hf_models[class_name], tmp_path / class_name)
        config_path = directory / "config.json"
        config_path.write_text(json.dumps(json.loads(config_path.read_text()) | dict(fields)))
        tensors = load_file(hf_models[class_name] / "model.safetensors")
        save_file(transform_tensors(tensors), directory / "model.safetensors", {"format": "pt"})
        return directory

    return copy_and_edit


@pytest.fixture(scope="module", params=TRAINED_MODELS, ids=" ".join)
def exported_run(request, trained, tmp_path_factory):
    """The directories of a run and of its export. All biases are nonzero, so that a dropped bias changes the logits."""
    run_directory = trained(*request.param, "optimizer.lr=0.02")
    tensors = read_checkpoint_tensors(run_directory)
    assert all(tensor.any() for name, tensor in tensors.items() if name.endswith("bias"))
    export_directory = tmp_path_factory.mktemp("export")
    api.export(run_directory, out=export_directory)
    return run_directory, export_directory


@pytest.mark.slow
def test_export_loads_in_transformers_without_missing_or_unexpected_keys(exported_run):
    _, export_directory = exported_run
    (class_name,) = json.loads((export_directory / "config.json").read_text())["architectures"]
    _, loading_info = getattr(transformers, class_name).from_pretrained(export_directory, output_loading_info=True)
    assert not any(loading_info.values())


@pytest.mark.slow
def test_export_logits_match_run(exported_run):
    run_directory, export_directory = exported_run
    assert compute_max_logit_difference(run_directory, export_directory) < LOGIT_TOLERANCE


@pytest.mark.slow
def test_import_of_export_restores_config_and_logits(exported_run):
    run_directory, export_directory = exported_run
    excluded_fields = {"image_mean", "image_std"}
    expected_config = PretrainedModelSource(run_directory).config.model_dump(exclude=excluded_fields)
    assert PretrainedModelSource(export_directory).config.model_dump(exclude=excluded_fields) == expected_config
    assert compute_max_logit_difference(export_directory, export_directory) < LOGIT_TOLERANCE


@pytest.mark.parametrize("class_name", HF_CONFIGS)
def test_import_logits_match_transformers(class_name, hf_models):
    assert compute_max_logit_difference(hf_models[class_name], hf_models[class_name]) < LOGIT_TOLERANCE


@pytest.mark.slow
def test_import_logits_match_transformers_at_tensor_size_two(hf_models):
    for differences in run_on_ranks(2, compute_sharded_logit_differences, list(hf_models.values())):
        assert max(differences) < LOGIT_TOLERANCE


@pytest.mark.parametrize("class_name", ["BertForPreTraining", "AlbertForPreTraining"])
def test_pair_head_logits_match_transformers_with_token_types(class_name, hf_models):
    input_ids = torch.arange(5, 15)
    token_type_ids = torch.tensor([0] * 4 + [1] * 6)
    hf_model = getattr(transformers, class_name).from_pretrained(hf_models[class_name])
    expected_logits = hf_model(input_ids[None], token_type_ids=token_type_ids[None])[1]
    model = PretrainedModelSource(hf_models[class_name]).load_model(Mesh())
    hidden_states = model.compute_hidden_states(input_ids, PackedSequences.from_lengths([10]), token_type_ids)
    torch.testing.assert_close(model.compute_pair_logits(hidden_states[:1]), expected_logits, atol=1e-5, rtol=0)


def test_mae_loss_matches_transformers(copy_model):
    directory = copy_model("ViTMAEForPreTraining", {"norm_pix_loss": True})
    batch_size = 2
    patch_count = 16
    visible_count = 4
    noise = torch.rand(batch_size, patch_count)
    pixels = torch.randint(256, (batch_size, 16, 16, 3))
    pixel_values = (pixels / 127.5 - 1).permute(0, 3, 1, 2)
    expected_loss = transformers.ViTMAEForPreTraining.from_pretrained(directory)(pixel_values, noise=noise).loss
    # Each sequence starts with the class token.
    encoder_sequences = PackedSequences.from_lengths([1 + visible_count] * batch_size)
    decoder_sequences = PackedSequences.from_lengths([1 + patch_count] * batch_size)
    model = PretrainedModelSource(directory).load_model(Mesh())
    loss_sums = model(pixels, noise.argsort(), visible_count, encoder_sequences, decoder_sequences)
    masked_count = batch_size * (patch_count - visible_count)
    assert loss_sums["loss"].item() / masked_count == pytest.approx(expected_loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("class_name", "fields", "message"),
    [
        ("GPT2LMHeadModel", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("GPT2LMHeadModel", {"activation_function": "mish"}, "activation=mish"),
        ("GPT2LMHeadModel", {"model_type": "mamba"}, "model_type=mamba"),
        ("GPT2LMHeadModel", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("GPT2LMHeadModel", {"n_positions": 41}, r"wpe\.weight has the shape"),
        ("GPT2LMHeadModel", {"n_layer": 1}, r"transformer\.h\.1\..* is not implemented"),
        ("LlamaForCausalLM", {"tie_word_embeddings": True}, r"lm_head\.weight differs"),
        ("BertForPreTraining", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("BertForPreTraining", {"is_decoder": True}, "is_decoder"),
        ("AlbertForPreTraining", {"num_hidden_groups": 2}, "num_hidden_groups"),
        ("ModernBertForMaskedLM", {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ("ViTForImageClassification", {"qkv_bias": False}, "qkv_bias"),
        ("GPT2LMHeadModel", {"is_causal": False}, "is_causal=false"),
        ("Qwen3ForCausalLM", {"is_causal": False}, "is_causal=false"),
        ("LlamaForCausalLM", {"is_causal": None}, "is_causal=null"),
        ("BertForPreTraining", {"is_causal": True}, "is_causal=true"),
        ("ViTForImageClassification", {"is_causal": True}, "is_causal=true"),
        ("LlamaForCausalLM", {"sliding_window": 4}, "sliding_window=4"),
        ("LlamaForCausalLM", {"attention_chunk_size": 4}, "attention_chunk_size"),
        ("LlamaForCausalLM", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("LlamaForCausalLM", {"token_classification_bias": False}, "token_classification_bias"),
        ("LlamaForCausalLM", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("Qwen3ForCausalLM", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("ModernBertForMaskedLM", {"head_dim": 4}, "head_dim=4"),
    ],
)
def test_import_rejects_unimplemented_field(class_name, fields, message, copy_model):
    with pytest.raises(UserError, match=message):
        PretrainedModelSource(copy_model(class_name, fields))


@pytest.mark.parametrize(
    ("class_name", "fields"),
    [
        ("LlamaForCausalLM", {"is_causal": True, "sliding_window": 40, "partial_rotary_factor": 0.5, "unread": 1}),
        ("Qwen3ForCausalLM", {"sliding_window": 4, "max_window_layers": 1, "pruned_heads": {}}),
        ("GPT2LMHeadModel", {"reorder_and_upcast_attn": True, "hidden_dropout": 0.5}),
        ("BertForPreTraining", {"is_causal": False, "embedding_size": 8, "chunk_size_feed_forward": 1}),
        ("ModernBertForMaskedLM", {"sliding_window": 2, "head_dim": 8, "sparse_prediction": True}),
    ],
)
def test_import_matches_transformers_with_accepted_fields(class_name, fields, copy_model):
    directory = copy_model(class_name, fields)
    assert compute_max_logit_difference(directory, directory) < LOGIT_TOLERANCE


@pytest.mark.parametrize("family", HF_NAME_MAPS)
def test_is_classified_field_covers_every_field_that_transformers_reads(family):
    """After an upgrade of transformers, read how each reported field is used, and add it to `config_fields.py`."""
    package = Path(transformers.__file__).parent
    module = family.replace("-", "_").removesuffix("_text")
    model_source = (package / f"models/{module}/modeling_{module}.py").read_text("utf-8")
    model_source = model_source.partition("class Gemma3MultiModalProjector")[0]  # The rest is the vision model.
    shared_source = "".join((package / name).read_text("utf-8") for name in SHARED_MODULES)
    config = transformers.AutoConfig.for_model(family)
    optional_fields = re.findall(r'(?:getattr|hasattr)\(\s*[\w.]*config,\s*"(\w+)"', model_source + shared_source)
    assert "is_causal" in optional_fields
    fields = {*config.to_dict(), *re.findall(r"\bconfig\.(\w+)", model_source), *optional_fields}
    fields = {config.attribute_map.get(field, field) for field in fields} - MTP_FIELDS
    assert {field for field in fields if not is_classified_field(field, family)} == set()


def test_check_fields_accepts_unclassified_field_only_at_its_default():
    defaults = flatten_dict(transformers.AutoConfig.for_model("llama").to_dict()) | {"logit_scale": 1.0}
    check_fields(defaults, defaults)
    with pytest.raises(UserError, match=r"logit_scale=2\.0 is not implemented"):
        check_fields(defaults | {"logit_scale": 2.0}, defaults)


def remove_prefix_and_add_mask_buffer(tensors):
    """Return GPT-2's `tensors` as old versions saved them: without the backbone prefix, and with the causal mask."""
    renamed_tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    return renamed_tensors | {"h.0.attn.bias": torch.ones(2)}


def rename_norm_weights_to_gamma(tensors):
    return {name.replace("LayerNorm.weight", "LayerNorm.gamma"): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("class_name", "transform_tensors"),
    [("GPT2LMHeadModel", remove_prefix_and_add_mask_buffer), ("BertForPreTraining", rename_norm_weights_to_gamma)],
)
def test_import_reads_legacy_tensor_names(class_name, transform_tensors, copy_model, hf_models):
    directory = copy_model(class_name, transform_tensors=transform_tensors)
    assert compute_max_logit_difference(directory, hf_models[class_name]) < LOGIT_TOLERANCE


def test_import_rejects_pickled_weights(copy_model):
    directory = copy_model("GPT2LMHeadModel")
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    with pytest.raises(UserError, match="never loaded"):
        PretrainedModelSource(directory)


def test_import_error_names_missing_weight(copy_model):
    def remove_final_norm(tensors):
        return {name: tensor for name, tensor in tensors.items() if "ln_f" not in name}

    directory = copy_model("GPT2LMHeadModel", transform_tensors=remove_final_norm)
    with pytest.raises(UserError, match=r"no weights for stack\.norm"):
        PretrainedModelSource(directory).load_model(Mesh())


@pytest.mark.slow
def test_export_in_several_bf16_files_loads_in_transformers(trained, tmp_path):
    result = api.export(trained("gpt-tiny"), out=tmp_path, set=["max_file_mb=0.05", "dtype=bf16"])
    assert sum(name.endswith(".safetensors") for name in result["files"]) > 1
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.bfloat16
    assert compute_max_logit_difference(tmp_path, tmp_path) < LOGIT_TOLERANCE


@pytest.fixture(scope="module")
def export_with_tokenizer(prepared, tmp_path_factory):
    """A function that returns the directories of a cached one-step run with a tokenizer type, and of its export."""

    @functools.cache
    def train_and_export(recipe, tokenizer_type):
        directory = tmp_path_factory.mktemp(f"{recipe}-{tokenizer_type}")
        api.pretrain(**make_pretrain_kwargs(recipe, prepared[tokenizer_type], directory / "run", "train.steps=1"))
        api.export(directory / "run", out=directory / "model")
        return directory / "run", directory / "model"

    return train_and_export


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["gpt-tiny", "gpt2-tiny", "bert-tiny", "albert-tiny", "modernbert-tiny"])
@pytest.mark.parametrize("tokenizer_type", ["bpe", "wordpiece", "unigram"])
def test_exported_tokenizer_reproduces_training_ids(
    recipe, tokenizer_type, export_with_tokenizer, prepared, paragraphs
):
    _, export_directory = export_with_tokenizer(recipe, tokenizer_type)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export_directory)
    expected_ids = {tuple(document["ids"]) for document in read_prepared_documents(prepared[tokenizer_type])}
    assert set(map(tuple, tokenizer(paragraphs, add_special_tokens=False).input_ids)) == expected_ids


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["bert-tiny", "albert-tiny", "modernbert-tiny"])
@pytest.mark.parametrize("tokenizer_type", ["bpe", "wordpiece", "unigram"])
def test_fill_mask_pipeline_on_export_matches_predict(recipe, tokenizer_type, export_with_tokenizer):
    run_directory, export_directory = export_with_tokenizer(recipe, tokenizer_type)
    text = "The [MASK] is here."
    expected_scores = [candidate["score"] for candidate in transformers.pipeline("fill-mask", export_directory)(text)]
    candidates = api.predict(run_directory, text)["predictions"][0]["candidates"]
    assert [candidate["score"] for candidate in candidates] == pytest.approx(expected_scores, rel=1e-4)


@pytest.mark.slow
def test_export_keeps_label_names_and_order(trained, image_directory, tmp_path):
    api.export(trained("vit-tiny", "train.steps=30", "optimizer.lr=0.003"), out=tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).id2label == {0: "blue", 1: "green", 2: "red"}
    image_path = image_directory / "green" / "1.png"
    expected = transformers.pipeline("image-classification", tmp_path)(Image.open(image_path))[0]
    predicted = api.predict(tmp_path, image_path)["predictions"][0]["candidates"][0]
    assert predicted["label"] == expected["label"] == "green"
    assert predicted["score"] == pytest.approx(expected["score"], rel=1e-4)


@pytest.mark.slow
def test_pretrain_keeps_label_order_of_imported_model(hf_models, image_data, image_directory, tmp_path):
    overrides = ["train.steps=60", "train.global_batch=16", "optimizer.lr=0.01", "train.precision=fp32"]
    api.pretrain("vit-tiny", data=image_data, out=tmp_path, init=hf_models["ViTForImageClassification"], set=overrides)
    assert PretrainedModelSource(tmp_path).config.labels == ("red", "blue", "green")
    for prediction in api.predict(tmp_path, image_directory / "*" / "1?.png")["predictions"]:
        assert f"/{prediction['candidates'][0]['label']}/" in prediction["input"]

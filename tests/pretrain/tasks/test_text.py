"""The text objectives: causal LM, masked LM, sentence pairs and distillation."""

import math

import numpy as np
import pytest
import torch
import transformers

from lexkiln import api
from lexkiln.distributed.mesh import Mesh
from lexkiln.errors import UserError
from lexkiln.training.checkpoint.pretrained import PretrainedModelSource
from lexkiln.training.run_directory import RunDirectory
from support.runs import read_checkpoint_tensors, read_metric_column, write_text_jsonl

IGNORE_INDEX = -100  # The label that transformers excludes from the loss.


@pytest.fixture
def prepare_texts(tokenizers, tmp_path):
    """Return a function that prepares texts with the tokenizer of an algorithm, and returns the data directory."""

    def prepare(texts, algorithm):
        input_path = write_text_jsonl(tmp_path / "in.jsonl", texts)
        api.prepare(input_path, out=tmp_path / "data", tokenizer=tokenizers[algorithm])
        return tmp_path / "data"

    return prepare


def get_sequence_lengths(batch):
    """Return the lengths of the sequences in `batch`, without the padding sequences that packing appends."""
    lengths = batch.inputs["packing"].lengths
    sequence_count = np.cumsum(lengths).tolist().index(len(batch.inputs["input_ids"])) + 1
    return lengths[:sequence_count]


def split_sequences(batch, name="input_ids"):
    return [sequence.tolist() for sequence in batch.inputs[name].split(get_sequence_lengths(batch))]


def restore_masked_tokens(batch):
    batch.inputs["input_ids"][batch.inputs["output_indices"]] = batch.inputs["labels"]
    return batch


def read_validation_documents(data_directory):
    documents = api.inspect(data_directory, documents="all")["documents"]
    return [document for document in documents if document["split"] == "validation"]


def build_numbered_documents(sentence_count):
    """Return six documents whose sentences contain their document and sentence numbers."""
    return [
        " ".join(f"The {document} has {sentence} here." for sentence in range(sentence_count)) for document in range(6)
    ]


@pytest.mark.parametrize("algorithm", ["bpe", "wordpiece"])
def test_causal_lm_validation_covers_every_token_once(algorithm, build_task, prepared):
    task, tokenizer = build_task("gpt-tiny", prepared[algorithm])
    batch = task.build_validation_batch(np.arange(task.validation_example_count))
    documents = [document["ids"] for document in read_validation_documents(prepared[algorithm])]
    expected_labels = [token_id for document in documents for token_id in [*document, tokenizer.eod_token_id]]
    expected_input_ids = [token_id for document in documents for token_id in [tokenizer.bos_token_id, *document]]
    assert batch.inputs["labels"].tolist() == expected_labels
    assert batch.inputs["input_ids"].tolist() == expected_input_ids


@pytest.mark.parametrize("algorithm", ["bpe", "wordpiece"])
def test_causal_lm_sequences_do_not_cross_documents(algorithm, build_task, prepared):
    task, tokenizer = build_task("gpt-tiny", prepared[algorithm])
    batch = task.build_validation_batch(np.arange(task.validation_example_count))
    assert not any(tokenizer.eod_token_id in labels[:-1] for labels in split_sequences(batch, "labels"))


@pytest.mark.slow
def test_causal_lm_validation_metrics_match_transformers(build_task, prepared, trained, tmp_path):
    run_directory = trained("gpt-tiny", "train.val_examples=9999")
    api.export(run_directory, out=tmp_path / "model")
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    task, _ = build_task("gpt-tiny", prepared["bpe"])
    batch = task.build_validation_batch(np.arange(task.validation_example_count))
    with torch.no_grad():
        logits = torch.cat([hf_model(torch.tensor([input_ids])).logits[0] for input_ids in split_sequences(batch)])
    loss_sum = torch.nn.functional.cross_entropy(logits, batch.inputs["labels"], reduction="sum").item()
    byte_count = sum(len(document["text"].encode()) for document in read_validation_documents(prepared["bpe"]))
    metrics = RunDirectory(run_directory).metrics.summarize()
    assert metrics["val_loss"] == pytest.approx(loss_sum / len(logits), rel=1e-5)
    assert metrics["val_bits_per_byte"] == pytest.approx(loss_sum / math.log(2) / byte_count, rel=1e-5)


@pytest.mark.slow
def test_masked_lm_loss_matches_transformers_on_padded_batch(build_task, prepared, trained, tmp_path):
    api.export(trained("bert-tiny"), out=tmp_path / "model")
    task, _ = build_task("bert-tiny", prepared["wordpiece"])
    batch = task.build_train_batch(np.arange(6))
    labels = torch.full_like(batch.inputs["input_ids"], IGNORE_INDEX)
    labels[batch.inputs["output_indices"]] = batch.inputs["labels"]

    def pad_sequences(packed, padding_value=0):
        sequences = list(packed.split(get_sequence_lengths(batch)))
        return torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=padding_value)

    expected = transformers.BertForPreTraining.from_pretrained(tmp_path / "model")(
        pad_sequences(batch.inputs["input_ids"]),
        attention_mask=pad_sequences(torch.ones_like(labels)),
        token_type_ids=pad_sequences(batch.inputs["token_type_ids"]),
        labels=pad_sequences(labels, IGNORE_INDEX),
        next_sentence_label=batch.inputs["pair_labels"],
    ).loss
    loss_sums = PretrainedModelSource(trained("bert-tiny")).load_model(Mesh())(**batch.inputs)
    actual = sum(loss_sums[name].item() / batch.counts[name] for name in ("mask_loss", "pair_loss"))
    assert actual == pytest.approx(expected.item(), rel=1e-5)


@pytest.fixture(params=[False, True], ids=["tokens", "whole_words"])
def masked_batch(request, build_task, prepared):
    """Return a batch of 400 BERT windows, and its tokenizer."""
    overrides = ("train.seq_len=128", f"objective.whole_words={request.param}")
    task, tokenizer = build_task("bert-tiny", prepared["wordpiece"], *overrides)
    return task.build_train_batch(np.arange(400)), tokenizer


def test_masking_follows_bert_rates(masked_batch):
    batch, tokenizer = masked_batch
    corrupted_ids = batch.inputs["input_ids"][batch.inputs["output_indices"]]
    labels = batch.inputs["labels"]
    special_token_count = 3 * batch.counts["pair_loss"]
    assert max(batch.inputs["packing"].lengths) == 128
    assert len(labels) / (batch.counts["tokens"] - special_token_count) == pytest.approx(0.15, abs=0.01)
    assert (corrupted_ids == tokenizer.get_special_token_id("mask")).float().mean() == pytest.approx(0.8, abs=0.02)
    assert (corrupted_ids == labels).float().mean() == pytest.approx(0.1, abs=0.02)


def test_masking_excludes_special_tokens(masked_batch):
    batch, tokenizer = masked_batch
    corrupted_ids = batch.inputs["input_ids"][batch.inputs["output_indices"]]
    assert not set(batch.inputs["labels"].tolist()) & tokenizer.special_ids
    assert set(corrupted_ids.tolist()) & tokenizer.special_ids == {tokenizer.get_special_token_id("mask")}


@pytest.mark.parametrize("algorithm", ["bpe", "wordpiece", "unigram"])
def test_whole_word_masking_selects_complete_words(algorithm, build_task, prepare_texts):
    words = ["quixotic", "zebra", "jukebox", "waltzing", "the"]
    texts = [" ".join(np.random.default_rng(seed).choice(words, 3)) for seed in range(60)]
    overrides = ("objective.whole_words=true", "train.seq_len=256")
    task, tokenizer = build_task("modernbert-tiny", prepare_texts(texts, algorithm), *overrides)
    batch = restore_masked_tokens(task.build_train_batch(np.arange(3)))
    batch.inputs["is_selected"] = torch.zeros_like(batch.inputs["input_ids"])
    batch.inputs["is_selected"][batch.inputs["output_indices"]] = 1
    checked_count = 0
    for input_ids, selection_mask in zip(split_sequences(batch), split_sequences(batch, "is_selected"), strict=True):
        text = tokenizer.decode(input_ids[1:-1])
        if text in texts:  # Skips the documents that a window truncates.
            selected_text = "".join(
                tokenizer.token_texts[token_id] if is_selected else " "
                for token_id, is_selected in zip(input_ids, selection_mask, strict=True)
            )
            assert set(selected_text.split()) <= set(text.split())
            checked_count += 1
    assert checked_count > 20


def test_whole_word_masking_rejects_unsegmented_japanese(build_task, prepare_texts):
    data_directory = prepare_texts(["吾輩は猫である。" * 9, "名前はまだ無い。" * 9], "bpe")
    with pytest.raises(UserError, match="written without spaces"):
        build_task("modernbert-tiny", data_directory, "objective.whole_words=true")


def test_masking_is_independent_of_batch_composition(build_task, prepared):
    task, _ = build_task("bert-tiny", prepared["wordpiece"])
    single_batches = [task.build_train_batch(np.array([sample_index])) for sample_index in range(4)]
    expected = [input_ids for batch in single_batches for input_ids in split_sequences(batch)]
    assert split_sequences(task.build_train_batch(np.arange(4))) == expected


@pytest.mark.parametrize("recipe", ["bert-tiny", "albert-tiny"])
def test_sentence_pairs_match_their_labels(recipe, build_task, prepare_texts):
    texts = build_numbered_documents(40)
    task, tokenizer = build_task(recipe, prepare_texts(texts, "wordpiece"), "train.seq_len=64")
    batch = restore_masked_tokens(task.build_train_batch(np.arange(150)))
    assert batch.inputs["pair_labels"].float().mean() == pytest.approx(0.5, abs=0.1)
    unspaced_texts = ["".join(text.split()) for text in texts]
    for input_ids, token_type_ids, label in zip(
        split_sequences(batch), split_sequences(batch, "token_type_ids"), batch.inputs["pair_labels"], strict=True
    ):
        first, second, _ = "".join(tokenizer.decode(input_ids[1:]).split()).split("[SEP]")
        assert token_type_ids.index(1) == input_ids.index(tokenizer.eod_token_id) + 1
        if len(input_ids) <= 45:  # A shorter sequence may have fewer than two complete sentences.
            continue
        assert first.startswith("The")
        assert second.startswith("The")
        if recipe == "albert-tiny":
            assert any((second + first if label else first + second) in text for text in unspaced_texts)
        elif len(second) > 4:
            assert (first[3] != second[3]) == label  # The character after "The" is the document number.
            assert label or any(first + second in text for text in unspaced_texts)


@pytest.mark.parametrize("seq_len", [16, 24, 64])
def test_sop_label_is_independent_of_window_truncation(seq_len, build_task, prepare_texts):
    data_directory = prepare_texts(build_numbered_documents(200), "wordpiece")
    task, tokenizer = build_task("albert-tiny", data_directory, f"train.seq_len={seq_len}")
    batch = restore_masked_tokens(task.build_train_batch(np.arange(600)))
    first_segments = [
        tokenizer.decode(input_ids[1 : input_ids.index(tokenizer.eod_token_id)]).strip()
        for input_ids in split_sequences(batch)
    ]
    labels = batch.inputs["pair_labels"].numpy()
    assert np.mean([text.endswith(".") for text in first_segments] == labels) == pytest.approx(0.5, abs=0.08)
    assert np.mean([text.startswith("The") for text in first_segments] == labels) == pytest.approx(0.5, abs=0.08)


@pytest.fixture
def teacher_run(trained):
    return trained("bert-tiny", "model.family=distilbert", "objective.pairs=none", "model.layers=4")


def initialize_student(trained, teacher_run, layer_count):
    """Return the run of a student whose weights are still the initial ones, because its learning rate is 0."""
    overrides = (f"objective.teacher={teacher_run}", "train.steps=1", "optimizer.lr=0", f"model.layers={layer_count}")
    return trained("distilbert-tiny", *overrides)


@pytest.mark.slow
def test_student_is_initialized_from_teacher_layers(trained, teacher_run):
    student_weights = read_checkpoint_tensors(initialize_student(trained, teacher_run, 2))
    teacher_weights = read_checkpoint_tensors(teacher_run)
    assert torch.equal(student_weights["stack.blocks.1.up.weight"], teacher_weights["stack.blocks.2.up.weight"])


@pytest.mark.slow
def test_distillation_loss_is_zero_for_identical_student(trained, teacher_run):
    metrics = RunDirectory(initialize_student(trained, teacher_run, 4)).metrics.summarize()
    assert (metrics["val_teacher_loss"], metrics["val_cosine_loss"]) == pytest.approx((0, 0), abs=1e-5)


@pytest.mark.slow
def test_distillation_loss_decreases_for_different_architecture(trained):
    teacher_run = trained("modernbert-tiny", "train.steps=40", "optimizer.lr=0.02")
    overrides = ("model.hidden=16", "train.steps=40", "train.val_every=1", "optimizer.lr=0.02")
    student_run = trained("distilbert-tiny", f"objective.teacher={teacher_run}", *overrides)
    losses = read_metric_column(student_run, "val_teacher_loss")
    assert losses[-1] < losses[0] / 2

"""Record what a release stores, so that every later release can be tested against it.

Run it once for each new format version, at the commit that releases that version:

    PYTHONPATH=tests .venv/bin/python tests/compatibility/generate_fixtures.py v1

It writes `NAME.tar.xz`, with synthetic inputs and everything that the commands stored, and `NAME.json`, with each
command's arguments and expected results. Never regenerate or edit the files of a released version.
"""

import contextlib
import json
import random
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import transformers
from PIL import Image

from lexkiln import api
from support import corpora, sounds, tasks, toys
from support.fixture_outputs import compute_exported_logits, read_loss_curve, summarize_prepared_documents

SCHEDULE = ["train.steps=6", "train.global_batch=5", "train.val_examples=5", "optimizer.clip=0.2"]
CPU = ["train.precision=fp32", "train.device=cpu"]
TRANSFORMER = ["model.layers=2", "model.hidden=16", "model.heads=2", "model.mlp=23", "model.dropout=0"]
PRETRAINING = [*SCHEDULE, *CPU, *TRANSFORMER, "train.seq_len=48", "train.micro_batch=2"]
FINETUNING = [*SCHEDULE, *CPU, "model.dropout=0", "train.micro_batch=2", "optimizer.lr=0.003"]
NEURAL = [*SCHEDULE, *CPU, "model.hidden=8", "model.dropout=0"]
STOP_STEP = 3


def write_inputs(directory):
    rng = random.Random(0)
    texts = [corpora.generate_prose(seed, 40) for seed in range(40)]
    texts += [
        f"{tasks.sample_sentiment_example(rng)[0]} {rng.choice(tasks.ANSWER_NAMES)}. "
        f"Then {tasks.sample_sentiment_example(rng)[0]}."
        for _ in range(60)
    ]
    texts += [f"{subject}が{noun}を見た。先生は調べた。" for subject in "猫犬" for noun in ("パン", "学生", "食べ物")]
    toys.write_jsonl_rows(directory / "corpus.jsonl", [{"text": text} for text in [*texts, texts[0], ""]])
    toys.write_jsonl_rows(
        directory / "second.jsonl", [{"text": corpora.generate_prose(seed, 40)} for seed in range(100, 120)]
    )
    for index, pixels in enumerate(np.random.default_rng(0).integers(128, size=(24, 8, 8, 3), dtype=np.uint8)):
        class_directory = directory / "images" / ("red", "green", "blue")[index % 3]
        class_directory.mkdir(parents=True, exist_ok=True)
        pixels[:, :, index % 3] += 100
        Image.fromarray(pixels).save(class_directory / f"{index}.png")
    tasks.write_task_datasets(directory / "tasks")
    training_lines = (directory / "tasks/classify/train.csv").read_text().splitlines(keepends=True)
    toys.write_text_file(directory / "overlap/train.csv", "".join(training_lines))
    toys.write_text_file(directory / "overlap/dev.csv", "".join(training_lines[:21]))
    toys.write_long_range_corpus(directory / "lines.txt", 60)
    toys.write_number_translation_corpus(directory / "pairs", 40)
    toys.write_tagged_corpus(directory / "tags.jsonl", 40)
    toys.write_seasonal_series(directory / "sales.csv", 120)
    sounds.write_speech_corpus(directory / "speech", 4)
    transformers.set_seed(0)
    encoder_config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(encoder_config).save_pretrained(directory / "cnn")
    toys.write_text_file(
        directory / "cnn/preprocessor_config.json", json.dumps({"image_mean": [0.3], "image_std": [0.2]})
    )
    paths = sorted((directory / "images").glob("*/?.png"))
    images = [{"id": index, "file_name": path.name} for index, path in enumerate(paths)]
    captions = [{"image_id": index, "caption": f"a {path.parent.name} square"} for index, path in enumerate(paths)]
    toys.write_text_file(directory / "captions.json", json.dumps({"images": images, "annotations": captions}))


def prepare_datasets():
    for tokenizer_type in ("bpe", "wordpiece"):
        api.tokenizer(
            "inputs/corpus.jsonl", out=f"tokenizers/{tokenizer_type}", set=[f"kind={tokenizer_type}", "vocab_size=331"]
        )
    datasets = {
        "data/bpe": ("inputs/corpus.jsonl", "tokenizers/bpe", ["val_fraction=0.1", "dedup.exact=true"]),
        "data/second": ("inputs/second.jsonl", "tokenizers/bpe", ["val_fraction=0.1"]),
        "data/wordpiece": ("inputs/corpus.jsonl", "tokenizers/wordpiece", ["val_fraction=0.1"]),
        "data/one-document": ("inputs/lines.txt", "tokenizers/bpe", ["val_fraction=0.1"]),
        "data/images": ("inputs/images", None, ["val_fraction=0.2"]),
    }
    cases = {}
    for output_directory, (source, tokenizer, overrides) in datasets.items():
        arguments = {"out": output_directory, "tokenizer": tokenizer, "set": overrides}
        api.prepare(source, **arguments)
        cases[output_directory] = {"source": source, "arguments": arguments}
        if tokenizer:
            cases[output_directory]["documents"] = summarize_prepared_documents(output_directory)
    return cases


def record_run(name, command, arguments, stop_at=None, predict=None, ranks=None, layout=()):
    """Store a run, stopped after `stop_at` if given. Its expected losses are those of an uninterrupted run."""
    function = getattr(api, command)
    output_directory = f"runs/{name}"
    options = {"stop_at": stop_at} if stop_at else {}
    options |= {"ranks": ranks} if ranks else {}
    result = function(**arguments | {"set": [*arguments["set"], *layout]}, out=output_directory, **options)
    reference_directory = f"reference/{name}" if stop_at else output_directory
    if stop_at:
        result = function(**arguments, out=reference_directory)
    case = {"command": command, "arguments": arguments, "stopped_at": stop_at, "metrics": result.get("metrics")}
    case["loss_curve"] = read_loss_curve(reference_directory)
    if command != "baseline":
        case["exported_logits"] = compute_exported_logits(output_directory, f"reference/{name}-export")
    if predict:
        case["predict"] = predict
        case["predictions"] = api.predict(output_directory, *predict)["predictions"]
    return {output_directory: case}


def record_pretraining():
    def record_case(name, recipe, data, *overrides, init=None, **options):
        arguments = {"recipe": recipe, "data": data, "init": init, "set": [*PRETRAINING, *overrides]}
        return record_run(name, "pretrain", arguments, STOP_STEP, **options)

    mae_decoder = ["model.decoder_layers=1", "model.decoder_hidden=8", "model.decoder_heads=2"]
    return (
        record_case("gpt", "gpt-tiny", "data/bpe")
        | record_case("gpt2-mixture", "gpt2-tiny", ["data/bpe=3", "data/second=1"])
        | record_case("gpt-continued", "gpt-tiny", "data/bpe", init="runs/gpt")
        | record_case("bert", "bert-tiny", "data/wordpiece", ranks=4, layout=["parallel.tensor=2", "parallel.zero=1"])
        | record_case("modernbert", "modernbert-tiny", "data/bpe")
        | record_case("albert", "albert-tiny", "data/wordpiece", "model.embedding_size=8")
        | record_case("distilbert", "distilbert-tiny", "data/wordpiece", "objective.teacher=runs/bert")
        | record_case("vit", "vit-tiny", "data/images", "model.patch=4", predict=["inputs/images/red/0.png"])
        | record_case("mae", "mae-tiny", "data/images", "model.patch=4", *mae_decoder)
    )


def record_finetuning():
    def record_case(name, task, data, model="runs/bert", **options):
        arguments = {"task": task, "model": model, "data": data, "set": FINETUNING}
        return record_run(name, "finetune", arguments, **options)

    return (
        record_case("classify", "classify", "inputs/tasks/classify", predict=["the class is true"])
        | record_case("classify-stopped", "classify", "inputs/overlap", stop_at=STOP_STEP)
        | record_case("stsb", "stsb", "inputs/tasks/stsb", "runs/gpt", predict=["of a", "the value"])
        | record_case("squad2", "squad2", "inputs/tasks/squad2", predict=["name", "the kumquat is in a class"])
        | record_case("ner", "ner", "inputs/tasks/ner", predict=["the zebulon quixote is"])
        | record_case("images", "images", "data/images", "runs/vit", stop_at=STOP_STEP)
    )


def record_baselines():
    def record_case(name, data, overrides, *predict, directory=None, stop_at=None, **extra_arguments):
        arguments = {"name": name, "data": f"inputs/{data}", "set": overrides, **extra_arguments}
        return record_run(directory or name, "baseline", arguments, stop_at, list(predict))

    vectors = ["model.hidden=8", "vocabulary.min_count=1"]
    wavenet = [*SCHEDULE, *CPU, "model.layers=3", "model.hidden=4", "model.skip=8", "train.seq_len=500"]
    caption = [*NEURAL, "encoder=inputs/cnn", "images=inputs/images"]
    clip = "inputs/speech/5.wav"
    return (
        record_case("ngram", "lines.txt", [], "six a b")
        | record_case("tfidf", "tasks/classify", [], "the class is true")
        | record_case("word2vec", "lines.txt", vectors, "six")
        | record_case("fasttext", "lines.txt", [*vectors, "model.buckets=200"], "sixes")
        | record_case("hmm", "speech/clips.csv", ["dev_speaker=b"], clip, lexicon="inputs/speech/words.dict")
        | record_case("rnn-lm", "lines.txt", [*NEURAL, "train.seq_len=5"], "six a b")
        | record_case(
            "rnn-lm", "lines.txt", [*NEURAL, "train.seq_len=5"], directory="rnn-lm-stopped", stop_at=STOP_STEP
        )
        | record_case("rnn-classify", "tasks/classify", NEURAL, "the class is true")
        | record_case("rnn-classify", "overlap", NEURAL, directory="rnn-classify-stopped", stop_at=STOP_STEP)
        | record_case("elmo", "lines.txt", NEURAL, "one two")
        | record_case("rnn-tag", "tags.jsonl", [*NEURAL, "model.elmo=runs/elmo"], "six two one")
        | record_case("forecast", "sales.csv", [*NEURAL, "horizon=3"], "inputs/sales.csv")
        | record_case("seq2seq", "pairs", [*NEURAL, "model.attention=additive"], "one five two .")
        | record_case("transformer", "pairs", [*NEURAL, "model.heads=2", "model.layers=1"], "one five two .")
        | record_case("caption", "captions.json", caption, "inputs/images/red/0.png")
        | record_case("ctc", "speech/clips.csv", [*NEURAL, "model.layers=1", "dev_speaker=b"], clip)
        | record_case("wavenet", "speech/clips.csv", [*wavenet, "dev_speaker=b"])
    )


def main(name):
    destination = Path(__file__).resolve().parent
    with tempfile.TemporaryDirectory(prefix="lexkiln-") as root, contextlib.chdir(root):
        write_inputs(Path("inputs"))
        cases = {"datasets": prepare_datasets()}
        cases["runs"] = record_pretraining() | record_finetuning() | record_baselines()
        shutil.rmtree("reference")
        with tarfile.open(destination / f"{name}.tar.xz", "w:xz") as archive:
            for directory in sorted(Path().iterdir()):
                archive.add(directory)
    sections = [
        f"{json.dumps(section)}: {{\n"
        + ",\n".join(f"{json.dumps(key)}: {json.dumps(case, ensure_ascii=False)}" for key, case in members.items())
        + "\n}"
        for section, members in cases.items()
    ]
    (destination / f"{name}.json").write_text("{\n" + ",\n".join(sections) + "\n}\n", "utf-8")


if __name__ == "__main__":
    main(sys.argv[1])

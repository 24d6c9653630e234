"""Test support for the baselines: small synthetic datasets with known rules, and models with random weights."""

import json

import numpy as np
import torch

from lexkiln import api
from lexkiln.distributed.mesh import SINGLE_RANK_GROUP
from lexkiln.distributed.parameter_spec import create_weight_initializer, materialize_parameters

NUMBER_TRANSLATIONS = dict(
    zip(["one", "two", "three", "four", "five", "six", "seven", "eight"], "一二三四五六七八", strict=True)
)
SMALL_BASELINE_OVERRIDES = ("model.hidden=32", "train.device=cpu", "train.global_batch=32")
# A few steps without dropout, for comparing parallel layouts. The batch is not divisible by the world size.
LAYOUT_COMPARISON_OVERRIDES = (
    *SMALL_BASELINE_OVERRIDES,
    "train.steps=6",
    "train.global_batch=5",
    "train.micro_batch=1",
    "model.dropout=0",
    "train.val_examples=5",
    "optimizer.clip=0.2",
)


def train_small_baseline(name, data, output_directory, *overrides):
    """Train the neural baseline `name` on the CPU with a small hidden size, and return its result."""
    return api.baseline(name, data=data, out=output_directory, set=[*SMALL_BASELINE_OVERRIDES, *overrides])


def init_random_weights(module):
    """Materialize `module` in evaluation mode, and add noise so that no parameter keeps an initial value of 0 or 1."""
    torch.manual_seed(0)
    materialize_parameters(module, create_weight_initializer(0), SINGLE_RANK_GROUP, torch.device("cpu"))
    for parameter in module.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return module.eval()


def write_text_file(path, text):
    """Write `text` as UTF-8, creating the parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def write_jsonl_rows(path, rows):
    return write_text_file(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def sample_number_sentences(count, seed=0):
    """Return `count` lists of two to six distinct English number words."""
    rng = np.random.default_rng(seed)
    return [rng.choice(list(NUMBER_TRANSLATIONS), rng.integers(2, 7), replace=False).tolist() for _ in range(count)]


def write_number_translation_corpus(directory, count=600):
    """Write a parallel corpus whose sources are English numbers and whose targets are the Japanese ones, reversed."""
    sentences = sample_number_sentences(count)
    source_lines = [" ".join(words) + " .\n" for words in sentences]
    target_lines = [" ".join(NUMBER_TRANSLATIONS[word] for word in reversed(words)) + " 。\n" for words in sentences]
    write_text_file(directory / "train.en", "".join(source_lines))
    write_text_file(directory / "train.ja", "".join(target_lines))
    return directory


def write_long_range_corpus(path, count=400):
    """Write lines whose first word recurs six words later, which is beyond the context of a 5-gram model."""
    lines = [f"{first} a b c d e {first} {second}\n" for first, second, *_ in sample_number_sentences(count)]
    return write_text_file(path, "".join(lines))


def write_tagged_corpus(path, count=200):
    """Write sentences in which a word's tag is BEFORE if the next word is `two`, and X otherwise."""
    rows = [
        {"tokens": words, "upos": ["BEFORE" if next_word == "two" else "X" for next_word in [*words[1:], ""]]}
        for words in sample_number_sentences(count)
    ]
    return write_jsonl_rows(path, rows)


def write_seasonal_series(path, day_count=300):
    """Write a daily series that is a weekly sine wave plus a trend of 0.5 per day."""
    days = np.arange(day_count)
    values = 10 * np.sin(2 * np.pi * days / 7) + days / 2
    dates = np.datetime64("2020-01-01") + days
    lines = [f"{date},{value:.3f}\n" for date, value in zip(dates, values, strict=True)]
    return write_text_file(path, "date,sales\n" + "".join(lines))

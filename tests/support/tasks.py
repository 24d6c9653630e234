"""Small synthetic datasets for every fine-tuning task, easy enough for a tiny model to learn in seconds."""

import functools
import json
import random

from lexkiln import api

POSITIVE_WORDS = ["true", "return", "value"]
NEGATIVE_WORDS = ["false", "raise", "error"]
NEUTRAL_WORDS = ["the", "of", "a", "class", "is", "object", "in", "name", "for", "with"]
ANSWER_NAMES = ["zebulon", "quixote", "kumquat"]
TRAIN_EXAMPLE_COUNT = 160
DEV_EXAMPLE_COUNT = 23
# The global batch is divisible by neither the rank count nor the micro-batch size, and gradient clipping is active.
SHORT_RUN_OVERRIDES = (
    "train.steps=4",
    "train.global_batch=5",
    "train.micro_batch=2",
    "train.val_examples=5",
    "optimizer.clip=0.2",
)
FP32_CPU_OVERRIDES = ("train.precision=fp32", "train.device=cpu")
CONVERGENCE_OVERRIDES = ("train.epochs=8", "train.global_batch=8", "optimizer.lr=0.003")
MIN_SCORE_BY_TASK = {
    "classify": ("accuracy", 0.95),
    "stsb": ("pearson", 0.95),
    "squad": ("exact_match", 90),
    "squad2": ("exact_match", 90),
    "ner": ("f1", 0.95),
    "parse": ("las", 0.95),
    "jcommonsenseqa": ("accuracy", 0.95),
}


def sample_neutral_words(rng, min_count, max_count):
    return rng.choices(NEUTRAL_WORDS, k=rng.randint(min_count, max_count))


def sample_sentiment_example(rng):
    """Return a text and its label, `good` or `bad`, which the last word determines."""
    label = rng.choice(["good", "bad"])
    words = [*sample_neutral_words(rng, 1, 4), rng.choice(POSITIVE_WORDS if label == "good" else NEGATIVE_WORDS)]
    return " ".join(words), label


def _generate_classification_csv(rng, example_count):
    return "text,label\n" + "".join(",".join(sample_sentiment_example(rng)) + "\n" for _ in range(example_count))


def _generate_stsb_tsv(rng, example_count):
    lines = ["sentence1\tsentence2\tscore\n"]
    for _ in range(example_count):
        sentiment_text, label = sample_sentiment_example(rng)
        neutral_text = " ".join(sample_neutral_words(rng, 1, 3))
        lines.append(f"{neutral_text}\t{sentiment_text}\t{4.5 if label == 'good' else 0.5}\n")
    return "".join(lines)


def _generate_squad_json(rng, example_count, unanswerable_fraction=0.0):
    paragraphs = []
    for index in range(example_count):
        prefix = " ".join(sample_neutral_words(rng, 1, 25)) + " "
        suffix = " " + " ".join(sample_neutral_words(rng, 1, 8))
        is_impossible = rng.random() < unanswerable_fraction
        name = "object" if is_impossible else rng.choice(ANSWER_NAMES)
        answers = [] if is_impossible else [{"text": name, "answer_start": len(prefix)}]
        question = {"id": f"q{index}", "question": "name", "answers": answers, "is_impossible": is_impossible}
        paragraphs.append({"context": prefix + name + suffix, "qas": [question]})
    return json.dumps({"data": [{"paragraphs": paragraphs}]}, indent=1)


def _generate_ner_conll(rng, sentence_count):
    blocks = []
    for _ in range(sentence_count):
        entity_lines = ["zebulon B-PER", "quixote I-PER"][: rng.randint(0, 2)]
        prefix_lines = [f"{word} O" for word in sample_neutral_words(rng, 1, 30)]
        suffix_lines = [f"{word} O" for word in sample_neutral_words(rng, 0, 3)]
        blocks.append("\n".join(prefix_lines + entity_lines + suffix_lines) + "\n\n")
    return "".join(blocks)


def _generate_treebank_conllu(rng, sentence_count):
    """Return Japanese sentences, which have no spaces between words."""
    lines = []
    for _ in range(sentence_count):
        subject, direct_object = rng.sample(["猫", "先生", "学生", "犬", "パン"], 2)
        verb_stem, verb_lemma = rng.choice([("見", "見る"), ("食べ", "食べる"), ("調べ", "調べる")])
        words = [
            (subject, subject, "NOUN", 5, "nsubj"),
            ("が", "が", "ADP", 1, "case"),
            (direct_object, direct_object, "NOUN", 5, "obj"),
            ("を", "を", "ADP", 3, "case"),
            (verb_stem, verb_lemma, "VERB", 0, "root"),
            ("た", "た", "AUX", 5, "aux"),
        ]
        if rng.randint(0, 1):
            words.append(("。", "。", "PUNCT", 5, "punct"))
        for word_id, (form, lemma, upos, head, relation) in enumerate(words, 1):
            lines.append(f"{word_id}\t{form}\t{lemma}\t{upos}\t_\t_\t{head}\t{relation}\t_\tSpaceAfter=No\n")
        lines.append("\n")
    return "".join(lines)


def _generate_choice_jsonl(rng, example_count):
    """Return questions whose answer is the one choice that is a positive word."""
    rows = []
    for _ in range(example_count):
        choices = rng.choices(NEGATIVE_WORDS + NEUTRAL_WORDS, k=5)
        label = rng.randrange(len(choices))
        choices[label] = rng.choice(POSITIVE_WORDS)
        choice_columns = {f"choice{index}": choice for index, choice in enumerate(choices)}
        rows.append({"question": " ".join(sample_neutral_words(rng, 1, 5)), **choice_columns, "label": label})
    return "".join(json.dumps(row) + "\n" for row in rows)


def _generate_conversations_jsonl(rng, example_count):
    """Return conversations in which the assistant gives the sentiment of the user's message, and then repeats it."""
    rows = []
    for _ in range(example_count):
        text, label = sample_sentiment_example(rng)
        turns = [("user", text), ("assistant", label), ("user", "is"), ("assistant", label)][: rng.choice([2, 4])]
        rows.append({"messages": [{"role": role, "content": content} for role, content in turns]})
    return "".join(json.dumps(row) + "\n" for row in rows)


_SUFFIX_AND_GENERATOR_BY_TASK = {
    "classify": ("csv", _generate_classification_csv),
    "stsb": ("tsv", _generate_stsb_tsv),
    "squad": ("json", _generate_squad_json),
    "squad2": ("json", functools.partial(_generate_squad_json, unanswerable_fraction=0.4)),
    "ner": ("conll", _generate_ner_conll),
    "pos": ("conllu", _generate_treebank_conllu),
    "parse": ("conllu", _generate_treebank_conllu),
    "jcommonsenseqa": ("json", _generate_choice_jsonl),
    "sft": ("jsonl", _generate_conversations_jsonl),
}


def write_task_datasets(root):
    """Write a train and a dev file to `root / task` for every task, and return `root`."""
    for task, (suffix, generate_content) in _SUFFIX_AND_GENERATOR_BY_TASK.items():
        (root / task).mkdir(parents=True)
        for split, example_count in (("train", TRAIN_EXAMPLE_COUNT), ("dev", DEV_EXAMPLE_COUNT)):
            content = generate_content(random.Random(split), example_count)
            (root / task / f"{split}.{suffix}").write_text(content, "utf-8")
    return root


def run_finetune_jobs(jobs):
    """Call `api.finetune` with each dict of keyword arguments in `jobs`, and return the results."""
    return [api.finetune(**job) for job in jobs]

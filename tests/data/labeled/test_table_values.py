"""Tests of numbers, summary rows, indentation and missing labels in tables."""

import csv
import io
import json
from collections import Counter

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.data.labeled.squad import read_squad_examples
from lexkiln.data.labeled.tables import read_table
from lexkiln.data.labeled.text_classification import read_labeled_texts
from lexkiln.data.labeled.token_classification import read_tagged_sentences
from lexkiln.errors import UserError
from lexkiln.evaluation.classification import ClassificationEvaluator
from lexkiln.evaluation.metrics.ner import convert_to_iob2
from support.toys import write_text_file

INFERENCE_LABELS = ["entailment", "neutral", "contradiction"]


def read_text_column(directory, content, **settings):
    drop_counts = Counter()
    path = write_text_file(directory / "a.csv", content)
    table = read_table(path, ExampleReadConfig(**settings), drop_counts, lambda names: "text" in names)
    return [row["text"] for _, row in table.rows], drop_counts


def read_labeled_rows(directory, labels, delimiter=",", text_columns=("text",), **settings):
    content = io.StringIO()
    writer = csv.writer(content, delimiter=delimiter, lineterminator="\n")
    writer.writerow([*text_columns, "label"])
    writer.writerows([*text_columns, label] for label in labels)
    drop_counts = Counter()
    path = write_text_file(directory / "a.csv", content.getvalue())
    return read_labeled_texts(path, ExampleReadConfig(**settings), drop_counts, "needed"), drop_counts


@pytest.mark.parametrize(
    ("labels", "delimiter", "settings", "expected"),
    [
        (["998", "1.000", "1.002"], ";", {}, [998, 1000, 1002]),
        (["998", "1,000", "1,002"], ",", {}, [998, 1000, 1002]),
        (["1,250.25", "1,250", "\N{MINUS SIGN}3"], ",", {}, [1250.25, 1250, -3]),
        (["1.250,25", "1.250", "1,250"], "\t", {}, [1250.25, 1250, 1.25]),
        (["1\N{NO-BREAK SPACE}250,25", "2.000.000"], ";", {}, [1250.25, 2e6]),
        (["3,800", "0,5"], "\t", {}, [3.8, 0.5]),
        (["3,800", "12"], ";", {}, [3.8, 12]),
        (["1.250", "0.5"], ";", {}, [1.25, 0.5]),
        (["1.250", "5.000", "3"], ",", {}, [1.25, 5, 3]),
        (["1.250", "2.375"], ";", {"decimal_mark": "point"}, [1.25, 2.375]),
        (["1.250", "2.375"], ";", {"decimal_mark": "comma"}, [1250, 2375]),
    ],
)
def test_regression_labels_share_one_convention(labels, delimiter, settings, expected, tmp_path):
    examples, _ = read_labeled_rows(tmp_path, labels, delimiter, **settings)
    evaluator = ClassificationEvaluator("classify", ["score"], has_text_pairs=False)
    # One at a time, because a holdout split may lack the value that proves the convention.
    assert [evaluator.encode_labels([example])[0] for example in examples] == expected


@pytest.mark.parametrize(
    ("labels", "delimiter"),
    [(["3,800", "12"], ","), (["1.250", "2.375"], ";"), (["1.000", "998"], "\t"), (["1,250", "0.5", "0,5"], ";")],
)
def test_read_labeled_texts_rejects_ambiguous_numbers(labels, delimiter, tmp_path):
    with pytest.raises(UserError, match=f"line 2: {labels[0]} .* set decimal_mark"):
        read_labeled_rows(tmp_path, labels, delimiter)


def test_read_labeled_texts_preserves_spelling_of_fingerprinted_labels(tmp_path):
    examples, _ = read_labeled_rows(tmp_path, ["3,800", "0,50", "２"], ";")
    assert [example.label for example in examples] == ["3,800", "0,50", "２"]
    assert all(example.comma_is_decimal for example in examples)


@pytest.mark.parametrize(
    ("content", "summary_count"),
    [
        ("text,label\na,1.5\nb,2\nTotal,3.5\n", 1),
        ("text;label\n合計;1.252,25\na;1.250,25\nb;2\n", 1),
        ("text,label\na,1\nb,2.25\nTOTAL:,3.25\nAverage,1.6\n", 2),
        ("text,label\na,pos\nb,neg\nTotal,2\n", 1),
        ("text,label\na,pos\nb,neg\nTotal,\n", 1),
        ("id,text,label\n1,a,1\n2,b,0\nTotal,,1\n", 1),
        ("id,text,label\n7,a,1.5\n8,b,2\n9,Total,3.5\n", 1),
    ],
)
def test_read_table_drops_and_counts_summary_rows(content, summary_count, tmp_path):
    assert read_text_column(tmp_path, content) == (["a", "b"], {"summary_row": summary_count})


def test_read_table_drops_subtotals(tmp_path):
    content = "text,label\na,1\nb,2\n小計,3\nc,4\nd,5\n小計,9\n合計,12\n"
    assert read_text_column(tmp_path, content) == (list("abcd"), {"summary_row": 3})


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("text\na\nb\nTotal\n", "Total"),
        ("text,label\na,pos\nb,neg\nTotal,pos\n", "Total"),
        ("text,label\na,1\nb,0\nTotal,1\n", "Total"),
        ("text,label\na,1.5\nb,2\nTotal,4.5\n", "Total"),
        ("id,text\n1,a\n2,b\n3,Total\n", "Total"),
        ("text,note\na,\nb,seen\nTotal,\n", "Total"),
        ("text\na\nb\nText\n", "Text"),
        ("text\na\nb\ntext\n", "text"),
    ],
)
def test_read_table_keeps_example_that_resembles_summary_or_header(content, text, tmp_path):
    assert read_text_column(tmp_path, content) == (["a", "b", text], {})


def test_read_table_keeps_column_name_in_headerless_file(tmp_path):
    assert read_text_column(tmp_path, "a\nText\nb\n", columns="text") == (["a", "Text", "b"], {})


def test_read_table_counts_repeated_header(tmp_path):
    assert read_text_column(tmp_path, "id,text\n1,a\nID,Text\n2,b\n") == (["a", "b"], {"repeated_header": 1})


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@given(texts=st.lists(st.text('a ",;\n', min_size=1).filter(str.strip), max_size=4))
def test_read_table_preserves_indentation(delimiter, texts, tmp_path_factory):
    texts = ["def f():", "    return 1", *texts]
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter, lineterminator="\n").writerows(
        [("before", "text"), *((text, text) for text in texts)]
    )
    assert read_text_column(tmp_path_factory.mktemp("table"), content.getvalue())[0] == texts


@pytest.mark.parametrize("header", ["id, text, label", "id,text,label"])
def test_read_table_removes_space_after_delimiter(header, tmp_path):
    assert read_text_column(tmp_path, f'{header}\n1, a, x\n2, "b, c", y\n')[0] == ["a", "b, c"]


@pytest.mark.parametrize(
    ("classes", "marker"), [(INFERENCE_LABELS, "-"), (INFERENCE_LABELS, "-1"), (list("012"), "-1")]
)
def test_read_labeled_texts_drops_pairs_without_gold_label(classes, marker, tmp_path):
    examples, drop_counts = read_labeled_rows(tmp_path, [marker, *classes], text_columns=("premise", "hypothesis"))
    assert ([example.label for example in examples], drop_counts) == (classes, {"no_label": 1})


def test_read_labeled_texts_drops_minus_one_of_class_label_column(tmp_path):
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [-1, 1]})
    rows.cast_column("label", datasets.ClassLabel(names=["no", "yes"])).to_parquet(tmp_path / "a.parquet")
    drop_counts = Counter()
    examples = read_labeled_texts(tmp_path / "a.parquet", ExampleReadConfig(), drop_counts, "needed")
    assert ([example.label for example in examples], drop_counts) == (["yes"], {"no_label": 1})


@pytest.mark.parametrize("labels", ["-1 +1", "-1 0 1", "-1 0 1 2", "- +", "- 0 +", "- spam", "? . ,", "none NA rude"])
def test_read_labeled_texts_keeps_classes_that_resemble_missing_labels(labels, tmp_path):
    examples, drop_counts = read_labeled_rows(tmp_path, labels.split())
    assert ([example.label for example in examples], drop_counts) == (labels.split(), {})


@pytest.mark.parametrize("labels", ["- sport news", "? sport news", "#N/A sport", "NaN 0 1", "n/a 0 1"])
def test_read_labeled_texts_rejects_placeholder_label(labels, tmp_path):
    with pytest.raises(UserError, match=r"line 2: .* marks a missing label"):
        read_labeled_rows(tmp_path, labels.split())
    assert read_labeled_rows(tmp_path, labels.split(), bad_records="skip")[1] == {"bad_record": 1}


@pytest.mark.parametrize(
    "content",
    [
        "Annotated names\n\nword\ttag\nAnn\tB-PER\nran\tO\n",
        "tag\tword\tnote\nB-PER\tAnn\tseen\nO\tran\tseen\n",
        '"word"\t"tag"\n"Ann"\t"B-PER"\n"ran"\t"O"\n',
        "Ann PER-B\nran _\n",
    ],
)
def test_read_tagged_sentences_finds_words_and_tags(content, tmp_path):
    (sentence,) = read_tagged_sentences(
        write_text_file(tmp_path / "a.tsv", content), ExampleReadConfig(), Counter(), "ner"
    )
    assert (sentence.words, convert_to_iob2(sentence.tags)) == (("Ann", "ran"), ["B-PER", "O"])


def test_read_tagged_sentences_distinguishes_single_letter_types_from_roles(tmp_path):
    (sentence,) = read_tagged_sentences(
        write_text_file(tmp_path / "a.conll", "Ann P\nNew L\nYork L\n"), ExampleReadConfig(), Counter(), "ner"
    )
    assert convert_to_iob2(sentence.tags) == ["B-P", "B-L", "I-L"]


def test_read_tagged_sentences_rejects_null_tag(tmp_path):
    path = write_text_file(tmp_path / "a.jsonl", json.dumps({"tokens": ["a", "b"], "ner_tags": ["B-PER", None]}))
    with pytest.raises(UserError, match="line 1: each word and tag must be a string"):
        read_tagged_sentences(path, ExampleReadConfig(), Counter(), "ner")


@pytest.mark.parametrize(
    ("name", "template"), [("a.json", "%s"), ("a.jsonl", '{"text": %s}'), ("a.json", '{"paragraphs": %s}')]
)
@pytest.mark.parametrize(
    ("read_examples", "option"),
    [(read_labeled_texts, "needed"), (read_tagged_sentences, "ner"), (read_squad_examples, True)],
)
def test_readers_reject_deeply_nested_json(name, template, read_examples, option, tmp_path):
    path = write_text_file(tmp_path / name, template % ("[" * 200_000 + "]" * 200_000))
    with pytest.raises(UserError, match="nested more than 200 levels"):
        read_examples(path, ExampleReadConfig(), Counter(), option)

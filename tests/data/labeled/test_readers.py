"""Tests of the readers of labeled examples."""

import csv
import io
import json
from collections import Counter

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.data.labeled.conllu import format_conllu_sentence, read_conllu_sentences
from lexkiln.data.labeled.labels import infer_class_names
from lexkiln.errors import UserError
from lexkiln.evaluation.task_dataset import load_evaluation_dataset, read_task_examples
from lexkiln.finetune.config import TaskEvaluationConfig

EXPECTED_ROWS = [(("Good, really",), "pos"), (('A "bad" one',), "neg"), (("二行\n目",), "pos")]
CSV = 'text,label\n"Good, really",pos\n"A ""bad"" one",neg\n"二行\n目",pos\n'


@pytest.fixture
def read_examples(tmp_path):
    """Return a function that writes `content` to the file `name`, and returns its examples for `task`."""

    def read_examples(task, name, content, **settings):
        path = tmp_path / name
        path.write_bytes(content.encode(settings.get("encoding", "utf-8")) if isinstance(content, str) else content)
        return read_task_examples(task, path, ExampleReadConfig(**settings), Counter(), "needed")

    return read_examples


def get_rows(examples):
    return [(example.texts, example.label) for example in examples]


def get_words_and_tags(sentences):
    return [(sentence.words, sentence.tags) for sentence in sentences]


def format_squad(answer_start):
    question = {"id": "q7", "question": "誰?", "answers": [{"text": "猫", "answer_start": answer_start}]}
    return json.dumps({"data": [{"paragraphs": [{"context": "吾輩は猫である", "qas": [question]}]}]}, indent=1)


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.csv", CSV, {}),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n"), {}),
        ("a.csv", "Reviews, 2026\n\n" + CSV.replace("text,label", " Text , LABEL ,") + ",,\n\n", {}),
        ("a.csv", "sep=;\n" + CSV.replace('",', '";').replace("text,", "text;"), {}),
        ("a.tsv", CSV.replace('",', '"\t').replace("text,", "text\t"), {}),
        ("a.csv", CSV.replace("neg\n", "neg\ntext,label\n"), {}),
        ("a.csv", CSV.replace("text,label", "本文,ラベル"), {"encoding": "cp932"}),
        ("a.csv", CSV.replace("text,label", "body,mood"), {"text_key": "Body", "label_key": "mood"}),
        ("a", CSV.partition("\n")[2], {"columns": "text, label"}),
        ("a.jsonl", "\n\n".join(json.dumps({"Text": text, "label": label}) for (text,), label in EXPECTED_ROWS), {}),
        ("a.json", json.dumps([{"text": text, "label": label} for (text,), label in EXPECTED_ROWS], indent=1), {}),
    ],
)
def test_classification_reader_gives_same_rows_for_file_variant(read_examples, name, content, settings):
    assert get_rows(read_examples("classify", name, content, **settings)) == EXPECTED_ROWS


@given(st.lists(st.text('ab ",;\t\n|', min_size=1).filter(str.strip), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_classification_reader_round_trips_csv_writer_output(tmp_path_factory, cells, delimiter):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("id", "text", "label"), *((1, cell, "x") for cell in cells)])
    path = tmp_path_factory.mktemp("table") / "a.csv"
    path.write_text(content.getvalue())
    examples = read_task_examples("classify", path, ExampleReadConfig(), Counter(), "needed")
    assert [example.texts[0] for example in examples] == [cell.strip() for cell in cells]


def test_classification_reader_keeps_unbalanced_tsv_quotes_as_text(read_examples):
    examples = read_examples("sst2", "a.tsv", 'sentence\tlabel\n"opens\t1\nbetween\t0\ncloses"\t1\n')
    assert get_rows(examples) == [(('"opens',), "positive"), (("between",), "negative"), (('closes"',), "positive")]


@pytest.mark.parametrize(
    ("task", "name", "content", "message"),
    [
        ("classify", "a.csv", "body,label\na,b\n", r"a\.csv, line 1: among 'body', 'label' there is no column of text"),
        ("classify", "a.csv", "text,mood\na,b\n", "no column of labels; set label_key"),
        ("classify", "a.csv", "text,score,class\na,1,b\n", "both 'score' and 'class'"),
        ("classify", "a.csv", "text,label\na,b\nc, d,e\n", r"line 3: 3 field\(s\) for the 2 columns"),
        ("classify", "a.csv", 'text,label\na,b\n"c,d\ne,f\n', "line 3: a quote is not closed"),
        ("classify", "a.csv", "text,label\na,b\nc,\n", "line 3: the column 'label' must contain exactly one label"),
        ("classify", "a.csv", "text,label\na,b\n猫,b\n".encode("cp932"), "line 3: not utf-8 text"),
        (
            "classify",
            "a.jsonl",
            '{"text": "a", "label": 1}\n{"label": 0}',
            "line 2: the column 'text' contains no text",
        ),
        ("rte", "a.tsv", "sentence1\tsentence2\tlabel\na\tb\tneutral\n", "line 2: unknown label 'neutral'"),
        ("classify", "a.csv", "text,label\na,b\n,c\n", "line 3: the text is empty"),
        ("classify", "a.jsonl", '{"text": "a", "label": NaN}', "must contain exactly one label"),
        ("ner", "a.conll", "a 0\nb 1\n", "numbers with no names"),
        ("ner", "a.conll", "a O\n", "marks no entity"),
        ("rte", "a.tsv", "sentence\tlabel\na\t1\n", "RTE, which has pairs"),
        ("ner", "a.conll", "a O\nb O\nc\n", r"line 3: 1 column\(s\)"),
        ("ner", "a.jsonl", '{"tokens": ["a"], "ner_tags": [3]}', "numbers with no names"),
        ("parse", "a.conllu", "1\ta\ta\tX\t_\t_\t4\tdep\t_\t_\n", "line 1: the head '4'"),
        ("parse", "a.conllu", "# text = b\n1\ta\ta\tX\t_\t_\t0\troot\t_\t_\n", "line 2: the word forms differ"),
    ],
)
def test_reader_reports_error_with_location(read_examples, task, name, content, message):
    with pytest.raises(UserError, match=message):
        read_examples(task, name, content)


@pytest.mark.parametrize(
    ("task", "name", "content", "bad_record_count"),
    [
        ("classify", "a.csv", "text,label\na,b\nc,d,e\nf,\n", 2),
        ("parse", "a.conllu", "1\ta\ta\tX\t_\t_\t0\troot\t_\t_\n\n1\tb\tb\tX\t_\t_\t4\tdep\t_\t_\n", 1),
        ("squad", "a.jsonl", '{"question": "q", "context": "a", "answers": [{"text": "a", "answer_start": 0}]}\n{}', 1),
    ],
)
def test_reader_counts_skipped_bad_records(task, name, content, bad_record_count, tmp_path):
    (tmp_path / name).write_text(content)
    dataset = load_evaluation_dataset(task, tmp_path / name, TaskEvaluationConfig(bad_records="skip"), "dev")
    assert len(dataset.splits["dev"]) == 1
    assert dataset.drop_counts == {"bad_record": bad_record_count}


def test_squad_offsets_count_characters(read_examples):
    assert read_examples("squad", "a.json", format_squad(3))[0].answer_texts == ["猫"]


def test_squad_rejects_answer_at_wrong_offset(read_examples):
    with pytest.raises(UserError, match=r"a\.json, line 9, question q7: the answer '猫' is not at answer_start=9"):
        read_examples("squad", "a.json", format_squad(9))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["Spam", "spam", "spam", "ham"], ["ham", "spam"]),
        (["10", "2.0", "２"], ["2", "10"]),
        (["1.000000000000000000e+00", "0.000000000000000000e+00", "1"], ["0", "1"]),
    ],
)
def test_infer_class_names_merges_spellings(labels, expected):
    assert infer_class_names(labels) == expected


def test_conll_reader_keeps_hash_signs_and_skips_document_markers(read_examples):
    content = "-DOCSTART- -X- O\r\n\r\n# SYM O\r\nEU NNP B-ORG\r\n\t\r\n#tag NN O"
    assert get_words_and_tags(read_examples("ner", "a.txt", content)) == [
        (("#", "EU"), ("O", "B-ORG")),
        (("#tag",), ("O",)),
    ]
    assert read_examples("pos", "a.txt", content)[0].tags == ("SYM", "NNP")


@pytest.mark.parametrize("content", ["1\tAnn\tB-PER\n2\tran\tO\n", "Word\tTag\nAnn\tB-PER\nran\tO\n"])
def test_conll_reader_skips_id_column_or_header(read_examples, content):
    assert get_words_and_tags(read_examples("ner", "a.tsv", content)) == [(("Ann", "ran"), ("B-PER", "O"))]


@pytest.mark.parametrize("data_template", ["{}/saved", "{}/parquet", "datasets:{}/parquet"])
def test_readers_use_class_names_of_datasets_library(data_template, tmp_path):
    class_label = datasets.ClassLabel(names=["O", "B-PER"])
    columns = {
        "text": ["a"],
        "label": [1],
        "tokens": [["a", "b"]],
        "ner_tags": [[1, 0]],
        "question": ["q"],
        "context": ["abc"],
        "answers": [{"text": ["b"], "answer_start": [1]}],
    }
    dataset = datasets.Dataset.from_dict(columns)
    dataset = dataset.cast_column("label", class_label).cast_column("ner_tags", datasets.List(class_label))
    datasets.DatasetDict(train=dataset, validation=dataset).save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "parquet/validation-00000-of-00001.parquet")

    def load_example(task):
        data = data_template.format(tmp_path)
        (example,) = load_evaluation_dataset(task, data, TaskEvaluationConfig(), "dev").splits["dev"]
        return example

    assert load_example("classify").label == "B-PER"
    assert load_example("ner").tags == ("B-PER", "O")
    assert load_example("squad").answer_texts == ["b"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "directory", "split", "expected_counts"),
    [
        ("cola", "glue/CoLA", "dev", [1043]),
        ("mrpc", "glue/MRPC", "dev", [408]),
        ("mrpc", "glue/MRPC", "train", [3668]),
        ("stsb", "glue/STS-B", "dev", [1500]),
        ("qqp", "glue/QQP", "dev", [2000]),
        ("qnli", "glue/QNLI", "dev", [5463]),
        ("rte", "glue/RTE", "dev", [277]),
        ("wnli", "glue/WNLI", "dev", [71]),
        ("mnli", "glue/MNLI", "dev", [9815, 1000]),
        ("mnli", "glue/MNLI", "train", [5000]),
        ("squad", "squad", "dev", [10570]),
        ("squad2", "squad", "dev", [6078]),
        ("ner", "wnut17", "train", [3394]),
        ("ner", "wnut17", "test", [1287]),
        ("pos", "ud-english-ewt", "dev", [2001]),
        ("parse", "ud-japanese-gsd", "test", [543]),
    ],
)
def test_reader_gives_published_example_count(task, directory, split, expected_counts, shared):
    splits = load_evaluation_dataset(task, shared / directory, TaskEvaluationConfig(), split).splits
    assert list(map(len, splits.values())) == expected_counts


@pytest.mark.slow
def test_conllu_round_trips_treebank(shared, tmp_path):
    sentences = read_conllu_sentences(shared / "ud-english-ewt/en_ewt-ud-dev.conllu.xz", ExampleReadConfig(), Counter())
    assert sum(len(sentence.words) for sentence in sentences) == 25147
    path = tmp_path / "a.conllu"
    path.write_text(
        "".join(format_conllu_sentence(1, sentence.text, sentence.words) for sentence in sentences), "utf-8"
    )
    restored = read_conllu_sentences(path, ExampleReadConfig(), Counter())
    assert [sentence.words for sentence in restored] == [sentence.words for sentence in sentences]

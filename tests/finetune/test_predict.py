"""`predict` with fine-tuned models, on texts and files."""

import pytest

from lexkiln import api
from lexkiln.cli.display import render_result
from lexkiln.errors import UserError
from support.tasks import DEV_EXAMPLE_COUNT

pytestmark = pytest.mark.slow


@pytest.fixture
def predict(finetuned):
    """A function that returns the predictions of the BERT that is fine-tuned on a task."""
    return lambda task, *inputs, **kwargs: api.predict(finetuned(task)["out"], *inputs, **kwargs)["predictions"]


def test_classifier_reads_text_files_and_texts(predict, tmp_path):
    (tmp_path / "a.txt").write_text("\ufeffthe error\r\n\r\nthe value\r\n", "utf-8")
    assert [row["label"] for row in predict("classify", tmp_path / "a.txt", "a false")] == ["bad", "good", "bad"]


def test_classifier_reads_table(predict, task_data):
    assert len(predict("classify", task_data / "classify/dev.csv")) == DEV_EXAMPLE_COUNT


def test_pair_model_reads_two_texts(predict):
    assert predict("stsb", "the", "a true")[0]["value"] > predict("stsb", "the", "a false")[0]["value"] + 2


def test_pair_model_reads_tab_separated_text_file(predict, tmp_path):
    (tmp_path / "pairs.txt").write_text("the\ta true\nof\ta false\n")
    assert [row["pair"] for row in predict("stsb", tmp_path / "pairs.txt")] == ["a true", "a false"]


def test_pair_model_rejects_single_text(predict):
    with pytest.raises(UserError, match="texts in pairs"):
        predict("stsb", "alone")


def test_squad_finds_answer_beyond_first_window(predict):
    passage = "the class " * 40 + "quixote is a name"
    assert [(row["answer"], row["start"]) for row in predict("squad", "name", passage)] == [("quixote", 400)]


def test_squad2_returns_empty_answer_for_unanswerable_question(predict):
    assert predict("squad2", "name", "the class is a name")[0]["answer"] == ""


def test_ner_returns_entity_offsets_in_long_text(predict):
    (row,) = predict("ner", "the  class " * 40 + "of zebulon")
    assert len(row["tags"]) == 82
    assert row["entities"] == [{"entity": "zebulon", "type": "PER", "start": 443, "end": 450}]


def test_ner_reads_conll_columns_from_text_file(finetuned, tmp_path):
    (tmp_path / "test.txt").write_text("the O\nzebulon B-PER\n")
    result = api.predict(finetuned("ner")["out"], tmp_path / "test.txt")
    assert render_result(result, "predict") == "the zebulon  ->  zebulon (PER)"


def test_word_level_tagger_rejects_unsegmented_japanese(finetuned):
    with pytest.raises(UserError, match="put spaces between them"):
        api.predict(finetuned("pos", "gpt-tiny")["out"], "猫がパンを見た")


def test_predict_rejects_missing_file(predict):
    with pytest.raises(UserError, match=r"no such file: reviews\.csv"):
        predict("classify", "reviews.csv")


def test_predict_rejects_directory(predict, tmp_path):
    with pytest.raises(UserError, match="is a directory"):
        predict("ner", str(tmp_path))


def test_parser_segments_sentences_and_words(predict):
    first, second = predict("parse", "犬がパンを食べた。先生が猫を見た")
    assert [word["form"] for word in first["words"]] == ["犬", "が", "パン", "を", "食べ", "た", "。"]
    verb = second["words"][4]
    assert (verb["form"], verb["lemma"], verb["upos"]) == ("見", "見る", "VERB")


def test_parser_applies_user_dictionary(predict, tmp_path):
    (tmp_path / "words.csv").write_text("Form,UPOS,Lemma\n猫が学生,noun,猫学生\n", "utf-8")
    (sentence,) = predict("parse", "犬が猫が学生を見た", set=[f"task.dictionary={tmp_path / 'words.csv'}"])
    word = sentence["words"][2]
    assert (word["form"], word["lemma"], word["upos"]) == ("猫が学生", "猫学生", "NOUN")


@pytest.mark.parametrize("text", ["ﾊﾟﾝがﾊﾞｽを見た", "ハ\u309aンか\u3099犬を見た"])
def test_parser_never_starts_word_at_voicing_mark(text, predict):
    (sentence,) = predict("parse", text)
    forms = [word["form"] for word in sentence["words"]]
    assert "".join(forms) == text
    assert not any(form[0] in "ﾞﾟ\u3099\u309a" for form in forms)

"""`baseline tfidf` and its vectorizer, compared with scikit-learn's pipeline."""

import json

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from lexkiln import api
from lexkiln.baselines.text.classification.vectorizer import TextVectorizer, TextVectorizerConfig
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.errors import UserError
from support.corpora import generate_prose
from support.dashboards import build_offline_wandb_environment, read_wandb_records
from support.toys import write_jsonl_rows


@pytest.mark.parametrize("class_count", [2, 3])
def test_tfidf_probabilities_match_scikit_learn(class_count, tmp_path):
    texts = [generate_prose(seed, 20) for seed in range(80)]
    labels = np.arange(80) % class_count
    rows = [{"text": text, "label": int(label)} for text, label in zip(texts, labels, strict=True)]
    write_jsonl_rows(tmp_path / "data" / "train.jsonl", rows[20:])
    dev_path = write_jsonl_rows(tmp_path / "data" / "dev.jsonl", rows[:20])
    overrides = ["words.split=spaces", "features.char_ngrams=0"]
    result = api.baseline("tfidf", data=tmp_path / "data", out=tmp_path / "run", set=overrides)
    vectorizer = TfidfVectorizer(token_pattern=r"\S+", ngram_range=(1, 2), sublinear_tf=True).fit(texts[20:])
    reference = LogisticRegression(alpha=0.1, tol=1e-8).fit(vectorizer.transform(texts[20:]), labels[20:])
    expected_probs = reference.predict_proba(vectorizer.transform(texts[:20]))
    predictions = api.predict(tmp_path / "run", dev_path)["predictions"]
    assert [row["score"] for row in predictions] == pytest.approx(expected_probs.max(1), abs=1e-3)
    assert result["metrics"]["accuracy"] == (expected_probs.argmax(1) == labels[:20]).mean()


@pytest.mark.parametrize(("weighting", "expected"), [("binary", [1, 1, 0]), ("count", [2, 1, 0])])
def test_vectorizer_applies_binary_and_count_weighting(weighting, expected):
    config = TextVectorizerConfig(weighting=weighting, word_ngrams=1, char_ngrams=0)
    vectors = TextVectorizer(config, WordTokenizerConfig()).fit_transform(["a b A", "c"]).toarray()
    assert vectors[0] == pytest.approx(expected / np.linalg.norm(expected))


@pytest.fixture
def japanese_topics_path(tmp_path):
    nouns_by_topic = {"動物": "猫 犬 馬 鳥 魚 牛", "乗り物": "電車 自転車 飛行機 船 バス 車"}
    rows = [
        {"text": f"{time}は{noun}を見た。", "label": topic}
        for topic, nouns in nouns_by_topic.items()
        for noun in nouns.split()
        for time in ("昨日", "今日", "朝", "夜")
    ]
    return write_jsonl_rows(tmp_path / "data.jsonl", rows)


def test_tfidf_classifies_and_searches_japanese(japanese_topics_path, tmp_path):
    result = api.baseline("TF-IDF", data=japanese_topics_path, out=tmp_path / "run")
    assert result["metrics"]["accuracy"] == 1
    (prediction,) = api.predict(tmp_path / "run", "ﾊﾞｽが来た", set=["search=2"])["predictions"]
    assert prediction["label"] == "乗り物"
    assert ["バス" in neighbor["text"] for neighbor in prediction["nearest"]] == [True, True]


@pytest.mark.slow
def test_tfidf_metrics_appear_in_wandb_and_report(japanese_topics_path, tmp_path, monkeypatch):
    for name, value in build_offline_wandb_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    run_directory = tmp_path / "run"
    api.baseline("tfidf", data=japanese_topics_path, out=run_directory, set=["wandb.project=tests"])
    summaries = [record["summary"] for record in read_wandb_records(run_directory) if record["type"] == "summary"]
    assert any(summary["update"].get("dev.accuracy") == 1 for summary in summaries)
    api.report(run_directory, out=tmp_path / "page.html")
    assert "dev.accuracy" in (tmp_path / "page.html").read_text()


def test_tfidf_infers_glue_pair_task_from_directory_name(tmp_path):
    # An even seed gives two identical sentences, and an odd seed two unrelated ones.
    rows = [
        {
            "sentence1": generate_prose(seed, 20),
            "sentence2": generate_prose(seed + 1000 if seed % 2 else seed, 20),
            "score": 0 if seed % 2 else 5,
        }
        for seed in range(60)
    ]
    write_jsonl_rows(tmp_path / "STS-B" / "train.jsonl", rows)
    result = api.baseline("tfidf", data=tmp_path / "STS-B", out=tmp_path / "run")
    assert result["task"] == "stsb"
    assert result["metrics"]["pearson"] > 0.95
    with pytest.raises(UserError, match="in pairs"):
        api.predict(tmp_path / "run", "alone")


@pytest.mark.slow
def test_tfidf_reaches_98_percent_on_sms_spam_without_leakage(shared, tmp_path):
    data = shared / "sms-spam" / "SMSSpamCollection.xz"
    assert api.baseline("tfidf", data=data, out=tmp_path, set=["columns=label,text"])["metrics"]["accuracy"] >= 0.98
    train_texts = {texts[0].lower() for texts, _ in json.loads((tmp_path / "model.json").read_text())["training"]}
    dev_rows = map(json.loads, (tmp_path / "predictions" / "dev.jsonl").read_text().splitlines())
    assert train_texts.isdisjoint(row["texts"][0].lower() for row in dev_rows)

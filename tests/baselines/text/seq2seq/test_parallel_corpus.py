"""Reading of sentence pairs in the formats that users save."""

from collections import Counter

import pytest

from lexkiln.baselines.text.config import RnnTranslationConfig
from lexkiln.baselines.text.seq2seq.parallel_corpus import read_parallel_corpus
from lexkiln.errors import UserError
from support.toys import write_text_file


def read_all_pairs(tmp_path, texts_by_file_name, **settings):
    for file_name, text in texts_by_file_name.items():
        write_text_file(tmp_path / "data" / file_name, text)
    splits = read_parallel_corpus(tmp_path / "data", RnnTranslationConfig(**settings), tmp_path / "run", Counter())
    return sorted(splits["train"] + splits["dev"])


@pytest.mark.parametrize(
    ("texts_by_file_name", "settings"),
    [
        ({"train.en": "cat\ndog\n", "train.ja": "猫\n犬", "README": "notes"}, {}),
        ({"Corpus.EN.txt": "\ufeffcat\r\n\r\ndog\r\n\r\n", "Corpus.JA.txt": "猫\n鳥\n犬\n"}, {}),
        ({"train.en": "cat", "train.ja": "猫", "dev.en": "dog", "dev.ja": "犬", "all.en": "dog", "all.ja": "犬"}, {}),
        ({"train.en": "cat\ndog", "train.ja": "猫\n犬", "stats.json": "{}"}, {}),
        ({"a.ja": "cat\ndog\n", "a.en": "猫\n犬\n"}, {"source": "ja"}),
        ({"pairs.csv": "My pairs\n\nJapanese;English\n猫;cat\n犬;dog\n"}, {}),
        ({"train.tsv": "cat\t猫\n", "dev.tsv": "dog\t犬\n"}, {"columns": "source,target"}),
    ],
)
def test_read_parallel_corpus_is_independent_of_file_format(texts_by_file_name, settings, tmp_path):
    assert read_all_pairs(tmp_path, texts_by_file_name, **settings) == [("cat", "猫"), ("dog", "犬")]


@pytest.mark.parametrize(
    ("texts_by_file_name", "message"),
    [
        ({"train.en": "cat\ndog\n", "train.ja": "猫\n"}, "has 2 lines, but .* has 1"),
        ({"train.de": "Katze\n", "train.ja": "猫\n"}, "set source and target"),
        ({"train.en": "cat\n", "train.ja": "猫\n", "test.en": "dog\n"}, "test.en has no counterpart"),
    ],
)
def test_read_parallel_corpus_rejects_misaligned_or_ambiguous_files(texts_by_file_name, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_all_pairs(tmp_path, texts_by_file_name)

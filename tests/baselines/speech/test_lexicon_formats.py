"""A pronunciation lexicon is read identically from each common file layout."""

import pytest

from lexkiln.baselines.speech.config import SpeechRecognitionConfig
from lexkiln.baselines.speech.recognition.lexicon import read_lexicon
from support.toys import write_text_file


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("a.dict", "cat  K AE1 T\ncat(2)  K AA1 T # rare\n"),
        ("a.txt", "cat 1.0 K AE1 T\ncat\t0.4\t0.05\tK AA1 T\n"),
        ("a.tsv", "Word\tPronunciation\ncat\tK AE1 T\ncat\tK AA1 T\n"),
        ("a.csv", "cat,K AE1 T\ncat(2),K AA1 T\n"),
        ("a.csv", 'Phonemes;Word\n"K AE1 T";cat\nK AA1 T;cat\n'),
    ],
)
def test_read_lexicon_accepts_common_layouts(file_name, text, tmp_path):
    config = SpeechRecognitionConfig.model_construct(lexicon=str(write_text_file(tmp_path / file_name, text)))
    assert read_lexicon(config, "hmm") == {"cat": ["K AE T", "K AA T"]}

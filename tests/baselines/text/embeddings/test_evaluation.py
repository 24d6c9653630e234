"""Reading of word similarity benchmarks in the formats that users save."""

import pytest

from lexkiln.baselines.text.embeddings.evaluation import read_word_vector_benchmark
from lexkiln.data.io.line_reader import FileReadConfig
from lexkiln.errors import UserError
from support.toys import write_text_file


@pytest.mark.parametrize(
    "text",
    [
        "# notes\ncat\tdog\t7.5\n猫\t犬\t8\n",
        "Ratings\r\nA;B;Mean\r\ncat;dog;7,5\r\n;;\r\n猫;犬;8",
        "7.5,cat,dog\n8,猫,犬",
        'a,b,score\ncat,dog,"7,5"\n猫,犬,8\nTotal,,"15,5"\n',
        "a b tag mean note\ncat dog N 7.5 0.1\n猫 犬 N 8 0.2",
    ],
)
def test_read_benchmark_is_independent_of_file_format(text, tmp_path):
    benchmark = read_word_vector_benchmark(write_text_file(tmp_path / "pets.csv", text), FileReadConfig())
    assert benchmark.words == [["cat", "dog"], ["猫", "犬"]]
    assert benchmark.ratings == [7.5, 8]


@pytest.mark.parametrize("text", ["a,b,score\ncat,dog,\nsun,car,1\nman,boy,7\n", "cat dog n/a\nsun car 1\nman boy 7\n"])
def test_read_benchmark_rejects_first_pair_without_rating(text, tmp_path):
    with pytest.raises(UserError, match="expected two words and a numeric rating"):
        read_word_vector_benchmark(write_text_file(tmp_path / "pets.csv", text), FileReadConfig())

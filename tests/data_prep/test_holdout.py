"""The size of the validation split, and which documents share a split."""

from collections import defaultdict

import numpy as np
import pytest

from lexkiln import api
from lexkiln.data.io.files import FileRange
from lexkiln.data.prepared.dataset import PreparedDataset
from lexkiln.data.prepared.megatron import MegatronIndexedDataset
from lexkiln.data_prep import holdout
from lexkiln.data_prep.sketches import compute_sketches
from support.corpora import generate_prose, read_directory_contents, read_prepared_documents, read_prepared_texts


def get_validation_fraction(data_directory):
    result = api.inspect(data_directory)
    return result["splits"]["validation"]["tokens"] / result["tokens"]


def get_split_ngrams(data_directory, split):
    records = (record.tolist() for record in PreparedDataset(data_directory).open_split(split))
    return {tuple(ids[start : start + 20]) for ids in records for start in range(len(ids) - 20)}


def get_splits_by_body(data_directory, bodies):
    """Return the set of splits of each body's copies, found by its first line."""
    first_lines = {body.partition("\n")[0] for body in bodies}
    splits = defaultdict(set)
    for row in read_prepared_documents(data_directory):
        (line,) = first_lines.intersection(row["text"].split("\n"))
        splits[line].add(row["split"])
    return list(splits.values())


CORPORA = {
    "book_and_readme": lambda: [generate_prose(0, 20_000), "A collection of books."],
    "two_books": lambda: [generate_prose(0, 9000), generate_prose(1, 10_000)],
    "few_books": lambda: [generate_prose(seed, 2000 + 1500 * seed) for seed in range(6)],
    "tiny_documents": lambda: [f"note {number}" for number in range(5000)],
    "books_among_notes": lambda: [
        *(f"note {number}" for number in range(2000)),
        generate_prose(0, 20_000),
        generate_prose(1, 9000),
    ],
    "shared_boilerplate": lambda: [f"{generate_prose(seed, 20)}\n{generate_prose(9999, 100)}" for seed in range(600)],
    "overlapping_windows": lambda: [
        "\n".join(generate_prose(start + line, 20) for line in range(4)) for start in range(400)
    ],
    "one_repeated_document": lambda: (
        [generate_prose(0, 20)] * 300 + [generate_prose(seed, 20) for seed in range(1, 500)]
    ),
}


@pytest.mark.parametrize("val_fraction", [0.01, 0.2])
@pytest.mark.parametrize("name", CORPORA)
@pytest.mark.slow
def test_validation_size_is_near_val_fraction(name, val_fraction, prepare, small_units, tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MIN_CANDIDATES", 100)
    texts = CORPORA[name]()
    result = prepare(texts, f"val_fraction={val_fraction}")
    assert get_validation_fraction(tmp_path / "out") == pytest.approx(val_fraction, rel=0.11)
    assert result["documents_out"] == len(texts)
    assert read_prepared_texts(tmp_path / "out") == sorted(texts)
    lengths = [len(row["ids"]) for row in read_prepared_documents(tmp_path / "out")]
    report = api.inspect(tmp_path / "out")
    assert (report["document_tokens"]["shortest"], report["document_tokens"]["longest"]) == (min(lengths), max(lengths))
    assert sum(report["documents_by_tokens"].values()) == len(texts)


@pytest.mark.slow
def test_copies_of_long_document_are_cut_at_same_text(prepare, small_units, tmp_path):
    book = generate_prose(0, 6000)
    texts = [book, f"\n{book}\n", f"{generate_prose(1, 100)}\n{book}", f"{book}\n{generate_prose(2, 100)}", book]
    prepare(texts, "val_fraction=0.1", "workers=1")
    assert get_validation_fraction(tmp_path / "out") == pytest.approx(0.1, rel=0.2)
    assert not get_split_ngrams(tmp_path / "out", "train") & get_split_ngrams(tmp_path / "out", "validation")
    prepare(texts, "val_fraction=0.1", "workers=3", out="parallel")
    assert read_directory_contents(tmp_path / "parallel") == read_directory_contents(tmp_path / "out")


def test_export_writes_head_and_tail_of_cut_document(prepare, tmp_path):
    prepare([generate_prose(0, 3000)], "val_fraction=0.1")
    api.export(tmp_path / "out", out=tmp_path / "export")
    pieces = []
    for path in (tmp_path / "export/train.bin", tmp_path / "export/validation.bin"):
        ((token_ids, _),) = MegatronIndexedDataset(path).iter_documents_in_range(FileRange(path))
        pieces += token_ids[:-1].tolist()
    assert pieces == read_prepared_documents(tmp_path / "out")[0]["ids"]


@pytest.mark.parametrize("variation", ["unique_footer", "shared_footer", "header"])
@pytest.mark.slow
def test_near_duplicate_pairs_share_split(variation, prepare, small_units, tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MIN_CANDIDATES", 100)
    bodies = [generate_prose(seed, 160) for seed in range(300)]
    texts = []
    for copy_index in (1, 2):
        for index, body in enumerate(bodies):
            extra = generate_prose(1000 * copy_index + (0 if variation == "shared_footer" else index), 20)
            texts.append(f"{extra}\n{body}" if variation == "header" else f"{body}\n{extra}")
    prepare(texts, "val_fraction=0.15")
    held_out = [splits for splits in get_splits_by_body(tmp_path / "out", bodies) if splits != {"train"}]
    assert len(held_out) > 35
    assert sum(len(splits) == 1 for splits in held_out) >= 0.9 * len(held_out)


def test_short_documents_with_long_footers_share_split(prepare, tmp_path):
    bodies = [f"Entry {index}" for index in range(200)]
    texts = [
        f"{body}\n{generate_prose(1000 * copy + index, 20)}" for copy in (1, 2) for index, body in enumerate(bodies)
    ]
    prepare(texts, "val_fraction=0.2")
    assert all(len(splits) == 1 for splits in get_splits_by_body(tmp_path / "out", bodies))


@pytest.mark.slow
def test_shared_text_has_same_split_in_two_datasets(prepare, tmp_path):
    shared_texts = [generate_prose(seed, 20) for seed in range(500)]
    splits = []
    for name, first_seed in (("first", 1000), ("second", 5000)):
        prepare(
            shared_texts + [generate_prose(first_seed + seed, 20) for seed in range(1500)], "val_fraction=0.3", out=name
        )
        splits.append({row["text"]: row["split"] for row in read_prepared_documents(tmp_path / name)})
    assert [splits[0][text] for text in shared_texts] == [splits[1][text] for text in shared_texts]


@pytest.mark.parametrize("shared_count", [0, 150, 270])
def test_band_match_rate_is_squared_jaccard_similarity(shared_count):
    token_ids = np.random.default_rng(0).integers(50_000, size=(1000, 2, 300), dtype=np.uint32)
    token_ids[:, 1, :shared_count] = token_ids[:, 0, :shared_count]
    keys = np.zeros(2000, np.uint64)
    bands = compute_sketches(token_ids.ravel(), np.full(2000, 300), keys, keys)["bands"][:, :-1]
    shared_ngrams = max(shared_count - 7, 0)
    similarity = shared_ngrams / (2 * 293 - shared_ngrams)
    assert (bands[::2] == bands[1::2]).mean() == pytest.approx(similarity**2, abs=0.03)

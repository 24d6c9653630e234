"""Compares `lexkiln prepare` with datatrove on tokenization, Gopher's rules and MinHash, and measures its scaling.

The MB/s columns are steady-state throughput: they exclude imports on both sides, and the startup of Ray for lexkiln.
"""

import argparse
import itertools
import json
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from harness import Measurement, print_header, print_row, run_lexkiln, run_peer

from lexkiln import api
from lexkiln.config import get_available_cpu_count
from lexkiln.data.io.files import FileRange, find_corpus_files
from lexkiln.data.readers.config import CorpusReadConfig
from lexkiln.data.readers.documents import read_documents
from lexkiln.data.tokenization.tokenizer import Tokenizer
from lexkiln.data_prep.drop_log import iter_dropped_documents
from lexkiln.distributed import ray_cluster

GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
EDIT_FRACTIONS = (0.005, 0.01, 0.02, 0.04)  # the fractions of words that are replaced in the inserted near-duplicates
MIN_ORIGINAL_WORD_COUNT = 200
ROWS = ("bpe", "bpe-twice", "wordpiece", "gopher", "minhash", "growth")


def write_corpus(texts: Sequence[str], directory: Path) -> float:
    """Replace `directory` with `texts` as JSON Lines, and return its size in MB.

    There is one file per CPU, because datatrove parallelizes by file.
    """
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    for file_index, indices in enumerate(np.array_split(np.arange(len(texts)), get_available_cpu_count())):
        with (directory / f"{file_index:03}.jsonl").open("w", encoding="utf-8") as file:
            for index in indices.tolist():
                print(json.dumps({"id": str(index), "text": texts[index]}, ensure_ascii=False), file=file)
    return sum(path.stat().st_size for path in directory.iterdir()) / 1e6


class PreparationBenchmark:
    """Runs both libraries on a corpus under `directory`. `datatrove_python` is an interpreter that has datatrove."""

    def __init__(self, directory: Path, datatrove_python: str) -> None:
        self.corpus_directory = directory / "corpus"
        self._output_directory = directory / "out"
        self._directory = directory
        self._datatrove_python = datatrove_python

    def run_prepare(self, tokenizer: str, *overrides: str) -> Measurement:
        """Measure the whole `lexkiln prepare` command."""
        shutil.rmtree(self._output_directory, ignore_errors=True)
        arguments = [self.corpus_directory, "--out", self._output_directory, "--tokenizer", tokenizer]
        return run_lexkiln("prepare", *arguments, "--set", *overrides)

    def measure_steady_state_seconds(self, tokenizer: str, overrides: Sequence[str]) -> float:
        """Time `prepare` on a running Ray cluster.

        The workers are warmed up on a different text, so that no cache contains the words that are timed.
        """
        from pydoc_data.topics import topics

        overrides = [*overrides, "executor=ray", "max_drop_fraction=1"]
        warmup_directory = self._directory / "warmup"
        write_corpus(list(topics.values()) * 100, warmup_directory)
        with ray_cluster.start_local_cluster(get_available_cpu_count()):
            for corpus_directory in (warmup_directory, self.corpus_directory):
                shutil.rmtree(self._output_directory, ignore_errors=True)
                start_time = time.perf_counter()
                api.prepare(corpus_directory, out=self._output_directory, tokenizer=tokenizer, set=overrides)
            return time.perf_counter() - start_time

    def compare(
        self, label: str, texts: Sequence[str], pipeline: str, tokenizer_name: str, *overrides: str
    ) -> set[int]:
        """Print a row that compares datatrove's `pipeline` with `prepare`. Return the indices that datatrove kept."""
        size_mb = write_corpus(texts, self.corpus_directory)
        tokenizer = Tokenizer.load(tokenizer_name)
        tokenizer_directory = str(self._directory / "tokenizer")
        tokenizer.save(Path(tokenizer_directory))  # a local copy keeps hub requests out of the measurements
        eod_token = tokenizer.backend_tokenizer.id_to_token(tokenizer.eod_token_id)
        flags = ["--tokenizer", f"{tokenizer_directory}/tokenizer.json", "--separator", eod_token]
        peer_run = run_peer("peer_datatrove.py", pipeline, self.corpus_directory, *flags, python=self._datatrove_python)
        steady_state_seconds = self.measure_steady_state_seconds(tokenizer_directory, overrides)
        runs = [self.run_prepare(tokenizer_directory, *overrides, f"executor={name}") for name in ("auto", "ray")]
        print_row(
            f"{label}, {size_mb:.0f} MB",
            f"{size_mb / peer_run.result['seconds']:.2f}",
            f"{size_mb / steady_state_seconds:.1f} ({peer_run.result['seconds'] / steady_state_seconds:.0f}x)",
            f"{peer_run.seconds:.1f}",
            *(f"{run.seconds:.1f} ({peer_run.seconds / run.seconds:.1f}x)" for run in runs),
        )
        return set(map(int, peer_run.result["retained_ids"]))

    def read_retained_indices(self) -> set[int]:
        """Return the indices of the documents that the most recent `prepare` retained."""
        locations = [
            f"{path}, line {line_number}"
            for path in sorted(self.corpus_directory.iterdir())
            for line_number in range(1, path.read_bytes().count(b"\n") + 1)
        ]
        dropped_locations = {record["place"] for record in iter_dropped_documents(self._output_directory)}
        return {index for index, location in enumerate(locations) if location not in dropped_locations}


def replace_random_words(text: str, fraction: float, generator: np.random.Generator) -> str:
    words = text.split(" ")
    for index in generator.choice(len(words), round(fraction * len(words)), replace=False):
        words[index] = "changed"
    return " ".join(words)


def compare_gopher(benchmark: PreparationBenchmark, texts: Sequence[str]) -> str:
    """Print the timing row of Gopher's rules, and return a summary of how often the libraries agree."""
    overrides = ["clean.gopher=true", "clean.repetition=true"]
    peer_indices = benchmark.compare("Gopher's rules", texts, "gopher", GPT2, *overrides)
    agreement = 1 - len(peer_indices ^ benchmark.read_retained_indices()) / len(texts)
    return (
        f"Gopher's rules agree on {agreement:.1%} of {len(texts):,} documents; datatrove keeps {len(peer_indices):,}."
    )


def compare_minhash(benchmark: PreparationBenchmark, texts: Sequence[str]) -> str:
    """Print the timing row of MinHash, and return each library's recall of inserted near-duplicates."""
    generator = np.random.default_rng(0)
    original_indices = [index for index, text in enumerate(texts) if text.count(" ") >= MIN_ORIGINAL_WORD_COUNT][::3]
    duplicates = [
        replace_random_words(texts[index], fraction, generator)
        for index, fraction in zip(original_indices, itertools.cycle(EDIT_FRACTIONS))
    ]
    peer_indices = benchmark.compare("MinHash", [*texts, *duplicates], "minhash", GPT2, "dedup.near=true")
    lines = []
    for library, retained in {"datatrove": peer_indices, "lexkiln": benchmark.read_retained_indices()}.items():
        is_detected = [
            not {original_index, duplicate_index} <= retained
            for duplicate_index, original_index in enumerate(original_indices, len(texts))
        ]
        recalls = [np.mean(is_detected[offset :: len(EDIT_FRACTIONS)]) for offset in range(len(EDIT_FRACTIONS))]
        other_drop_count = len(texts) + len(duplicates) - len(retained) - sum(is_detected)
        lines.append(
            f"{library} finds {sum(is_detected)} of {len(duplicates)} planted copies "
            f"({', '.join(f'{recall:.0%}' for recall in recalls)}), and drops {other_drop_count} others."
        )
    return "\n".join(lines)


def benchmark_scaling(benchmark: PreparationBenchmark, texts: list[str]) -> None:
    """Measure one process on one and on ten copies of `texts`.

    With MinHash, the words of each additional copy are shuffled, so that the copies are not duplicates.
    """
    generator = np.random.default_rng(0)
    cleaning_overrides = ["clean.repetition=true", "clean.gopher=true", "dedup.near=true"]
    print_header("one process", "MB", "seconds", "peak MB")
    cases = [("tokenising", texts, []), ("with rules and MinHash", texts[::3], cleaning_overrides)]
    for (label, originals, overrides), copy_count in itertools.product(cases, (1, 10)):
        copies = originals * (copy_count - 1)
        if overrides:
            copies = [" ".join(generator.permutation(np.array(text.split(" "), object))) for text in copies]
        size_mb = write_corpus(originals + copies, benchmark.corpus_directory)
        run = benchmark.run_prepare(GPT2, "executor=local", *overrides)
        print_row(label, f"{size_mb:.0f}", f"{run.seconds:.1f}", f"{run.peak_mb:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--datatrove", required=True, help="a Python interpreter that has datatrove installed")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--filtered-mb", type=float, default=35, help="the input size of the gopher and minhash rows")
    options = parser.parse_args()
    texts = [
        text.decode()
        for path in find_corpus_files([options.text])
        for text in read_documents(FileRange(path), CorpusReadConfig(), Counter())
    ]
    filtered_count = np.searchsorted(np.cumsum(list(map(len, texts))), options.filtered_mb * 1e6)
    tokenization_cases = {"bpe": (texts, GPT2), "bpe-twice": (texts * 2, GPT2), "wordpiece": (texts, BERT)}
    filter_cases = {"gopher": compare_gopher, "minhash": compare_minhash}
    with tempfile.TemporaryDirectory() as directory:
        benchmark = PreparationBenchmark(Path(directory), options.datatrove)
        print_header("", "datatrove, MB/s", "lexkiln on Ray, MB/s", "datatrove, seconds", "lexkiln", "executor=ray")
        for row, (corpus, tokenizer) in tokenization_cases.items():
            if row in options.rows:
                benchmark.compare(tokenizer, corpus, "tokenize", tokenizer)
        summaries = [
            compare(benchmark, texts[:filtered_count]) for row, compare in filter_cases.items() if row in options.rows
        ]
        print("", *summaries, sep="\n")
        if "growth" in options.rows:
            benchmark_scaling(benchmark, texts)


if __name__ == "__main__":
    main()

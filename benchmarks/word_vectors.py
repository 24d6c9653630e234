"""Compares `baseline word2vec` with gensim at the same settings. gensim receives text that is already tokenized."""

import argparse
import re
import tempfile
from pathlib import Path

from harness import format_median_and_range, print_header, print_row, run_lexkiln, run_peer

from lexkiln.baselines.text.corpus import read_corpus_lines
from lexkiln.baselines.text.word_tokenizer import WordTokenizerConfig
from lexkiln.data.io.files import find_files
from lexkiln.data.readers.config import CorpusReadConfig


def write_tokenized_corpus(corpus: str, path: Path) -> None:
    """Write each line of `corpus` to `path` as space-separated words, without punctuation."""
    lines = map(WordTokenizerConfig().tokenize, read_corpus_lines(find_files([corpus]), CorpusReadConfig()))
    text = "".join(" ".join(word for word in words if re.search(r"\w", word)) + "\n" for words in lines)
    path.write_text(text, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("pairs", help="WordSim-353, as a TSV")
    parser.add_argument("--peers", required=True, help="a Python interpreter that has gensim installed")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    results: dict[str, list[tuple[float, float]]] = {"gensim": [], "lexkiln": []}  # (seconds, Spearman correlation)
    with tempfile.TemporaryDirectory() as directory:
        tokenized_path = Path(directory) / "words.txt"
        write_tokenized_corpus(options.text, tokenized_path)
        for seed in range(options.repeats):
            run = run_peer(
                "peer_gensim.py", tokenized_path, options.pairs, f"{directory}/gensim.vec", python=options.peers
            )
            results["gensim"].append((run.seconds, run.result["spearman"]))
            paths = ["--data", options.text, "--out", f"{directory}/{seed}"]
            run = run_lexkiln("baseline", "word2vec", *paths, "--set", f"tests={options.pairs}", f"train.seed={seed}")
            (correlation,) = run.result["metrics"].values()
            results["lexkiln"].append((run.seconds, correlation))
    print_header("", "seconds for the command", "Spearman")
    for library, pairs in results.items():
        durations, correlations = zip(*pairs, strict=True)
        print_row(library, format_median_and_range(durations, 1), format_median_and_range(correlations, 3))


if __name__ == "__main__":
    main()

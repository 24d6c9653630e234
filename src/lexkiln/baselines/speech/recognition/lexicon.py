"""Reads a pronunciation lexicon in CMUdict's format, or as a CSV file."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from lexkiln.baselines.speech.config import SpeechRecognitionConfig
from lexkiln.data.io.delimited import DelimitedReader
from lexkiln.data.io.files import FileRange, find_files, get_content_suffix
from lexkiln.data.io.line_reader import LineReader
from lexkiln.errors import UserError
from lexkiln.text_utils import normalize_name

Lexicon = dict[str, list[str]]  # The pronunciations of each word, as space-separated phonemes.

_ANNOTATION_PATTERN = re.compile(r"\s#.*|\(\d+\)(?=\s)")  # A trailing comment, or a variant number as in READ(1).
_PROBABILITIES_PATTERN = re.compile(r"^(\s*\d\.\d+\s)+")  # Before the phonemes in Kaldi's lexiconp.txt and in MFA.
_STRESS_DIGITS = "012"
_WORD_COLUMNS = ("word", "単語")
_PHONEME_COLUMNS = ("phonemes", "phones", "pronunciation", "発音", "音素")


def read_lexicon(config: SpeechRecognitionConfig, required_by: str) -> Lexicon:
    """Return the lexicon at `config.lexicon`, without stress marks. In a directory, the .dict file is read.

    `required_by` names the feature that needs the lexicon, for the error that is raised if none is configured.
    """
    if not config.lexicon:
        raise UserError(f"{required_by} needs --lexicon: a file of words and their phonemes, in CMUdict's format")
    all_files = find_files([config.lexicon])
    files = [path for path in all_files if get_content_suffix(path) == ".dict"] or all_files
    if len(files) > 1:
        raise UserError(f"--lexicon {config.lexicon} contains several files; pass the path of the lexicon file")
    reader = LineReader(FileRange(Path(files[0])), config, Counter())
    lexicon = defaultdict[str, list[str]](list)
    for line_number, word, raw_pronunciation in _iter_entries(reader):
        phonemes = _PROBABILITIES_PATTERN.sub("", raw_pronunciation).split()
        if not phonemes:
            message = f"{word[:40]!r} has no phonemes after it; separate the word and its phonemes with spaces or tabs"
            raise reader.build_error(line_number, message)
        pronunciation = " ".join([phoneme.rstrip(_STRESS_DIGITS) or phoneme for phoneme in phonemes])
        pronunciations = lexicon[config.words.normalize(word)]
        if pronunciation not in pronunciations:
            pronunciations.append(pronunciation)
    if not lexicon:
        raise UserError(f"the lexicon {files[0]} contains no words")
    return dict(lexicon)


def _iter_entries(reader: LineReader) -> Iterator[tuple[int, str, str]]:
    """Yield each entry's line number, word and pronunciation."""
    lines = reader.read_validated_lines()
    if get_content_suffix(reader.file_range.path) == ".csv":
        table = DelimitedReader(reader, lambda: iter(lines), _is_header, None, ("word", "phonemes"))
        word_column = next((name for name in table.column_names if name in _WORD_COLUMNS), "")
        phoneme_column = next((name for name in table.column_names if name in _PHONEME_COLUMNS), "")
        for line_number, row in table.iter_rows():
            yield line_number, _ANNOTATION_PATTERN.sub("", row[word_column] + " ").strip(), row[phoneme_column]
        return
    for line_number, line in enumerate(lines, 1):
        entry = _ANNOTATION_PATTERN.sub("", line).strip()
        if not entry or line.startswith((";;;", "# ")):
            continue
        if line_number == 1 and _is_header([normalize_name(name) for name in entry.split()]):
            continue
        word, *remainder = entry.split("\t" if "\t" in entry else None, 1)
        yield line_number, word.strip(), "".join(remainder)


def _is_header(names: Sequence[str]) -> bool:
    return any(name in names for name in _WORD_COLUMNS) and any(name in names for name in _PHONEME_COLUMNS)

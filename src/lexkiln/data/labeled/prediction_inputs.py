"""Reads the inputs of `predict`, each of which is a literal text or the path of a file."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from lexkiln.data.io.files import FileRange, get_content_suffix
from lexkiln.data.io.line_reader import LineReader
from lexkiln.data.labeled.config import ExampleReadConfig
from lexkiln.data.labeled.tables import TABLE_SUFFIXES
from lexkiln.data.labeled.text_classification import LabeledText, read_labeled_texts
from lexkiln.errors import UserError

_STRUCTURED_SUFFIXES = {*TABLE_SUFFIXES, ".conll", ".conllu", ".xlsx", ".xls"}
_FILE_SUFFIXES = {*_STRUCTURED_SUFFIXES, ".txt", ".md", ".docx", ".pdf", ".html"}
_MAX_FILE_NAME_BYTES = 255
LocatedText = tuple[str, str]  # (source location, text)


def resolve_input_file(item: str | Path) -> Path | None:
    """Return the file that `item` names, or None if `item` is a literal text.

    A string that looks like a file name but does not exist raises UserError, because it is probably a typo.
    """
    if isinstance(item, str) and (len(item.encode(errors="replace")) > _MAX_FILE_NAME_BYTES or not item.strip()):
        return None
    path = Path(item).expanduser() if str(item).startswith("~/") else Path(item)
    if path.is_file():
        return path
    if path.is_dir():
        raise UserError(f"{item} is a directory; pass the files in it")
    has_existing_parent = len(path.parts) > 1 and path.parent.is_dir()
    has_file_suffix = get_content_suffix(path) in _FILE_SUFFIXES
    if isinstance(item, Path) or (has_file_suffix and (has_existing_parent or " " not in item)):
        raise UserError(f"no such file: {item}")
    return None


def validate_input_text(location: str, text: str) -> None:
    """Raise UserError, naming `location`, if `text` is blank or contains undecodable bytes."""
    if not text.strip():
        raise UserError(f"{location} is empty")
    if text.encode(errors="replace").decode() != text:
        raise UserError(f"{location} is not UTF-8 text")


def read_located_lines(path: Path, config: ExampleReadConfig) -> list[LocatedText]:
    """Return the stripped non-blank lines of a file, with their locations."""
    lines = LineReader(FileRange(path), config, Counter()).read_validated_lines()
    return [(f"{path}, line {number}", line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def read_lines_unless_conll(path: Path, config: ExampleReadConfig, tags: Collection[str]) -> list[LocatedText] | None:
    """Return the lines of a file, or None if it is CoNLL: most lines have a tab or end with one of `tags`."""
    lines = read_located_lines(path, config)
    conll_line_count = sum("\t" in line or line.split()[-1] in tags for _, line in lines)
    return None if 2 * conll_line_count > len(lines) else lines


def read_prediction_inputs[Example](
    inputs: Sequence[str | Path],
    read_texts: Callable[[Path], Iterable[LocatedText] | None],
    read_examples: Callable[[Path], Iterable[Example]],
) -> tuple[list[Example], list[LocatedText]]:
    """Return the structured examples and the plain texts of `inputs`. Exactly one of the two lists is empty.

    A file goes to `read_examples` if it has the suffix of a table or a CoNLL file, or if `read_texts` returns None.
    """
    examples: list[Example] = []
    texts: list[LocatedText] = []
    for input_number, item in enumerate(inputs, 1):
        path = resolve_input_file(item)
        if path is None:
            texts.append((f"input {input_number}", str(item)))
        elif get_content_suffix(path) in _STRUCTURED_SUFFIXES or (file_texts := read_texts(path)) is None:
            examples += read_examples(path)
        else:
            texts += file_texts
    if examples and texts:
        raise UserError("pass either texts and plain text files, or tables and CoNLL files, but not both")
    if not examples and not texts:
        raise UserError("the input contains no text")
    for location, text in texts:
        validate_input_text(location, text)
    return examples, texts


def read_classification_inputs(
    inputs: Sequence[str | Path], config: ExampleReadConfig, has_pairs: bool, drop_counts: Counter[str]
) -> list[LabeledText]:
    """Return `inputs` as unlabeled examples.

    If `has_pairs`, every two literal texts form a pair, and each line of a plain text file is a tab-separated pair.
    """

    def read_texts(path: Path) -> Iterable[LocatedText]:
        lines = read_located_lines(path, config)
        return _split_pair_lines(lines) if has_pairs else lines

    examples, texts = read_prediction_inputs(
        inputs, read_texts, lambda path: read_labeled_texts(path, config, drop_counts, "ignored")
    )
    if examples:
        return examples
    if not has_pairs:
        return [LabeledText(location, (text.strip(),)) for location, text in texts]
    if len(texts) % 2:
        raise UserError(f"got {len(texts)} text(s), but the model reads pairs; pass texts in pairs, or a table")
    pairs = zip(texts[::2], texts[1::2], strict=True)
    return [LabeledText(location, (first, second)) for (location, first), (_, second) in pairs]


def _split_pair_lines(lines: Sequence[LocatedText]) -> Iterator[LocatedText]:
    for location, line in lines:
        if line.count("\t") != 1:
            raise UserError(f"{location}: the model reads pairs, so each line must be two texts separated by a tab")
        yield from ((location, text) for text in line.split("\t"))

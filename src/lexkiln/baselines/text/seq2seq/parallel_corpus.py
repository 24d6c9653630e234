"""Reading of sentence pairs from line-aligned files, such as train.en and train.ja, or from two columns of a table."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from lexkiln.baselines.text.config import TranslationConfig
from lexkiln.data.io.files import FileRange, find_files, get_compression_suffix, get_content_suffix
from lexkiln.data.io.line_reader import LineReader
from lexkiln.data.labeled.splits import (
    assign_files_to_splits,
    ensure_dev_split,
    filter_data_files,
    find_split_files,
    infer_split_name,
    require_nonempty_splits,
)
from lexkiln.data.labeled.tables import TABLE_SUFFIXES, read_table
from lexkiln.errors import UserError
from lexkiln.text_utils import normalize_name

log = logging.getLogger(__name__)

TranslationPair = tuple[str, str]  # A source sentence and its target sentence.
_FileGroups = dict[Path, dict[str, Path]]  # Files by their common stem, and then by extension.

# The source and target names that are detected if neither is configured, in order of priority.
_DEFAULT_SIDE_NAMES = [
    ("source", "target"),
    ("src", "tgt"),
    ("src", "trg"),
    ("input", "output"),
    ("原文", "訳文"),
    ("en", "ja"),
    ("en", "jp"),
    ("english", "japanese"),
    ("英語", "日本語"),
]


def read_parallel_corpus(
    data: str | Path, config: TranslationConfig, output_directory: Path, drop_counts: Counter[str]
) -> dict[str, list[TranslationPair]]:
    """Return the sentence pairs of each split of `data`, ignoring files in `output_directory`.

    Line-aligned files take precedence over tables. Pairs with one empty side are dropped and counted in `drop_counts`.
    """
    files = filter_data_files(find_files([data], output_directory))
    text_files = [path for path in files if get_content_suffix(path) not in TABLE_SUFFIXES]
    file_groups = _group_files_by_stem(text_files)
    has_aligned_files = any(len(group) > 1 for group in file_groups.values())
    has_tables = len(text_files) < len(files)
    if has_tables and not has_aligned_files:
        splits = {
            name: [pair for path in paths for pair in _read_table_pairs(path, config, drop_counts)]
            for name, paths in find_split_files(data, config, "train").items()
        }
    else:
        splits = _read_aligned_splits(data, file_groups, config)
    for name, pairs in splits.items():
        splits[name] = [pair for pair in pairs if all(pair)]
        drop_counts["empty_side"] += sum(any(pair) for pair in pairs) - len(splits[name])
    if "train" not in splits:
        raise UserError(f"{data} has no files with `train` in their names; rename the training files")
    ensure_dev_split(splits, config.dev_fraction, normalize_source_text, "pairs")
    require_nonempty_splits(splits, f"{data} has too few pairs")
    return splits


def normalize_source_text(pair: TranslationPair) -> str:
    """Return the normalized source sentence of `pair`. Pairs for which it is equal must be in the same split."""
    return normalize_name(pair[0])


def _select_side_names(names: Sequence[str], config: TranslationConfig) -> tuple[str, str] | None:
    """Return the source and the target among `names`, which are columns or extensions, or None if that is ambiguous.

    If `config` sets only one side and there is exactly one other name, that name is the other side.
    """
    source = normalize_name(config.source or "").lstrip(".")
    target = normalize_name(config.target or "").lstrip(".")
    if source or target:
        other_names = [name for name in names if name not in (source, target)]
        other_name = other_names[0] if len(other_names) == 1 else ""
        candidates = [(source or other_name, target or other_name)]
    else:
        candidates = _DEFAULT_SIDE_NAMES + [("en", name) for name in names if len(names) == 2 and name != "en"]
    return next((sides for sides in candidates if set(sides) <= set(names) and sides[0] != sides[1]), None)


def _read_table_pairs(path: Path, config: TranslationConfig, drop_counts: Counter[str]) -> list[TranslationPair]:
    table = read_table(path, config, drop_counts, lambda names: _select_side_names(names, config) is not None)
    columns = _select_side_names(table.column_names, config)
    if columns is None:
        column_names = [name[:30] for name in table.column_names[:12]]
        raise UserError(
            f"{path}: cannot determine the source and target among the columns {column_names}; set source and target. "
            "If the file has no header, name its columns: columns=source,target"
        )
    source_column, target_column = columns
    log.info(f"{path}: the source column is {source_column}, and the target column is {target_column}")
    pairs = []
    for location, row in table.rows:
        source = row.get(source_column)
        target = row.get(target_column)
        if not (isinstance(source, str) and isinstance(target, str)):
            raise UserError(f"{location}: the columns {source_column!r} and {target_column!r} must both contain text")
        pairs.append((source.strip(), target.strip()))
    return pairs


def _group_files_by_stem(files: Sequence[Path]) -> _FileGroups:
    """Group `files` by stem, ignoring .txt and compression suffixes: train.en.txt.gz has the extension "en".

    A file without a counterpart is omitted, unless its stem names a split.
    """
    groups: _FileGroups = defaultdict(dict)
    for path in files:
        base_path = path.with_suffix("") if get_compression_suffix(path) else path
        if base_path.suffix.lower() == ".txt":
            base_path = base_path.with_suffix("")
        groups[base_path.with_suffix("")][normalize_name(base_path.suffix[1:])] = path
    return {stem: group for stem, group in groups.items() if len(group) > 1 or infer_split_name(stem.name)}


def _read_aligned_splits(
    data: str | Path, file_groups: _FileGroups, config: TranslationConfig
) -> dict[str, list[TranslationPair]]:
    if config.explicit_files:
        raise UserError(
            f"{next(iter(config.explicit_files))}_file applies only to tables; name line-aligned files after their "
            "split instead, as in dev.en and dev.ja"
        )
    extensions = sorted({extension for group in file_groups.values() for extension in group})
    if len(extensions) < 2:
        raise UserError(f"{data} must be a table, or a directory of line-aligned files such as train.en and train.ja")
    side_names = _select_side_names(extensions, config)
    if side_names is None:
        raise UserError(
            f"{data}: cannot determine the source and target among the extensions {extensions}; set source and target"
        )
    splits: dict[str, list[TranslationPair]] = defaultdict(list)
    for stem, split_name in assign_files_to_splits(list(file_groups), Path(data)).items():
        group = file_groups[stem]
        for extension in side_names:
            if extension not in group:
                raise UserError(f"{next(iter(group.values()))} has no counterpart with the extension .{extension}")
        source_path, target_path = (group[extension] for extension in side_names)
        source_lines = _read_aligned_lines(source_path, config)
        target_lines = _read_aligned_lines(target_path, config)
        if len(source_lines) != len(target_lines):
            raise UserError(
                f"{source_path} has {len(source_lines):,} lines, but {target_path} has {len(target_lines):,}; "
                "the files must be aligned line by line"
            )
        log.info(f"{split_name}: the source is {source_path.name}, and the target is {target_path.name}")
        splits[split_name] += zip(source_lines, target_lines, strict=True)
    return dict(splits)


def _read_aligned_lines(path: Path, config: TranslationConfig) -> list[str]:
    """Return the stripped lines of `path`. Empty lines are retained for alignment, except at the end of the file."""
    lines = [line.strip() for line in LineReader(FileRange(path), config, Counter()).read_validated_lines()]
    while lines and not lines[-1]:
        lines.pop()
    return lines

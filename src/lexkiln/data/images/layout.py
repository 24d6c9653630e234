"""Infers each image file's split and class from the directories that contain it."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lexkiln.data.labeled.labels import normalize_label
from lexkiln.data.labeled.splits import infer_split_name
from lexkiln.errors import UserError

PathComponents = tuple[str, ...]  # a directory's path components below the directory that all images share

_STORED_SPLIT_NAMES = {"train": "train", "dev": "validation", "test": "test"}
_GENERIC_WORDS = "images?|imgs?|data(?:set)?|set|split"
_UNLABELED_NAME = re.compile(r"(?<![a-z])(unlabell?ed|unsupervised|extra|pred|predict|predictions?)(?![a-z])")
# The annotation files of Tiny ImageNet and ImageNet. Each line has an image's name and then its class.
_ANNOTATION_NAMES = {"val_annotations.txt", "loc_val_solution.csv"}


@dataclass(frozen=True)
class ImageAssignment:
    """The split and the class of an image. Either is None if the layout does not determine it."""

    split: str | None  # train, validation or test
    label: str | None
    annotation_path: Path | None = None  # the file that gave the label, if no directory did


def _split_words(name: str) -> list[str]:
    """Return the lowercase words of a name such as `seg_train`, `TrainSet` or `val2017`, without generic ones."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [stem for word in words if (stem := re.sub(f"({_GENERIC_WORDS})$", "", word))]


def _get_word_split(word: str) -> str | None:
    return _STORED_SPLIT_NAMES.get(infer_split_name(word) or "")


def parse_split_name(name: str) -> tuple[str | None, PathComponents]:
    """Return the split that the last split word of `name` denotes, if any, and the name's other words."""
    words = _split_words(name)
    split = next(filter(None, map(_get_word_split, reversed(words))), None)
    return split, tuple(word for word in words if not _get_word_split(word))


def _is_wrapper(name: str) -> bool:
    """Return True for a directory such as `images`, which groups files without being a class."""
    return bool(re.fullmatch(_GENERIC_WORDS, name.lower()))


def _group_by_child(directories: Iterable[PathComponents]) -> dict[str, list[PathComponents]]:
    """Group `directories` by their first component, which is removed from them."""
    children = defaultdict(list)
    for parts in directories:
        if parts:
            children[parts[0]].append(parts[1:])
    return children


def _get_branch_depth(directories: Collection[PathComponents]) -> int | None:
    """Return the first depth at which `directories` have different names, or None if there is no such depth."""
    depths = range(max(map(len, directories), default=0))
    return next((depth for depth in depths if len({parts[depth] for parts in directories if parts[depth:]}) > 1), None)


def _get_branch_names(directories: Collection[PathComponents]) -> set[str]:
    depth = _get_branch_depth(directories)
    return set() if depth is None else {parts[depth] for parts in directories if parts[depth:]}


def _find_split_children(parent: Path, children: dict[str, list[PathComponents]], has_images: bool) -> dict[str, str]:
    """Return the split of each child of `parent` that is one. The result is empty if the children are classes.

    A name alone does not decide, since `train` and `test_tube` may be classes; the siblings and subdirectories do.
    `has_images` says whether `parent` itself contains images.
    """
    parsed_names = {name: pair for name in children if (pair := parse_split_name(name))[0]}
    subclasses = {name: _get_branch_names(directories) for name, directories in children.items()}
    splits = {}
    for name, (split, other_words) in parsed_names.items():
        has_counterpart = any(
            sibling_split != split and (sibling_words == other_words or subclasses[name] & subclasses[sibling])
            for sibling, (sibling_split, sibling_words) in parsed_names.items()
        )
        if split and (has_counterpart or not other_words):
            splits[name] = split
    other_names = [name for name in children if name not in splits and not _UNLABELED_NAME.search(name.lower())]
    if not splits or not other_names:
        # `train/*.png` beside `extra/*.png` alone are two classes.
        has_sibling = has_images or len(children) > 1
        is_class = len(splits) == 1 and has_sibling and not any(subclasses[name] for name in splits)
        return {} if is_class else splits
    if "train" not in splits.values() and any(subclasses[name].intersection(other_names) for name in splits):
        return splits  # val/CLASS beside CLASS
    split_count = len(set(splits.values()))
    is_majority = len(splits) >= len(other_names)
    if split_count > 1 and is_majority and any(subclasses[name] for name in splits):
        return splits
    shares_classes = any(subclasses[name] & subclasses[other] for name in splits for other in children if other != name)
    has_train_and_validation = {"train", "validation"} <= set(splits.values())
    if (shares_classes and (split_count > 1 or is_majority)) or (has_train_and_validation and is_majority):
        raise UserError(
            f"cannot tell whether the directories in {parent} are splits ({', '.join(splits)}) or classes "
            f"({', '.join(other_names[:5])}). For splits, name them train, val and test, and pass only those as "
            f"inputs; for classes, rename {', '.join(splits)}"
        )
    return {}


def _find_split_directories(
    root: Path, directories: Collection[PathComponents], prefix: PathComponents = ()
) -> dict[PathComponents, str]:
    """Return the split of each outermost split directory below `root / prefix`."""
    children = _group_by_child(directories)
    has_split_name = any(parse_split_name(name)[0] for name in children)
    splits = _find_split_children(root.joinpath(*prefix), children, () in directories) if has_split_name else {}
    # Below the top level, a single `test` is a subdirectory of a class.
    if len(set(splits.values())) > (1 if prefix else 0):
        return {(*prefix, name): split for name, split in splits.items()}
    return {
        parts: split
        for name, descendants in children.items()
        for parts, split in _find_split_directories(root, descendants, (*prefix, name)).items()
    }


def _infer_labels(directories: Collection[PathComponents]) -> dict[PathComponents, str | None]:
    """Return the class of each directory below one split directory: its name at the first depth that branches."""
    depth = _get_branch_depth(directories)
    if depth is not None:
        return {parts: parts[depth] if parts[depth:] else None for parts in directories}
    return {
        parts: next((name for name in parts if not _is_wrapper(name) and not parse_split_name(name)[0]), None)
        for parts in directories
    }


def _assign_directories(
    root: Path, directories: Collection[PathComponents], known_classes: Collection[str]
) -> dict[PathComponents, ImageAssignment]:
    """Return the split and class of each directory. Those in no split are omitted if there is a training split."""
    has_only_known_classes = all(len(parts) == 1 and parts[0] in known_classes for parts in directories)
    splits = {} if has_only_known_classes else _find_split_directories(root, directories)
    assignments_without_splits = {parts: ImageAssignment(None, parts[0] if parts else None) for parts in directories}
    if not splits:
        return assignments_without_splits
    assignments = _assign_labels(_group_by_split_directory(directories, splits), splits)
    has_labels = any(assignment.label for assignment in assignments.values())
    is_class_first = not has_labels and len(_group_by_child(directories)) > 1
    if is_class_first and all(len(parts) > 1 for parts in splits):  # CLASS/train/*.png
        return {
            parts: replace(assignment, split=assignments[parts].split if parts in assignments else "train")
            for parts, assignment in assignments_without_splits.items()
        }
    return assignments


def _group_by_split_directory(
    directories: Collection[PathComponents], splits: dict[PathComponents, str]
) -> dict[PathComponents, list[PathComponents]]:
    """Group `directories` by the one of `splits` that contains them, and make them relative to it.

    If there is no training split, labeled directories outside `splits` form one, under the empty path.
    """
    has_training_split = "train" in splits.values()
    members: dict[PathComponents, list[PathComponents]] = defaultdict(list)
    for parts in directories:
        for depth in range(1, len(parts) + 1):
            if parts[:depth] in splits:
                members[parts[:depth]].append(parts[depth:])
                break
        else:
            if not has_training_split and not (parts and _UNLABELED_NAME.search(parts[0].lower())):
                members[()].append(parts)
    return members


def _assign_labels(
    members: dict[PathComponents, list[PathComponents]], splits: dict[PathComponents, str]
) -> dict[PathComponents, ImageAssignment]:
    """Return the split and class of the `members` of each split directory. Training splits define the class names."""
    assignments = {}
    training_classes: dict[str, str] = {}  # by name, and by normalized name
    for prefix in sorted(members, key=lambda prefix: splits.get(prefix, "train") != "train"):
        split = splits.get(prefix, "train")
        has_branches = _get_branch_depth(members[prefix]) is not None
        for parts, label in _infer_labels(members[prefix]).items():
            if split != "train":
                # A held-out split may have only one class, or spell the classes in another letter case.
                names = [label] if has_branches and label else parts
                keys = (key for name in names for key in (name, normalize_label(name)))
                label = next((training_classes[key] for key in keys if key in training_classes), label)
            elif label:
                training_classes.setdefault(normalize_label(label), label)
                training_classes[label] = label
            assignments[prefix + parts] = ImageAssignment(split, label)
    return assignments


def _read_annotations(files: Iterable[Path]) -> dict[str, tuple[str, Path]]:
    """Return the class and the annotation file of each annotated image, by its file name without the suffix."""
    annotations = {}
    for path in files:
        if path.name.lower() in _ANNOTATION_NAMES:
            for line in path.read_text("utf-8-sig", errors="replace").splitlines():
                fields = re.findall(r'[^\s,;"]+', line)
                if len(fields) > 1:
                    annotations[Path(fields[0]).stem] = (fields[1], path)
    return annotations


def assign_images(
    images: Sequence[Path], files: Iterable[Path], known_classes: Collection[str] = ()
) -> dict[Path, ImageAssignment]:
    """Return the split and class of `images`, in their order, omitting those that are beside the split directories.

    `files` are searched for annotations of images that have no class directory. Directories that are all named after
    `known_classes` are never taken for splits.
    """
    parents = {parent: Path(os.path.normpath(parent)) for parent in dict.fromkeys(path.parent for path in images)}
    root = Path(os.path.commonpath(parents.values()))
    components = {parent: normalized.parts[len(root.parts) :] for parent, normalized in parents.items()}
    directory_assignments = _assign_directories(root, list(dict.fromkeys(components.values())), known_classes)
    has_unlabeled_training = ImageAssignment("train", None) in directory_assignments.values()
    annotations = {} if has_unlabeled_training else _read_annotations(files)
    assignments = {}
    for path in images:
        if assignment := directory_assignments.get(components[path.parent]):
            is_annotated = assignment.label is None and path.stem in annotations
            assignments[path] = (
                ImageAssignment(assignment.split, *annotations[path.stem]) if is_annotated else assignment
            )
    return assignments

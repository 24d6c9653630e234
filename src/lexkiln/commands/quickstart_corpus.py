"""The data of `quickstart`, extracted from the documentation and the docstrings that are installed with Python."""

import ast
import json
import logging
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lexkiln import storage
from lexkiln.data.sampling import compute_evenly_spaced_indices

log = logging.getLogger(__name__)
_EXCLUDED_DIRECTORIES = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_DEFINITION_TYPES = {
    ast.Module: "module",
    ast.ClassDef: "class",
    ast.FunctionDef: "function",
    ast.AsyncFunctionDef: "function",
}


class _Docstring(NamedTuple):
    definition_type: str
    text: str


def write_quickstart_corpus(corpus_path: Path, examples_path: Path) -> None:
    """Write two JSON Lines files into one directory, which must contain nothing else.

    `corpus_path` gets the language reference and one document of docstrings for each module. `examples_path` gets the
    first lines of docstrings, labeled `class` or `function`.
    """
    from pydoc_data.topics import topics

    modules = [docstrings for docstrings in _iter_standard_library_docstrings() if docstrings]
    module_texts = ["\n\n".join(docstring.text for docstring in docstrings) for docstrings in modules]
    records_by_path = {
        examples_path: _build_balanced_examples([docstring for docstrings in modules for docstring in docstrings]),
        corpus_path: [{"text": text} for text in (*topics.values(), *module_texts)],
    }
    contents = {
        path: "".join(json.dumps(record) + "\n" for record in records) for path, records in records_by_path.items()
    }
    # An interrupted attempt may have written one of the files. A user's file of the same name has other content.
    up_to_date_paths = [
        path for path, content in contents.items() if path.is_file() and path.read_bytes() == content.encode()
    ]
    storage.require_empty_directory(corpus_path.parent, ignore=up_to_date_paths)
    corpus_path.parent.mkdir(parents=True, exist_ok=True)
    log.info(f"Writing Python's own documentation to {corpus_path}")
    for path, content in contents.items():
        storage.write_text(path, content)


def _build_balanced_examples(docstrings: list[_Docstring]) -> list[dict[str, str]]:
    """Return equally many examples of each label, so that the chance accuracy is 50%."""
    examples_by_label = [
        [
            {"text": docstring.text.partition("\n")[0], "label": label}
            for docstring in docstrings
            if docstring.definition_type == label
        ]
        for label in ("class", "function")
    ]
    count_per_label = min(map(len, examples_by_label))
    return [
        examples[index]
        for examples in examples_by_label
        for index in compute_evenly_spaced_indices(len(examples), count_per_label)
    ]


def _iter_standard_library_docstrings() -> Iterator[list[_Docstring]]:
    """Yield the docstrings of each module of the standard library. The modules are parsed, never imported."""
    library_directory = Path(sysconfig.get_path("stdlib"))
    for entry in sorted(library_directory.iterdir()):
        if entry.name in _EXCLUDED_DIRECTORIES:
            continue
        for path in [entry] if entry.suffix == ".py" else sorted(entry.rglob("*.py")):
            if _EXCLUDED_DIRECTORIES.isdisjoint(path.relative_to(library_directory).parts):
                with warnings.catch_warnings(action="ignore"):
                    tree = ast.parse(path.read_bytes())
                yield list(_iter_docstrings(tree))


def _iter_docstrings(node: ast.AST) -> Iterator[_Docstring]:
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        if text := ast.get_docstring(node):
            # Lone surrogates are replaced, because UTF-8 cannot encode them.
            yield _Docstring(_DEFINITION_TYPES[type(node)], text.encode(errors="replace").decode())
        for child in node.body:
            yield from _iter_docstrings(child)

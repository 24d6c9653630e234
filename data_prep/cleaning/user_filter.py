"""The cleaning stage that calls the user's function, which `clean.filter=FILE.py:FUNCTION` names."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lexkiln import storage
from lexkiln.data_prep.cleaning.stage import DropDecision, FilterResult
from lexkiln.data_prep.snapshots import InputSnapshot
from lexkiln.errors import UserError
from lexkiln.references import resolve_reference


class FilterError(UserError):
    """The filter failed on the text at `text_index`. The message omits that text, because job logs are stored."""

    def __init__(self, message: str, text_index: int) -> None:
        super().__init__(message)
        self.text_index = text_index


class UserFilter:
    """Calls a function that returns True to keep a text, False to drop it, or a string to replace it.

    Only the path and the checksum of its file are sent to workers, each of which loads and verifies the file itself.
    """

    def __init__(self, reference: str) -> None:
        file_name, _, self._function_name = reference.rpartition(":")
        self._path = Path(file_name).expanduser().absolute()
        if self._path.suffix != ".py" or not self._path.is_file():
            raise UserError(f"clean.filter takes FILE.py:FUNCTION, and {file_name or reference} is not such a file")
        self.checksum = storage.compute_file_checksum(self._path)
        _load_function(self._path, self._function_name, self.checksum)

    def __call__(self, texts: list[str], edit_counts: Counter[str]) -> Iterator[FilterResult]:
        function = _load_function(self._path, self._function_name, self.checksum)
        for text_index, text in enumerate(texts):
            try:
                new_text = _apply_function(function, text)
            except Exception as error:  # The user's code can raise anything.
                message = f"the filter {self._function_name} failed on this document: {type(error).__name__}: {error}"
                raise FilterError(message, text_index) from None
            if new_text.strip():
                edit_counts["documents_rewritten"] += new_text != text
                yield new_text
            else:
                yield DropDecision("filter")


def _apply_function(function: Callable[[str], Any], text: str) -> str:
    """Return the text that replaces `text`, which is empty if the document is dropped."""
    result = function(text)
    if isinstance(result, str):
        result.encode()  # This rejects lone surrogates while the document's location is still known.
        return result
    if not isinstance(result, bool | np.bool):  # A missing `return` must not drop every document.
        raise TypeError(f"it returned {type(result).__name__}, expected bool or str")
    return text if result else ""


@functools.cache
def _load_function(path: Path, name: str, checksum: str) -> Callable[[str], Any]:
    """Return the function `name` from the version of `path` that has `checksum`.

    The result is cached for the process, because the file may load a model.
    """
    snapshot = InputSnapshot([path])
    if storage.compute_file_checksum(path) != checksum:
        raise UserError(f"the clean.filter file {path} was modified while it was in use; repeat the command")
    sys.path.append(str(path.parent))  # The file may import modules from its own directory.
    with _mask_imported_module(path):
        function = resolve_reference("clean.filter", f"{path}:{name}")
    snapshot.require_unchanged()
    if not callable(function):
        raise UserError(f"clean.filter={path}:{name} must be a function, but its type is {type(function).__name__}")
    return function


@contextlib.contextmanager
def _mask_imported_module(path: Path) -> Iterator[None]:
    """Make `resolve_reference` execute `path` even if the program has imported it, possibly in an older version."""
    path = path.resolve()
    is_imported = getattr(sys.modules.get(path.stem), "__file__", None) == str(path)
    hidden_modules = {path.stem: sys.modules.pop(path.stem)} if is_imported else {}
    try:
        yield
    finally:
        sys.modules.update(hidden_modules)

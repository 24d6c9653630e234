"""Reads ranges of the tensors in one rank's checkpoint file.

The file is in the safetensors format: the length of a JSON header in eight bytes, the header, and the tensors' bytes.
The safetensors library would parse the header again at each open, and can only read through a memory map, in which an
I/O error kills the process.
"""

import contextlib
import io
import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from lexkiln import storage
from lexkiln.errors import RunError

_HEADER_LENGTH_BYTES = 8
_BUFFER_BYTES = 64  # The default buffer would read up to megabytes for each small tensor.


class StoredRanges(NamedTuple):
    """The part of a parameter that a file holds."""

    tp_range: range  # Indices along the parameter's tensor-parallel dimension.
    element_range: range  # Indices into the flattened tensor-parallel shard.


class _Header(NamedTuple):
    ranges: dict[str, StoredRanges]  # by parameter name
    offsets: dict[str, int]  # by tensor key: the file offset of its first byte


class ShardFile:
    """The file at `path`. It is opened for each read, or only once while `keep_open` is set."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.keep_open = False
        self._file: BinaryIO | None = None

    @property
    def ranges(self) -> dict[str, StoredRanges]:
        return self._header.ranges

    def load_into_memory(self) -> str:
        """Read the whole file, serve all reads from memory until `close`, and return the file's checksum."""
        content = storage.retry_io(self.path.read_bytes)
        self._file = io.BytesIO(content)
        self.keep_open = True
        return storage.compute_checksum([content])

    def read_elements(self, key: str, first_element: int, output: Tensor) -> None:
        """Fill `output` from the flat fp32 tensor `key`, starting at its index `first_element`."""

        def read(file: BinaryIO) -> None:
            file.seek(offset)
            if file.readinto(output.view(torch.uint8).numpy()) != output.nbytes:  # type: ignore[attr-defined]
                raise RunError(f"cannot read {self.path}: it was truncated after its checksum was verified")

        offset = self._header.offsets[key] + first_element * output.element_size()
        self._read_file(read)

    def close(self) -> None:
        self.keep_open = False
        self._close_file()

    @cached_property
    def _header(self) -> _Header:
        def read(file: BinaryIO) -> bytes:
            file.seek(0)
            return file.read(int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little"))

        header_bytes = self._read_file(read)
        entries = json.loads(header_bytes)
        bounds = json.loads(entries.pop("__metadata__")["fragments"])
        data_offset = _HEADER_LENGTH_BYTES + len(header_bytes)
        return _Header(
            {name: StoredRanges(range(*tp), range(*elements)) for name, (tp, elements) in bounds.items()},
            {key: data_offset + entry["data_offsets"][0] for key, entry in entries.items()},
        )

    def _read_file[Result](self, read: Callable[[BinaryIO], Result]) -> Result:
        """Return `read(file)`. The checksum has been verified, so a failure is an I/O error rather than corruption."""

        def open_and_read() -> Result:
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(self._close_file)  # A retry needs a new handle.
                self._file = self._file or self.path.open("rb", _BUFFER_BYTES)
                result = read(self._file)
                if self.keep_open:
                    cleanup.pop_all()
                return result

        try:
            return storage.retry_io(open_and_read)
        except OSError as error:
            raise RunError(f"cannot read {self.path}: {error}") from None

    def _close_file(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

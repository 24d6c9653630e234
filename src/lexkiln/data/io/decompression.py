"""Streaming decompression that detects truncated files and rejects decompression bombs."""

import bz2
import functools
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from compression import zstd
from typing import IO, Any

from lexkiln.errors import UserError

# Files written by `zstd --long` need a larger window than the decoder allows by default.
_open_zstd = functools.partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
DECOMPRESSION_ERRORS = (EOFError, OSError, lzma.LZMAError, zlib.error, zstd.ZstdError)
_MAX_COMPRESSION_RATIO = 200  # Text has a ratio of about 5.
_RATIO_EXEMPT_BYTES = 16 << 20  # This much output is allowed at any ratio.
_MAX_COMPRESSED_READ_BYTES = 1 << 14
_BUFFER_BYTES = 1 << 16


def is_io_failure(error: BaseException) -> bool:
    """Return True if `error` came from the file system or the network, and so says nothing about the file's content.

    gzip and bz2 report invalid data as an OSError too, but without an errno.
    """
    if not isinstance(error, OSError):
        return False
    return error.errno is not None or type(error) not in (OSError, gzip.BadGzipFile)


def open_decompressed(compressed: IO[bytes], suffix: str, name: object) -> IO[bytes]:
    """Return a stream that decompresses `compressed` by `suffix`, and closes it. `name` is for error messages."""
    return io.BufferedReader(_DecompressingReader(compressed, suffix, name), _BUFFER_BYTES)


class _CountingReader(io.RawIOBase):
    """Counts the bytes read from `stream`. Reads are short, so that read-ahead does not inflate the count."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.byte_count = 0

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            size = _MAX_COMPRESSED_READ_BYTES
        block = self.stream.read(min(size, _MAX_COMPRESSED_READ_BYTES))
        self.byte_count += len(block)
        return block


class _DecompressingReader(io.RawIOBase):
    """Decompresses a stream, and checks the compression ratio after each read."""

    def __init__(self, compressed: IO[bytes], suffix: str, name: object) -> None:
        self._compressed = _CountingReader(compressed)
        self._name = name
        self._decompressed_byte_count = 0
        self._decompressed = DECOMPRESSORS[suffix](self._compressed, "rb")

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._decompressed_byte_count

    def readinto(self, buffer: Any) -> int:
        byte_count = self._decompressed.readinto1(buffer)
        if not self._compressed.byte_count:  # A failed download leaves an empty file, which gzip accepts.
            raise EOFError("it is empty")
        # bz2 and lzma stop without an error at a stream whose start is invalid, and ignore everything after it.
        if not byte_count and self._compressed.read().strip(b"\0"):
            raise EOFError("invalid data follows a compressed stream")
        self._decompressed_byte_count += byte_count
        if self._decompressed_byte_count > _RATIO_EXEMPT_BYTES + _MAX_COMPRESSION_RATIO * self._compressed.byte_count:
            raise UserError(
                f"{self._name} has a compression ratio above {_MAX_COMPRESSION_RATIO}, so it may be a decompression "
                "bomb; if you trust the file, decompress it first"
            )
        return byte_count

    def close(self) -> None:
        self._compressed.stream.close()
        super().close()

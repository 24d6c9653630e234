"""Tests of compressed corpus files: concatenated streams, corruption and decompression bombs."""

import bz2
import gzip
import io
import json
import lzma
from compression import zstd

import pytest

from lexkiln.data.io.decompression import DECOMPRESSORS
from lexkiln.errors import UserError

MEBIBYTE = 1 << 20
TEXTS = ["One\n\nfirst", "二つ目"]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()
COMPRESSORS = {".gz": gzip.compress, ".XZ": lzma.compress, ".zst": zstd.compress, ".bz2": bz2.compress}


@pytest.fixture
def decompressed_sizes(monkeypatch):
    """Return a list that receives the size of every block that a decompression library returns."""
    sizes = []

    class RecordingReader(io.RawIOBase):
        def __init__(self, stream):
            self._stream = stream

        def readable(self):
            return True

        def readinto(self, buffer):
            sizes.append(self._stream.readinto1(buffer))
            return sizes[-1]

    def wrap_decompressor(open_stream):
        return lambda *arguments: io.BufferedReader(RecordingReader(open_stream(*arguments)))

    for suffix, open_stream in list(DECOMPRESSORS.items()):
        monkeypatch.setitem(DECOMPRESSORS, suffix, wrap_decompressor(open_stream))
    return sizes


@pytest.mark.parametrize(("suffix", "compress"), [("", bytes), *COMPRESSORS.items()])
def test_decompression_reads_all_concatenated_streams(suffix, compress, read_corpus):
    assert read_corpus(f"a.jsonl{suffix}", compress(JSONL) * 2) == TEXTS * 2


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_decompression_rejects_truncated_file_despite_skip_policy(suffix, read_corpus):
    with pytest.raises(UserError, match=r"a\.jsonl.*, line \d+: the file is corrupt or truncated"):
        read_corpus(f"a.jsonl{suffix}", COMPRESSORS[suffix](JSONL * 50)[:-9], "bad_records=skip")


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_decompression_rejects_corrupt_later_stream(suffix, read_corpus):
    stream = COMPRESSORS[suffix](JSONL)
    with pytest.raises(UserError, match="corrupt or truncated"):
        read_corpus(f"a.jsonl{suffix}", stream + b"??" + stream[2:] + stream * 500)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_decompression_rejects_bomb_of_small_documents_early(suffix, read_corpus, decompressed_sizes):
    compressed_mebibyte = COMPRESSORS[suffix]((b" " * 1023 + b"\n") * 1024)
    with pytest.raises(UserError, match="decompression bomb"):
        read_corpus(f"a.jsonl{suffix}", compressed_mebibyte * 5000)
    # The limit is 16 MiB plus 200 times the compressed bytes read so far, with up to 128 KiB of gzip's read-ahead.
    ratio = MEBIBYTE / len(compressed_mebibyte)
    max_decompressed_bytes = (16 * MEBIBYTE + 200 * 128 * 1024) / (1 - 200 / ratio) + MEBIBYTE
    assert 16 * MEBIBYTE < sum(decompressed_sizes) < max_decompressed_bytes < 100 * MEBIBYTE


def test_decompression_stops_at_document_size_limit(read_corpus, decompressed_sizes):
    with pytest.raises(UserError, match="over max_document_mb=1"):
        read_corpus("a.txt.gz", gzip.compress(b"a" * MEBIBYTE) * 5000, "max_document_mb=1")
    assert MEBIBYTE < sum(decompressed_sizes) < 2 * MEBIBYTE

"""The on-disk cache of extracted features.

A shard is three files: NAME.npy has the concatenated frames of its clips, NAME.counts.npy has each clip's frame count,
and NAME.checksum covers both.
"""

import mmap
from pathlib import Path

import numpy as np

from lexkiln import storage
from lexkiln.storage import retry_io


def write_feature_shard(path: Path, frames: np.ndarray, frame_counts: np.ndarray) -> None:
    """Write the shard at `path`. Each file is replaced atomically, because several ranks may write the same shard."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for target_path, array in ((_get_counts_path(path), frame_counts), (path, frames)):
        temporary_path = storage.make_temporary_path(target_path)
        with temporary_path.open("wb") as file:
            np.save(file, array, allow_pickle=False)
        storage.sync_path(temporary_path)
        temporary_path.replace(target_path)
    temporary_path = storage.make_temporary_path(path)
    temporary_path.write_bytes(_compute_checksum(path))
    temporary_path.replace(_get_checksum_path(path))


def read_feature_shard(path: Path) -> list[np.ndarray]:
    """Return a memory-mapped array of frames for each clip of the shard at `path`.

    NumPy's memory map would keep one file descriptor per shard, and a large corpus would exceed the process's limit.
    It is therefore used only to parse the header.
    """
    header = np.load(path, "r")
    with path.open("rb") as file:
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
    frames = np.frombuffer(buffer, header.dtype, offset=header.offset).reshape(header.shape)
    return np.split(frames, np.load(_get_counts_path(path)).cumsum()[:-1])


def is_shard_cached(path: Path) -> bool:
    """Return True if the features at `path` and their counts match their stored checksum.

    Corrupt features, and those that have no checksum, are extracted again. Every start reads all audio for its
    checksums anyway, so this pass adds a cost of the same order.
    """
    try:
        return retry_io(lambda: _get_checksum_path(path).read_bytes() == _compute_checksum(path))
    except FileNotFoundError:
        return False


def _get_counts_path(path: Path) -> Path:
    return path.with_suffix(".counts.npy")


def _get_checksum_path(path: Path) -> Path:
    return path.with_suffix(".checksum")


def _compute_checksum(path: Path) -> bytes:
    return (storage.compute_file_checksum(path) + storage.compute_file_checksum(_get_counts_path(path))).encode()

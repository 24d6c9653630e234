"""Tests of the expansion of input paths."""

import pytest

from lexkiln.data.io.files import find_files
from lexkiln.errors import UserError


def test_find_files_returns_each_file_once_in_order(tmp_path):
    (tmp_path / "b").mkdir()
    for name in ("b/2.txt", "b/1.txt", "a[1].txt", "b/.hidden"):
        (tmp_path / name).write_text("x")
    (tmp_path / "b/loop").symlink_to(tmp_path / "b")
    files = find_files([tmp_path / "a[1].txt", tmp_path / "b", f"{tmp_path}/*/?.txt"])
    assert [path.name for path in files] == ["a[1].txt", "1.txt", "2.txt"]


def test_find_files_rejects_glob_without_matches(tmp_path):
    with pytest.raises(UserError, match="no such file or directory"):
        find_files([tmp_path / "c*"])

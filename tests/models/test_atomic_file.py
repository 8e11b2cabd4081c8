"""Atomic replacement of files."""

import pytest

from driftband.models.atomic_file import open_atomic_file


def test_replacement_is_invisible_until_complete_and_keeps_link_and_mode(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_bytes(b"old")
    target.chmod(0o600)
    link.symlink_to(target)
    with open_atomic_file(link) as file:
        file.write(b"new")
        file.flush()
        assert target.read_bytes() == b"old"
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o600)
    assert link.is_symlink()


def test_exception_preserves_the_file_and_leaves_no_temporary_file(tmp_path):
    (path := tmp_path / "target").write_bytes(b"old")
    with pytest.raises(KeyError), open_atomic_file(path) as file:
        file.write(b"new")
        raise KeyError
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == {path: b"old"}

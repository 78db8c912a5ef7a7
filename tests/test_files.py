import os

import pytest

import qnn
from qnn import files


def test_an_interrupted_write_leaves_the_old_file_and_no_other(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), files.replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert os.listdir(tmp_path) == ["out"]


def test_writing_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_bytes(b"old")
    real.chmod(0o640)
    link.symlink_to(real)
    files.write_file(link, b"new")
    assert link.is_symlink()
    assert real.read_bytes() == b"new"
    assert real.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("name", ["missing/out", "."])
def test_an_unwritable_path_is_refused(tmp_path, name):
    with pytest.raises(qnn.ModelError, match="cannot write"):
        files.write_file(tmp_path / name, b"data")


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(qnn.limits, "file_bytes", 10)
    (tmp_path / "big").write_bytes(bytes(11))
    with pytest.raises(qnn.LimitError, match="11 bytes, and the limit is 10.*QNN_MAX_FILE_BYTES"):
        files.read_file(tmp_path / "big")
    monkeypatch.setenv("QNN_MAX_FILE_BYTES", "11")
    assert files.read_file(tmp_path / "big") == bytes(11)

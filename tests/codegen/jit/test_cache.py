import errno
import os
from collections import namedtuple

import numpy as np
import pytest

import qnn
from qnn.codegen.jit import cache

KEY, OTHER, THIRD = (cache.key_of(n) for n in range(3))
CONSTANTS = np.arange(1000).astype(np.uint8)


def test_an_entry_reads_back():
    assert cache.read(KEY) is None
    cache.write(KEY, {"a": 1}, CONSTANTS)
    record, constants = cache.read(KEY)
    assert (record, constants.tolist()) == ({"a": 1}, CONSTANTS.tolist())


def test_every_kind_of_damage_is_a_miss(cache_folder):
    cache.write(KEY, "record", CONSTANTS)
    (path,) = cache_folder.iterdir()
    whole = path.read_bytes()
    flipped = (whole[:n] + bytes([whole[n] ^ 4]) + whole[n + 1 :] for n in range(0, len(whole), 3))
    for damaged in (b"", whole[:30], whole[:-1], whole + b"\0", *flipped):
        path.write_bytes(damaged)
        assert cache.read(KEY) is None
    path.with_name(f"{OTHER}.entry").write_bytes(whole)
    assert cache.read(OTHER) is None


def test_the_entry_that_was_used_longest_ago_goes_first(cache_folder, monkeypatch):
    monkeypatch.setenv("QNN_CACHE_BYTES", "2500")
    for age, key in enumerate((KEY, OTHER)):
        cache.write(key, None, CONSTANTS)
        os.utime(cache_folder / f"{key}.entry", (age, age))
    cache.read(KEY)
    cache.write(THIRD, None, CONSTANTS)
    cache.write(OTHER, None, np.zeros(3000, np.uint8))
    assert [cache.read(key) is not None for key in (KEY, OTHER, THIRD)] == [True, False, True]
    assert 2000 < qnn.cache.size() <= 2500


def test_the_default_capacity_stretches_for_one_large_entry(monkeypatch):
    monkeypatch.setattr(cache, "_DEFAULT_BYTES", 2500)
    cache.write(KEY, None, CONSTANTS)
    assert cache.write(OTHER, None, np.zeros(9000, np.uint8)) and cache.read(KEY)
    assert cache.write(THIRD, None, np.zeros(8000, np.uint8))
    assert cache.read(THIRD) and not cache.read(OTHER)


def test_only_its_own_files_are_removed(cache_folder):
    cache.write(KEY, None)
    abandoned = cache_folder / f".{OTHER}.entry.0a1b.partial"
    for path in (abandoned, cache_folder / "notes.entry"):
        path.write_text("text")
        os.utime(path, (0, 0))
    cache.write(OTHER, None)
    assert not abandoned.exists()
    qnn.cache.clear()
    assert os.listdir(cache_folder) == ["notes.entry"]


def test_a_folder_that_cannot_be_made_is_a_miss(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("QNN_CACHE_DIR", str(tmp_path / "file/cache"))
    cache.write(KEY, None)
    assert (cache.read(KEY), qnn.cache.size()) == (None, 0)


def test_a_full_disk_leaves_nothing(cache_folder, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail)
        cache.write(KEY, None, CONSTANTS)
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1500))
    cache.write(KEY, None, CONSTANTS)
    assert os.listdir(cache_folder) == []


def test_another_users_entry_is_not_run():
    assert not cache._trusted(os.stat_result((0, 0, 0, 0, os.geteuid() + 1, 0, 0, 0, 0, 0)))


def test_the_environment_moves_and_disables_the_cache(cache_folder, tmp_path, monkeypatch):
    assert qnn.cache.folder() == cache_folder
    monkeypatch.delenv("QNN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert qnn.cache.folder() == tmp_path / "qnn"
    monkeypatch.setenv("QNN_CACHE", "off")
    cache.write(KEY, None)
    assert (qnn.cache.folder(), os.listdir(tmp_path)) == (None, [])


def test_a_bad_bound_is_refused(monkeypatch):
    monkeypatch.setenv("QNN_CACHE_BYTES", "lots")
    with pytest.raises(qnn.InputError, match="QNN_CACHE_BYTES is 'lots'"):
        cache.write(KEY, None)

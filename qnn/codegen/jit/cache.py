"""Compiled models on disk. A cache that is damaged, full or unwritable only costs a compile.

An entry is a block of constants, a pickled record and a footer, under one checksum. Its key covers
qnn's own source, so no entry is ever read by another version than the one that wrote it.
"""

import contextlib
import errno
import hashlib
import os
import pickle
import re
import shutil
import struct
import sys
import time
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from qnn import files
from qnn.codegen import llvm
from qnn.codegen.jit import memory
from qnn.codegen.llvm.compiler import Machine
from qnn.dtypes import Array
from qnn.errors import InputError, ModelError

_DEFAULT_BYTES = 2**31
_MAGIC = b"qnn cache 1\n"
#: The magic, the key, the sizes of the record and of the constants, and their checksum.
_FOOTER = struct.Struct(f"<{len(_MAGIC)}s32sQQI")
#: Smaller blocks are read, which is quicker, and keeps later damage from reaching the model.
#: Windows could neither replace nor remove a file that is mapped.
_WORTH_MAPPING = 2**22 if os.name == "posix" else 2**63
#: Only files of these names are ever removed, since the folder may hold a user's files too.
_OURS = re.compile(r"\.?[0-9a-f]{64}\.entry(\.[0-9a-f]+\.partial)?")
_ABANDONED_SECONDS = 3600


def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(files.__file__).parent.rglob("*")):
        # A package that is installed without its source has byte code in the source's place.
        if path.suffix in (".py", ".pyc", ".ll") and path.parent.name != "__pycache__":
            with contextlib.suppress(OSError):
                digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


# Taken on import, since the files may change under a running process.
_VERSIONS = (_source_digest(), llvm.VERSION, np.__version__, sys.version)


def key_of(*parts: object) -> str:
    """Return the key of an entry that depends on `parts`, whose reprs must say all about them."""
    return hashlib.sha256(repr((_VERSIONS, parts)).encode()).hexdigest()


def folder() -> Path | None:
    """Where compiled models are kept, or None if the cache is off."""
    if os.environ.get("QNN_CACHE", "").lower() in ("0", "off", "false", "no"):
        return None
    if chosen := os.environ.get("QNN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    usual = {"darwin": "~/Library/Caches", "win32": "~/AppData/Local"}.get(sys.platform, "~/.cache")
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser(usual)):
        if os.path.isabs(base):
            return Path(base, "qnn")
    return None


def capacity() -> int:
    text = os.environ.get("QNN_CACHE_BYTES") or str(_DEFAULT_BYTES)
    if not text.isdecimal():
        raise InputError(f"QNN_CACHE_BYTES is {text!r}; expected a number of bytes")
    return int(text)


def _room(largest: int) -> int:
    """Unless the user has chosen the capacity, it stretches for one large model's weights."""
    stretches = not os.environ.get("QNN_CACHE_BYTES") and largest > _DEFAULT_BYTES // 2
    return capacity() + largest * stretches


def size() -> int:
    """The bytes that the cache holds."""
    return sum(status.st_size for _, status in _entries())


def clear() -> None:
    """Remove every compiled model from the cache."""
    for path, _ in _entries():
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise ModelError(f"cannot remove {path}: {error.strerror}") from None


def read(key: str) -> tuple[Any, Array] | None:
    """Return the record and the constants that were written under `key`, if they are intact."""
    path = _path_of(key)
    if path is None:
        return None
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            file.seek(-_FOOTER.size, os.SEEK_END)
            magic, found, record_bytes, block_bytes, checksum = _FOOTER.unpack(file.read())
            expected = (_MAGIC, key, block_bytes + record_bytes + _FOOTER.size)
            if (magic, found.hex(), status.st_size) != expected or not _trusted(status):
                return None
            file.seek(block_bytes)
            record = file.read(record_bytes)
            if block_bytes >= _WORTH_MAPPING:
                constants = memory.map_file(file, block_bytes)
            else:
                file.seek(0)
                file.readinto((constants := memory.allocate(block_bytes)).data)
    except (OSError, struct.error):
        return None
    if checksum != zlib.crc32(record, zlib.crc32(constants.data)):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return pickle.loads(record), constants


def write(key: str, record: object, constants: Array | Iterable[Array] = (), size: int = 0) -> bool:
    """Keep an entry if there is room for it, dropping those that were used longest ago.

    The constants may come in pieces, of about `size` bytes in all. The record is pickled last.
    """
    path = _path_of(key)
    if isinstance(constants, np.ndarray):
        size, constants = constants.nbytes, [constants]
    if path is None or size > (room := _room(size)):
        return False
    with contextlib.suppress(OSError, ModelError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if shutil.disk_usage(path.parent).free < 2 * size:
            return False
        with files.replacing(path) as file:
            checksum = 0
            for piece in constants:
                data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
                file.write(data)
                checksum = zlib.crc32(data, checksum)
            pickled = pickle.dumps(record)
            sizes, checksum = (len(pickled), file.tell()), zlib.crc32(pickled, checksum)
            file.write(pickled + _FOOTER.pack(_MAGIC, bytes.fromhex(key), *sizes, checksum))
            if file.tell() > room:
                raise OSError(errno.EFBIG, "the entry is larger than the cache")
        _trim()
        return True
    return False


def object_code(llvm_ir: str, machine: Machine) -> bytes:
    """What LLVM makes of this IR, out of the cache if possible."""
    key = key_of("object", llvm_ir, machine)
    entry = read(key)
    code: bytes = entry[0] if entry else llvm.object_code(llvm_ir, machine)
    if not entry:
        write(key, code)
    return code


class CachedCompilation(llvm.Compilation):
    """It compiles the module whole, and only if the cache lacks it."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine, 1)

    def end(self, llvm_ir: str) -> None:
        self._code = object_code(llvm_ir, self._machine)

    def object_files(self) -> tuple[bytes, ...]:
        return (self._code,)


def _path_of(key: str) -> Path | None:
    base = folder()
    return None if base is None else base / f"{key}.entry"


def _trusted(status: os.stat_result) -> bool:
    """An entry is code, so one that another user put in a shared folder is not run."""
    return not hasattr(os, "geteuid") or status.st_uid in (0, os.geteuid())


def _entries() -> list[tuple[Path, os.stat_result]]:
    base = folder()
    found = []
    with contextlib.suppress(OSError):
        for path in base.iterdir() if base else ():
            if _OURS.fullmatch(path.name):
                with contextlib.suppress(OSError):  # another process may have removed it
                    found.append((path, path.stat()))
    return found


def _trim() -> None:
    entries = _entries()
    room = _room(max((status.st_size for _, status in entries), default=0))
    for path, status in sorted(entries, key=lambda entry: -entry[1].st_mtime_ns):
        if path.suffix == ".partial":
            unwanted = status.st_mtime < time.time() - _ABANDONED_SECONDS
        else:
            room -= status.st_size
            unwanted = room < 0
        if unwanted:
            path.unlink(missing_ok=True)

"""Reading and writing files, with clear refusals and nothing left half-written."""

import contextlib
import mmap
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from qnn.errors import InputError, ModelError
from qnn.resources import limits

PathLike: TypeAlias = str | os.PathLike[str]

Contents: TypeAlias = bytes | mmap.mmap

_BLOCK = 2**20
_WORTH_MAPPING = 2**23
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the path is a {type(path).__name__}; expected a string or a Path")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise InputError(f"{text[:80]!r} is not a path")
    return Path(text)


def read_file(path: PathLike) -> bytes:
    """Return the contents of a file that is within `limits.file_bytes`."""
    path = as_path(path)
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            limits.check("file_bytes", status.st_size, str(path))
            if stat.S_ISREG(status.st_mode):
                return file.read()
            # A pipe or a device does not tell its size, and may never end.
            data = bytearray()
            while block := file.read(_BLOCK):
                data += block
                limits.check("file_bytes", len(data), str(path))
            return bytes(data)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None


def snapshot(source: Path | bytes) -> Contents:
    """Contents that outlive any change to their file. Large ones stay out of this process's memory.

    They are mapped from a temporary copy that has no name.
    """
    with contextlib.suppress(OSError):  # reading gives the error, or needs no room on the disk
        size = len(source) if isinstance(source, bytes) else source.stat().st_size
        if _WORTH_MAPPING <= size <= limits.current("file_bytes"):
            with tempfile.TemporaryFile() as copy:
                if isinstance(source, bytes):
                    copy.write(source)
                else:
                    with open(source, "rb") as file:
                        shutil.copyfileobj(file, copy, _BLOCK)
                copy.flush()
                _mappings.add(mapping := mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ))
            return mapping
    return source if isinstance(source, bytes) else read_file(source)


def release_pages() -> None:
    """Give back the memory of every snapshot. What is read again comes back from its file."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapping in list(_mappings):
            mapping.madvise(mmap.MADV_DONTNEED)


def require_folder_of(path: PathLike) -> None:
    """Refuse a mistyped output path before the long work that ends in writing to it."""
    path = as_path(path)
    if path.is_dir() or not path.parent.is_dir():
        problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise ModelError(f"cannot write {path}: {problem}")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only if the block ends without an exception."""
    path = as_path(path)
    try:
        if path.exists() and not path.is_file():
            # Renaming would replace the device or pipe itself.
            with open(path, "wb") as file:
                yield file
            return
        final = Path(os.path.realpath(path))
        partial = final.with_name(f".{final.name[:100]}.{os.urandom(6).hex()}.partial")
        try:
            with open(partial, "xb") as file:
                yield file
            with contextlib.suppress(FileNotFoundError):
                partial.chmod(stat.S_IMODE(final.stat().st_mode))
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror or error}") from None


def write_file(path: PathLike, data: bytes) -> None:
    """Write all of `data` to `path`, or leave `path` as it was."""
    with replacing(path) as file:
        file.write(data)

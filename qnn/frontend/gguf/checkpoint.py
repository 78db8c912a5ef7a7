"""A language model's settings and tensors, whichever kind of file they came from."""

import contextlib
import math
import mmap
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.errors import ModelError
from qnn.frontend.gguf.blocks import real_rows

T = TypeVar("T")


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@attrs.frozen(eq=False)
class MappedFile:
    path: Path
    contents: mmap.mmap
    #: Changes whenever the contents may have, which reading gigabytes would take long to tell.
    identity: tuple[int, ...]

    @staticmethod
    def open(path: Path) -> "MappedFile":
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode) or not status.st_size:
                raise ModelError("the file is empty, or is no regular file")
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise ModelError(f"cannot read {path.name}: {error.strerror or error}") from None
        return MappedFile(path.absolute(), contents, _identity(status))

    def require_unchanged(self) -> None:
        """Replacing or removing the file leaves its mapping as it was. Writing to it does not."""
        # Reading past the end of a mapped file would kill the process.
        changed = self.contents.size() != len(self.contents)
        with contextlib.suppress(OSError):
            found = _identity(self.path.stat())
            changed |= found[:2] == self.identity[:2] and found[:4] != self.identity[:4]
        if changed:
            raise ModelError(f"{self.path} has changed since it was loaded; load it again")

    def release(self) -> None:
        """Let go of the pages that were read, so that they do not count as this process's."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.contents.madvise(mmap.MADV_DONTNEED)


@attrs.frozen(eq=False)
class StoredTensor:
    """A tensor that is still in its file. The shape is NumPy's, so a matrix is (out, in)."""

    kind: str
    shape: tuple[int, ...]
    file: MappedFile | Array
    start: int
    nbytes: int
    #: Which stored row each row is, if they are in another order.
    order: Array | None = None

    @staticmethod
    def of_floats(values: Array) -> "StoredTensor":
        data = np.ascontiguousarray(values, "<f4")
        return StoredTensor("F32", data.shape, data, 0, data.nbytes)

    def bytes(self, rows: Array | slice = slice(None)) -> Array:
        """A copy of the bytes of these rows."""
        count = math.prod(self.shape[:-1])
        picked = np.arange(count)[rows] if self.order is None else self.order[rows]
        if not isinstance(self.file, MappedFile):
            return np.asarray(self.file.view(np.uint8).reshape(count, -1)[picked])
        self.file.require_unchanged()
        stored = np.frombuffer(self.file.contents, np.uint8, self.nbytes, self.start)
        copy = stored.reshape(count, -1)[picked]
        self.file.release()
        return np.asarray(copy)

    def real(self, rows: Array | slice = slice(None)) -> Array:
        """These rows, or a whole vector, as float32."""
        with np.errstate(invalid="ignore"):
            values = real_rows(self.kind, self.bytes(rows))
        return values[0] if len(self.shape) == 1 else values

    def reordered(self, order: Array) -> "StoredTensor":
        """With its rows, or a vector's elements, in this order."""
        if len(self.shape) == 1:
            return StoredTensor.of_floats(self.real()[order])
        return attrs.evolve(self, order=order if self.order is None else self.order[order])


@attrs.frozen(eq=False)
class Metadata:
    """Typed access to settings. Numbers are NumPy's, and so remember how they were stored."""

    entries: Mapping[str, Any]

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The `str`, `int`, `float` or `bool` under `key`, which is required without a default."""
        value = self.entries.get(key, default)
        value = value.item() if isinstance(value, np.generic) else value
        if kind is float and type(value) is int:
            value = float(value)
        if not isinstance(value, kind) or type(value) is not kind:
            raise self._refusal(key, f"a {kind.__name__}")
        return value

    def strings(self, key: str) -> list[str]:
        value = self.entries.get(key)
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            raise self._refusal(key, "a list of strings")
        return value

    def numbers(self, key: str, count: int, default: float) -> Array:
        value = self.entries.get(key, np.full(count, default))
        if not isinstance(value, np.ndarray) or value.shape != (count,):
            raise self._refusal(key, f"a list of {count} numbers")
        return value

    def _refusal(self, key: str, expected: str) -> ModelError:
        found = repr(self.entries[key])[:60] if key in self.entries else "missing"
        return ModelError(f"{key} is {found}; expected {expected}")


@attrs.frozen(eq=False)
class Checkpoint:
    metadata: Metadata
    tensors: Mapping[str, StoredTensor]
    #: Differs for checkpoints whose contents may differ.
    identity: str

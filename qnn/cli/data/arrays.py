"""Arrays in .npy, .npz and raw files, read a few entries at a time."""

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import attrs
import numpy as np

from qnn.dtypes import Array, DType
from qnn.errors import InputError
from qnn.ir import Value

_READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@attrs.frozen
class StoredArray:
    """An array that stays in its file."""

    path: Path
    #: Its name within a .npz file.
    key: str | None
    shape: tuple[int, ...]
    dtype: DType
    offset: int = 0
    fortran: bool = False

    def __str__(self) -> str:
        return str(self.path) if self.key is None else f"{self.key!r} in {self.path}"

    def chunks(self, entries: int | None) -> Iterator[Array]:
        """Yield so many entries of the first axis at a time, or the whole array for None."""
        with _opened(self.path, self.key) as file:
            file.seek(self.offset)
            if entries is None:
                yield self._read(file, self.shape)
                return
            # No entry of a column-major array is complete until the file ends.
            whole = self._read(file, self.shape) if self.fortran else None
            for start in range(0, self.shape[0], entries):
                shape = (min(entries, self.shape[0] - start), *self.shape[1:])
                yield self._read(file, shape) if whole is None else whole[start : start + entries]

    def _read(self, file: IO[bytes], shape: tuple[int, ...]) -> Array:
        if self.dtype.kind not in "biuf":
            raise InputError(f"{self} has dtype {self.dtype}; expected numbers")
        size = math.prod(shape) * self.dtype.itemsize
        if len(data := file.read(size)) < size:
            raise InputError(f"{self} is truncated; expected {self.dtype}{list(self.shape)}")
        return np.frombuffer(data, self.dtype).reshape(shape, order="F" if self.fortran else "C")


@contextlib.contextmanager
def _opened(path: Path, key: str | None) -> Iterator[IO[bytes]]:
    with _reading(path), contextlib.ExitStack() as stack:
        if key is None:
            yield stack.enter_context(path.open("rb"))
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            yield stack.enter_context(archive.open(f"{key}.npy"))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        raise InputError(f"{path} cannot be read as a {path.suffix} file: {error}") from None


def open_npy(path: Path, key: str | None = None) -> StoredArray:
    with _opened(path, key) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(file)
        return StoredArray(path, key, shape, dtype, file.tell(), fortran)


def open_npz(path: Path) -> dict[str, StoredArray]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    return {key: open_npy(path, key) for key in keys}


def pick(
    stored: Mapping[str, StoredArray], keys: Sequence[str], path: Path, purpose: str
) -> StoredArray:
    for key in keys:
        if key in stored:
            return stored[key]
    found = ", ".join(map(repr, stored)) or "no arrays"
    raise InputError(f"{path} holds {found}; expected {keys[0]!r} for {purpose}")


def open_raw(path: Path, value: Value) -> StoredArray:
    """A file of nothing but elements of the input's dtype, for one call or for several."""
    fixed = [size for size in value.shape if isinstance(size, int)]
    if value.rank - len(fixed) > 1:
        raise InputError(f"a raw file has no shape, and {value} leaves it open; pass --shape")
    size, unit = path.stat().st_size, math.prod(fixed) * value.dtype.itemsize
    if not size or not unit or size % unit:
        raise InputError(
            f"{path} has {size} bytes; expected {unit}, or a multiple of it, for input {value}"
        )
    shape = [side if isinstance(side, int) else size // unit for side in value.shape]
    calls = [size // unit] if len(fixed) == value.rank and size > unit else []
    return StoredArray(path, None, (*calls, *shape), value.dtype)

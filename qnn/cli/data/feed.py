"""Fits one array of samples to one input: its shape, its layout and its numbers."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from qnn.cli.data.arrays import StoredArray
from qnn.cli.data.images import Images, channels_first
from qnn.cli.data.options import DataOptions
from qnn.cli.data.tables import Table
from qnn.dtypes import FLOAT32, INT8, UINT8, Array
from qnn.errors import InputError
from qnn.ir import Shape, Value

Source: TypeAlias = StoredArray | Images | Table


@attrs.frozen
class Feed:
    value: Value
    source: Source
    options: DataOptions
    #: Entries of the source's first axis in each call, or None for one call with all of it.
    entries: int | None
    #: What each call's array is reshaped to.
    shape: tuple[int, ...]
    #: The source has its channels last and the input has them first.
    transposed: bool = False

    @property
    def samples(self) -> int:
        return 1 if self.entries is None else self.source.shape[0]

    @property
    def calls(self) -> int:
        return math.ceil(self.samples / (self.entries or 1))

    def __iter__(self) -> Iterator[Array]:
        for chunk in self.source.chunks(self.entries):
            array = np.moveaxis(chunk, -1, -3) if self.transposed else chunk
            yield np.asarray(self._convert(array.reshape(self.shape)), order="C")

    def _convert(self, array: Array) -> Array:
        value, options = self.value, self.options
        if value.dtype.kind == "f":
            return self._normalize(array.astype(value.dtype))
        if value.qtype and (options.normalizes or options.quantize_input):
            return value.qtype.from_real(self._normalize(array.astype(FLOAT32)))
        if isinstance(self.source, Images):
            if value.dtype == INT8:
                return (array ^ 0x80).view(INT8)
            if value.qtype and value.dtype != UINT8:
                return value.qtype.from_real(array)
            return array.astype(value.dtype)
        if array.dtype.newbyteorder("=") == value.dtype:
            return array.astype(value.dtype, copy=False)
        if value.qtype is None and array.dtype.kind != "f":
            converted = array.astype(value.dtype)
            if (converted == array).all():
                return converted
        hint = "; if it holds real numbers, pass --quantize-input" if value.qtype else ""
        raise InputError(
            f"{self.source} has dtype {array.dtype}; input {value.name!r} takes {value.dtype}{hint}"
        )

    def _normalize(self, array: Array) -> Array:
        options = self.options
        if not options.normalizes:
            return array
        axis = -3 if channels_first(self.value, options) and array.ndim >= 3 else -1

        def spread(name: str, numbers: Sequence[float]) -> Array:
            if len(numbers) == 1:
                return np.array(numbers[0], array.dtype)
            if array.shape[axis:][:1] != (len(numbers),):
                raise InputError(
                    f"--{name} has {len(numbers)} numbers; expected one, or one for each "
                    f"channel of input {self.value}"
                )
            return np.array(numbers, array.dtype).reshape(-1, *[1] * (-1 - axis))

        scaled = array if options.scale is None else array * options.scale
        mean, std = spread("mean", options.mean or [0]), spread("std", options.std or [1])
        return np.asarray((scaled - mean) / std)


def fit(value: Value, source: Source, options: DataOptions) -> Feed:
    """Decide how `source` divides into calls, or refuse it."""
    shapes = [(source.shape, False)]
    if len(source.shape) >= 3 and channels_first(value, options):
        *leading, height, width, channels = source.shape
        moved = ((*leading, channels, height, width), True)
        shapes = [moved] if isinstance(source, Images) else [*shapes, moved]
    batch_size = options.batch_size or (1 if isinstance(source, Images) else None)
    for shape, transposed in shapes:
        if 0 not in shape[:1] and (plan := _divide(shape, value.shape, batch_size)):
            return Feed(value, source, options, *plan, transposed)
    raise InputError(
        f"{source} has the shape {source.shape}; input {value.name!r} takes {value.shape}, "
        "or several such samples along the first axis"
    )


def _divide(
    shape: tuple[int, ...], wanted: Shape, batch_size: int | None
) -> tuple[int | None, tuple[int, ...]] | None:
    """The entries per call and the call's shape."""
    if shape and wanted and (sample := _match(shape[1:], wanted[1:])) is not None:
        if not isinstance(wanted[0], int):
            return batch_size or shape[0], (-1, *sample)
        if wanted[0] and shape[0] % wanted[0] == 0:
            return wanted[0], (wanted[0], *sample)
    if (whole := _match(shape, wanted)) is not None:
        return None, whole
    if shape and (call := _match(shape[1:], wanted)) is not None:
        return 1, call
    if wanted and not isinstance(wanted[0], int):
        sample = _match(shape, wanted[1:])
        return None if sample is None else (None, (1, *sample))
    return None


def _match(shape: tuple[int, ...], wanted: Shape) -> tuple[int, ...] | None:
    """`wanted` with its open sizes filled in, if `shape` differs from it only by axes of 1."""
    if len(shape) == len(wanted):
        pairs = zip(shape, wanted, strict=True)
        return shape if all(a == b or not isinstance(b, int) for a, b in pairs) else None
    sizes = [size for size in shape if size != 1]
    if len(sizes) != sum(size != 1 for size in wanted):
        return None
    remaining = iter(sizes)
    return _match(tuple(1 if size == 1 else next(remaining) for size in wanted), wanted)

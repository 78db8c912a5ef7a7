"""Buffers, and strided views of them. Slices, transposes and most reshapes are only views.

Any size, stride or offset may be open: an expression that native code computes as it runs.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import overload

import attrs
import numpy as np

from qnn.codegen.program import ALIGNMENT
from qnn.codegen.program import OVERREAD as OVERREAD
from qnn.dtypes import Array, DType
from qnn.ir import Dim, Shape, Size, dims
from qnn.ir.ownership import unbroadcast

#: Up to this stride, one wide load and a shuffle beat a load per lane.
MAX_SHUFFLED_STRIDE = 4


@overload
def aligned(size: int, alignment: int = ...) -> int: ...
@overload
def aligned(size: Size, alignment: int = ...) -> Size: ...
def aligned(size: Size, alignment: int = ALIGNMENT) -> Size:
    return ceil_div(size, alignment) * alignment


@overload
def ceil_div(size: int, part: int) -> int: ...
@overload
def ceil_div(size: Size, part: Size) -> Size: ...
def ceil_div(size: Size, part: Size) -> Size:
    return (size + part - 1) // part


class Space(enum.Enum):
    """Where a buffer lies."""

    ARENA = enum.auto()
    CONSTANT = enum.auto()
    CALLER = enum.auto()
    STATE = enum.auto()


@attrs.frozen(eq=False)
class Counter:
    """The index of one loop."""

    #: None if only a condition ends the loop.
    length: Size | None
    reverse: bool


@attrs.frozen(eq=False)
class Beat(Counter):
    """Counts every `period` steps of another loop, from its step `start` on."""

    clock: Counter
    start: int
    period: int


@attrs.define(eq=False)
class Buffer:
    space: Space
    size: Size
    #: The byte offset in the arena or the state, or the index among inputs and outputs.
    place: Size = 0
    data: Array | None = None
    #: Inside a loop, a buffer may be another one, moved by `stride` bytes at each step.
    parent: Buffer | None = None
    counter: Counter | None = None
    stride: Size = 0

    @property
    def root(self) -> Buffer:
        return self if self.parent is None else self.parent.root


@attrs.define(unsafe_hash=True, on_setattr=attrs.setters.frozen)
class Slot(Buffer):
    """In a kernel plan, stands for each call's operand number `place`.

    A parameter is a small constant, which lies in the call's own block. Any other operand comes
    as an address, and its space says only whether it may be overread.
    """

    @property
    def number(self) -> int:
        assert isinstance(self.place, int)
        return self.place

    @property
    def is_parameter(self) -> bool:
        return self.space is Space.CONSTANT


def dense_strides(shape: Sequence[Size]) -> Shape:
    return tuple(dims.product(shape[axis + 1 :]) for axis in range(len(shape)))


@attrs.frozen
class View:
    """Elements of a buffer. Strides and the offset count elements."""

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def dense(
        shape: Sequence[Size], dtype: DType, space: Space = Space.ARENA, place: int = 0
    ) -> View:
        buffer = Buffer(space, dims.product(shape) * dtype.itemsize, place)
        return View(buffer, dtype, tuple(shape), dense_strides(shape))

    @staticmethod
    def of(data: Array) -> View:
        compact = np.asarray(unbroadcast(data))
        buffer = Buffer(Space.CONSTANT, compact.nbytes, data=compact)
        view = View(buffer, data.dtype, compact.shape, dense_strides(compact.shape))
        return view.broadcast(data.shape)

    def __str__(self) -> str:
        where = f"${self.buffer.place}" + f"+{self.offset}" * bool(self.offset)
        return f"{where} {self.dtype}{list(self.shape)} by {list(self.strides)}"

    def array(self) -> Array:
        """The elements of a view of constants."""
        assert self.buffer.data is not None
        (offset,), shape = dims.static([self.offset]), dims.static(self.shape)
        flat = np.ascontiguousarray(self.buffer.data).reshape(-1)[offset:]
        strides = [stride * self.dtype.itemsize for stride in dims.static(self.strides)]
        return np.lib.stride_tricks.as_strided(flat, shape, strides, writeable=False)

    @property
    def is_static(self) -> bool:
        return dims.is_static((*self.shape, *self.strides, self.offset))

    @property
    def may_overread(self) -> bool:
        return self.buffer.space in (Space.ARENA, Space.CONSTANT)

    @property
    def has_dense_rows(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1

    def restride(self, shape: Sequence[Size], strides: Sequence[Size], shift: Size = 0) -> View:
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def transpose(self, axes: Sequence[int]) -> View:
        return self.restride([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def broadcast(self, shape: Sequence[Size]) -> View:
        strides: list[Size] = [0] * (len(shape) - len(self.shape))
        for size, stride, whole in zip(
            self.shape, self.strides, shape[len(strides) :], strict=True
        ):
            # An open size that is not the whole may turn out to be 1.
            repeats = size == 1 or (isinstance(size, Dim) and size != whole)
            strides.append(
                stride * dims.minimum(dims.maximum(size - 1, 0), 1) if repeats else stride
            )
        return self.restride(shape, strides)

    def slice(
        self, starts: Sequence[Size], sizes: Sequence[Size], steps: Sequence[int] = ()
    ) -> View:
        shift = sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        steps = steps or [1] * len(sizes)
        return self.restride(
            sizes, [a * b for a, b in zip(self.strides, steps, strict=True)], shift
        )

    def along(self, axis: int, start: Size, size: Size) -> View:
        sizes = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self.restride(sizes, self.strides, start * self.strides[axis])

    def reshape(self, shape: Sequence[Size]) -> View | None:
        """The same elements under another shape, or None if no strides express that."""
        if 0 in shape:
            return self.restride(shape, [0] * len(shape))
        runs: list[list[Size]] = []  # [length, stride], innermost first
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if runs and (size == 1 or stride == runs[-1][0] * runs[-1][1]):
                runs[-1][0] *= size
            elif size != 1:
                runs.append([size, stride])
        if len(runs) == 1 and not dims.is_static((*shape, runs[0][0])):
            # The counts are checked to be equal, even where they are not written alike.
            pairs = zip(shape, dense_strides(shape), strict=True)
            return self.restride(shape, [0 if n == 1 else s * runs[0][1] for n, s in pairs])
        strides: list[Size] = []
        for size in shape[::-1]:
            if size == 1:
                strides.append(0)
                continue
            if not runs or runs[0][0] % size:
                return None
            strides.append(runs[0][1])
            runs[0] = [runs[0][0] // size, runs[0][1] * size]
            if runs[0][0] == 1:
                runs.pop(0)
        return None if runs else self.restride(shape, strides[::-1])

    def split(self, shape: Sequence[Size]) -> View:
        """A reshape that only splits axes, adds or drops ones, or is otherwise known to work."""
        if [size for size in shape if size != 1] == [size for size in self.shape if size != 1]:
            kept = iter(s for n, s in zip(self.shape, self.strides, strict=True) if n != 1)
            return self.restride(shape, [0 if size == 1 else next(kept) for size in shape])
        view = self.reshape(shape)
        assert view is not None
        return view

    def same_elements(self, other: View) -> bool:
        return self.broadcast(self.shape) == other.broadcast(other.shape)


def merge_axes(views: Sequence[View], stop: int) -> list[View]:
    """Merge neighbours among the first `stop` axes wherever every view allows it."""
    shape = views[0].shape
    merged: list[Size] = []
    #: The innermost axis of each merged one.
    inner: list[int] = []
    for axis in (axis for axis in range(stop) if shape[axis] != 1):
        if inner and all(v.strides[inner[-1]] == v.strides[axis] * shape[axis] for v in views):
            merged[-1], inner[-1] = merged[-1] * shape[axis], axis
        else:
            merged.append(shape[axis])
            inner.append(axis)
    return [view.restride((*merged, *shape[stop:]), _strides(view, inner, stop)) for view in views]


def _strides(view: View, axes: Sequence[int], stop: int) -> list[Size]:
    kept = (*axes, *range(stop, len(view.shape)))
    return [0 if view.shape[axis] == 1 else view.strides[axis] for axis in kept]

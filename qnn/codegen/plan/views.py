"""Buffers, and strided views of them. Slices, transposes and most reshapes are only views."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence

import attrs
import numpy as np

from qnn.codegen.program import ALIGNMENT
from qnn.dtypes import Array, DType

#: Kernels may read, and ignore, this many bytes past any buffer that is not the caller's.
OVERREAD = 256
#: Up to this stride, one wide load and a shuffle beat a load per lane.
MAX_SHUFFLED_STRIDE = 4


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return ceil_div(size, alignment) * alignment


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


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
    length: int | None
    reverse: bool


@attrs.define(eq=False)
class Buffer:
    space: Space
    size: int
    #: The byte offset in the arena or the state, or the index among inputs and outputs.
    place: int = 0
    data: Array | None = None
    #: Inside a loop, a buffer may be another one, moved by `stride` bytes at each step.
    parent: Buffer | None = None
    counter: Counter | None = None
    stride: int = 0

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
    def is_parameter(self) -> bool:
        return self.space is Space.CONSTANT


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@attrs.frozen
class View:
    """Elements of a buffer. Strides and the offset count elements."""

    buffer: Buffer
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def dense(
        shape: Sequence[int], dtype: DType, space: Space = Space.ARENA, place: int = 0
    ) -> View:
        buffer = Buffer(space, math.prod(shape) * dtype.itemsize, place)
        return View(buffer, dtype, tuple(shape), dense_strides(shape))

    @staticmethod
    def of(data: Array) -> View:
        compact = data[tuple(slice(None if stride else 1) for stride in data.strides)]
        compact = np.asarray(compact)
        buffer = Buffer(Space.CONSTANT, compact.nbytes, data=compact)
        view = View(buffer, data.dtype, compact.shape, dense_strides(compact.shape))
        return view.broadcast(data.shape)

    def __str__(self) -> str:
        where = f"${self.buffer.place}" + f"+{self.offset}" * bool(self.offset)
        return f"{where} {self.dtype}{list(self.shape)} by {list(self.strides)}"

    def array(self) -> Array:
        """The elements of a view of constants."""
        assert self.buffer.data is not None
        flat = np.ascontiguousarray(self.buffer.data).reshape(-1)[self.offset :]
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat, self.shape, strides, writeable=False)

    @property
    def may_overread(self) -> bool:
        return self.buffer.space in (Space.ARENA, Space.CONSTANT)

    @property
    def has_dense_rows(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1

    def restride(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> View:
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def transpose(self, axes: Sequence[int]) -> View:
        return self.restride([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def broadcast(self, shape: Sequence[int]) -> View:
        kept = [0 if size == 1 else s for size, s in zip(self.shape, self.strides, strict=True)]
        return self.restride(shape, [0] * (len(shape) - len(kept)) + kept)

    def slice(self, starts: Sequence[int], sizes: Sequence[int], steps: Sequence[int] = ()) -> View:
        shift = sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        steps = steps or [1] * len(sizes)
        return self.restride(
            sizes, [a * b for a, b in zip(self.strides, steps, strict=True)], shift
        )

    def along(self, axis: int, start: int, size: int) -> View:
        sizes = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self.restride(sizes, self.strides, start * self.strides[axis])

    def reshape(self, shape: Sequence[int]) -> View | None:
        """The same elements under another shape, or None if no strides express that."""
        if 0 in shape:
            return self.restride(shape, [0] * len(shape))
        runs: list[list[int]] = []  # [length, stride], innermost first
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if runs and (size == 1 or stride == runs[-1][0] * runs[-1][1]):
                runs[-1][0] *= size
            elif size != 1:
                runs.append([size, stride])
        strides = []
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
        return self.restride(shape, strides[::-1])

    def split(self, shape: Sequence[int]) -> View:
        """A reshape that only splits axes, adds or drops ones, or is otherwise known to work."""
        view = self.reshape(shape)
        assert view is not None
        return view

    def same_elements(self, other: View) -> bool:
        return self.broadcast(self.shape) == other.broadcast(other.shape)


def merge_axes(views: Sequence[View], stop: int) -> list[View]:
    """Merge neighbours among the first `stop` axes wherever every view allows it."""
    shape = views[0].shape
    merged: list[int] = []
    previous = None
    for axis in (axis for axis in range(stop) if shape[axis] != 1):
        if previous is not None and all(
            view.strides[previous] == view.strides[axis] * shape[axis] for view in views
        ):
            merged[-1] *= shape[axis]
        else:
            merged.append(shape[axis])
        previous = axis
    return [view.split((*merged, *shape[stop:])) for view in views]

"""One kernel under construction: its code, its arguments and its constants."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import attrs
import numpy as np

from qnn.codegen.llvm.text import Function, Index, Pointer, Vec, splat
from qnn.codegen.plan.views import Buffer, View
from qnn.codegen.program import ALIGNMENT
from qnn.codegen.target import Isa
from qnn.dtypes import INT32, Array


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return ceil_div(size, alignment) * alignment


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


@attrs.define(eq=False)
class Kernel:
    """Code that depends only on shapes, and the data that one call of it is given."""

    body: str
    declarations: set[str]
    #: The arguments after the first, which is the constants: each a buffer and a byte offset.
    arguments: list[tuple[Buffer, int]]
    #: Arrays by their byte offset.
    constants: dict[int, Array]
    constant_bytes: int
    scratch_bytes: int
    items: int
    algorithm: str
    operations: int
    #: A rough estimate, which decides whether threads are worth waking.
    cycles: float
    #: Whether it must be called with float results rounding toward zero.
    toward_zero: bool


@attrs.frozen
class Tiling:
    """Equal tiles over one axis. The last one steps back to fit, and redoes some elements."""

    length: int
    tile: int

    @property
    def count(self) -> int:
        return ceil_div(self.length, self.tile)

    def start(self, fn: Function, index: Index) -> Index:
        start = fn.times(index, self.tile)
        return fn.at_most(start, self.length - self.tile) if self.length % self.tile else start

    def starts(self) -> list[int]:
        return [min(index * self.tile, self.length - self.tile) for index in range(self.count)]


@attrs.define
class Status:
    """The word in which kernels report an error, and the messages that its values stand for."""

    view: View = attrs.Factory(lambda: View.dense((), INT32))
    messages: list[str] = attrs.Factory(list)


class Frame:
    def __init__(self, isa: Isa, status: Status) -> None:
        self.isa = isa
        self.fn = Function()
        self.toward_zero = False
        self._status = status
        self._arguments: dict[tuple[Buffer, int], int] = {}
        self._constants: dict[int, Array] = {}
        self._placed: dict[object, Pointer] = {}
        self._constant_bytes = 0
        self._scratch_bytes = 0
        self._items = 1

    def _argument(self, index: int) -> Pointer:
        slot = self.fn.at_entry(f"getelementptr ptr, ptr %args, i32 {index}")
        return Pointer(self.fn.at_entry(f"load ptr, ptr {slot}"))

    def constant(self, data: Array, alignment: int = ALIGNMENT) -> Pointer:
        offset = aligned(self._constant_bytes, alignment)
        self._constants[offset] = data
        self._constant_bytes = offset + data.nbytes
        return self._argument(0).plus(offset)

    def scalar(self, data: Array, lanes: int) -> Vec:
        """A constant in every lane. Most are loaded, so that layers of one shape share code."""
        number = data.item()
        size = abs(number)
        plain = (
            size in (0, 0.5, 1)
            if data.dtype.kind == "f"
            else size & (size - 1) == 0 or size & (size + 1) == 0
        )
        if plain:
            return splat(number, data.dtype, lanes)
        key = (data.dtype, data.tobytes())
        if key not in self._placed:
            self._placed[key] = self.constant(data, data.itemsize)
        return self.fn.load_splat(self._placed[key], data.dtype, lanes)

    def pointer(self, view: View, indices: Sequence[Index] = ()) -> Pointer:
        """The address of an element. Missing indices are 0."""
        width, buffer = view.dtype.itemsize, view.buffer
        if buffer.data is None:
            key = (buffer, view.offset * width)
            pointer = self._argument(self._arguments.setdefault(key, len(self._arguments) + 1))
        else:
            if buffer not in self._placed:
                self._placed[buffer] = self.constant(buffer.data)
            pointer = self._placed[buffer].plus(view.offset * width)
        for index, stride in zip(indices, view.strides, strict=False):
            pointer = self.fn.advance(pointer, index, stride * width)
        return pointer

    def scratch(self, size: int) -> Pointer:
        """Memory that belongs to the running thread."""
        pointer = Pointer("%scratch", self._scratch_bytes)
        self._scratch_bytes += aligned(size)
        return pointer

    def report(self, condition: str, message: str) -> None:
        """Make the model's call fail with `message` if the i1 `condition` holds."""
        messages = self._status.messages
        if message not in messages:
            messages.append(message)
        with self.fn.when(condition):
            code = self.scalar(np.array(messages.index(message) + 1, INT32), 1)
            self.fn.store(self.pointer(self._status.view), code)

    @contextmanager
    def items(self, sizes: Sequence[int]) -> Iterator[list[Index]]:
        """Loop over this thread's share of a grid of work items, and give each one's indices."""
        self._items = math.prod(sizes)
        if self._items == 1:
            yield [0] * len(sizes)
            return
        begin, end = (self.fn.emit(f"zext i32 %{name} to i64") for name in ("begin", "end"))
        with self.fn.loop(end, start=begin) as loop:
            yield self.fn.unravel(loop.index, sizes)

    def finish(self, algorithm: str, operations: int, cycles: float) -> Kernel:
        self.fn.do("ret void")
        return Kernel(
            self.fn.body(),
            self.fn.declarations,
            list(self._arguments),
            self._constants,
            self._constant_bytes,
            self._scratch_bytes,
            self._items,
            algorithm,
            operations,
            cycles,
            self.toward_zero,
        )

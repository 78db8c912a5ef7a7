"""One kernel under construction: its code, and where it finds its data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import attrs

from qnn.codegen.llvm.text import Function, Index, Pointer
from qnn.codegen.plan.views import Slot, View, aligned, ceil_div
from qnn.codegen.program import ALIGNMENT
from qnn.codegen.target import Isa
from qnn.dtypes import Array


@attrs.frozen(eq=False)
class Code:
    """What a kernel plan emits."""

    body: str
    declarations: set[str]
    #: The operands whose addresses it takes, after that of the call's block of parameters.
    arguments: list[int]
    #: What lies at each byte offset of that block: an operand, or an array that the plan implies.
    parameters: dict[int, int | Array]
    parameter_bytes: int
    scratch_bytes: int
    items: int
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

    def __str__(self) -> str:
        return f"{self.length} in tiles of {self.tile}"

    def start(self, fn: Function, index: Index) -> Index:
        start = fn.times(index, self.tile)
        return fn.at_most(start, self.length - self.tile) if self.length % self.tile else start

    def starts(self) -> list[int]:
        return [min(index * self.tile, self.length - self.tile) for index in range(self.count)]


class Frame:
    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.fn = Function(isa.target.pointer_bytes)
        self.toward_zero = False
        self._arguments: dict[int, int] = {}
        self._parameters: dict[int, int | Array] = {}
        self._placed: dict[int, Pointer] = {}
        self._parameter_bytes = 0
        self._scratch_bytes = 0
        self._items = 1

    def _argument(self, index: int) -> Pointer:
        slot = self.fn.at_entry(f"getelementptr ptr, ptr %args, i32 {index}")
        return Pointer(self.fn.at_entry(f"load ptr, ptr {slot}"))

    def _parameter(self, content: int | Array, size: int, alignment: int) -> Pointer:
        offset = aligned(self._parameter_bytes, alignment)
        self._parameters[offset] = content
        self._parameter_bytes = offset + size
        return self._argument(0).plus(offset)

    def constant(self, data: Array) -> Pointer:
        """Constants that follow from the plan alone."""
        return self._parameter(data, data.nbytes, ALIGNMENT if data.ndim else data.itemsize)

    def pointer(self, view: View, indices: Sequence[Index] = ()) -> Pointer:
        """The address of an element. Missing indices are 0."""
        width, slot = view.dtype.itemsize, view.buffer
        assert isinstance(slot, Slot), "a plan holds a view where `Call.of` does not look"
        if not slot.is_parameter:
            base = self._argument(self._arguments.setdefault(slot.place, len(self._arguments) + 1))
        elif slot.place in self._placed:
            base = self._placed[slot.place]
        else:
            alignment = ALIGNMENT if view.shape else width
            base = self._placed[slot.place] = self._parameter(slot.place, slot.size, alignment)
        pointer = base.plus(view.offset * width)
        for index, stride in zip(indices, view.strides, strict=False):
            pointer = self.fn.advance(pointer, index, stride * width)
        return pointer

    def scratch(self, size: int) -> Pointer:
        """Memory that belongs to the running thread."""
        pointer = Pointer("%scratch", self._scratch_bytes)
        self._scratch_bytes += aligned(size)
        return pointer

    @contextmanager
    def items(self, sizes: Sequence[int]) -> Iterator[list[Index]]:
        """Loop over this thread's share of a grid of work items, and give each one's indices."""
        self._items = math.prod(sizes)
        if self._items == 1:
            yield [0] * len(sizes)
            return
        begin, end = self.fn.as_index("%begin"), self.fn.as_index("%end")
        with self.fn.loop(end, start=begin) as loop:
            yield self.fn.unravel(loop.index, sizes)

    def finish(self) -> Code:
        self.fn.do("ret void")
        return Code(
            self.fn.body(),
            self.fn.declarations,
            list(self._arguments),
            self._parameters,
            self._parameter_bytes,
            self._scratch_bytes,
            self._items,
            self.toward_zero,
        )

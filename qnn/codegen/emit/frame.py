"""One kernel under construction: its code, and where it finds its data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import attrs

from qnn.codegen.llvm.sizes import SizeWriter
from qnn.codegen.llvm.text import Index, Pointer
from qnn.codegen.plan.views import Slot, View, aligned
from qnn.codegen.program import ALIGNMENT, RESUMED
from qnn.codegen.target import Isa
from qnn.dtypes import Array
from qnn.ir import Dim, Size, dims
from qnn.ir.dims import Formula


@attrs.frozen(eq=False)
class Code:
    """What a kernel plan emits."""

    body: str
    declarations: set[str]
    #: What it takes after the address of the call's block of parameters: the address of each
    #: operand that is given by its number, and the value of each open size.
    arguments: list[int | Dim]
    #: What lies at each byte offset of that block: an operand, or an array that the plan implies.
    parameters: dict[int, int | Array]
    parameter_bytes: int
    scratch_bytes: Size
    items: Size
    #: Whether it must be called with float results rounding toward zero.
    toward_zero: bool

    @property
    def operands(self) -> list[int]:
        return [each for each in self.arguments if isinstance(each, int)]


class Frame:
    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.fn = isa.function()
        self.fn.size_writer = SizeWriter(self.fn, self._size, hoisted=True)
        self.toward_zero = False
        self._may_resume = not isa.target.small
        self._arguments: dict[int | Dim, int] = {}
        self._parameters: dict[int, int | Array] = {}
        self._placed: dict[int, Pointer] = {}
        self._parameter_bytes = 0
        self._scratch_bytes: Size = 0
        self._items: Size = 1

    def _argument(self, what: int | Dim | None, type_: str = "ptr") -> str:
        """None stands for the block of parameters."""
        at = 0 if what is None else self._arguments.setdefault(what, len(self._arguments) + 1)
        slot = self.fn.at_entry(f"getelementptr ptr, ptr %args, i32 {at}")
        return self.fn.at_entry(f"load {type_}, ptr {slot}")

    def _size(self, factor: str | Formula) -> Index:
        return self._argument(Dim((((factor,), 1),)), self.fn.index_type)

    def _parameter(self, content: int | Array, size: int, alignment: int) -> Pointer:
        offset = aligned(self._parameter_bytes, alignment)
        self._parameters[offset] = content
        self._parameter_bytes = offset + size
        return Pointer(self._argument(None), offset)

    def constant(self, data: Array) -> Pointer:
        """Constants that follow from the plan alone."""
        return self._parameter(data, data.nbytes, ALIGNMENT if data.ndim else data.itemsize)

    def pointer(self, view: View, indices: Sequence[Index] = ()) -> Pointer:
        """The address of an element. Missing indices are 0."""
        width, slot = view.dtype.itemsize, view.buffer
        assert isinstance(slot, Slot), "a plan holds a view where `Call.of` does not look"
        if not slot.is_parameter:
            base = Pointer(self._argument(slot.number))
        elif slot.number in self._placed:
            base = self._placed[slot.number]
        else:
            alignment = ALIGNMENT if view.shape else width
            (size,) = dims.static([slot.size])
            base = self._placed[slot.number] = self._parameter(slot.number, size, alignment)
        pointer = base.plus(view.offset * width)
        for index, stride in zip(indices, view.strides, strict=False):
            pointer = self.fn.advance(pointer, index, stride * width)
        return pointer

    def scratch(self, size: Size) -> Pointer:
        """Memory that belongs to the running thread."""
        pointer = Pointer("%scratch", self._scratch_bytes)
        self._scratch_bytes += aligned(size)
        return pointer

    @contextmanager
    def items(self, sizes: Sequence[Size]) -> Iterator[list[Index]]:
        """Loop over this thread's share of a grid of work items, and give each one's indices.

        If open sizes leave no item, the kernel is not called.
        """
        self._items = dims.product(sizes)
        if self._items == 1:
            yield [0] * len(sizes)
            return
        begin, end = self._share()
        with self.fn.loop(end, start=begin) as loop:
            yield self.fn.unravel(loop.index, sizes)

    def _share(self) -> tuple[Index, Index]:
        begin = self.fn.pure(f"and i32 %begin, {RESUMED - 1}") if self._may_resume else "%begin"
        return self.fn.as_index(begin), self.fn.as_index("%end")

    def starts_afresh(self, item: Index) -> str:
        """Whether scratch memory lacks what the work item before this one left there."""
        return self.fn.pure(f"icmp eq i32 {self.fn.as_word(item)}, %begin")

    @contextmanager
    def runs(self, sizes: Sequence[Size], last: int) -> Iterator[tuple[list[Index], Index, Index]]:
        """Like `items` with one more axis, of which this gives the thread's range.

        So neighbouring items that fall to one thread can share their preparation.
        """
        fn, self._items = self.fn, dims.product([*sizes, last])
        begin, end = self._share()
        stop = fn.quotient(fn.add(end, last - 1), last)
        with fn.loop(stop, start=fn.quotient(begin, last)) as loop:
            first = fn.times(loop.index, last)
            start = fn.subtract(begin, fn.at_most(begin, first))
            yield fn.unravel(loop.index, sizes), start, fn.at_most(fn.subtract(end, first), last)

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

"""The order of the work in a chunked product.

A strip of pixels lays one chunk of its terms out, and each group of filters then meets it. Totals
wait in scratch memory, and after the last chunk each group goes through the epilogue.
"""

from __future__ import annotations

import abc
import functools

import attrs

from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.tiling import Tiling
from qnn.codegen.kernel.product import Product, product_of
from qnn.codegen.llvm.text import Index, Pointer, Vec
from qnn.codegen.plan.call import Call, Copies, KernelPlan
from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.views import View, aligned, ceil_div
from qnn.dtypes import FLOAT32
from qnn.ir import Size, dims

#: Totals are added up one chunk after another, which keeps their digits for this many.
MOST_CHUNKS = 128
#: The most filters whose totals wait at once.
_SWEEP = 1024


def float_product(task: Task, copies: Copies) -> tuple[Product, View] | None:
    """If all of its pixels share constant weights, also those, as (*taps, run, filters)."""
    if not task.operands or task.operands[0].dtype != FLOAT32:
        return None
    if (product := product_of(task, copies)) is None or (w := product.shared_weights()) is None:
        return None
    return product, w


@attrs.frozen
class Chunked(KernelPlan):
    takes_open_sizes = True

    #: As in `Product`.
    x: View
    taps: tuple[tuple[Size, Size], ...]
    epilogue: Epilogue
    #: Of the terms at one tap, and of the filters.
    chunks: Tiling[int]
    groups: Tiling[int]

    @property
    def chunk_count(self) -> int:
        return dims.static([dims.product(count for count, _ in self.taps)])[0] * self.chunks.count

    def calls(self, product: Product, cycles: float) -> list[Call]:
        return [Call.of(self, 2 * dims.product(self.x.shape) * product.terms, cycles)]


class Walk(abc.ABC):
    """A strip has `most` pixels at most, and room for whole `tile`s of them."""

    def __init__(self, frame: Frame, plan: Chunked, most: int, tile: int) -> None:
        self.frame, self.fn, self.lanes, self._plan = frame, frame.fn, frame.isa.lanes, plan
        self.axes, self.waits = plan.x.shape[:-1], plan.chunk_count > 1
        pixels = dims.product(self.axes)
        self._strips = ceil_div(pixels, most)
        self._strip = aligned(ceil_div(pixels, dims.maximum(self._strips, 1)), tile)
        self.capacity = self._strip if isinstance(self._strip, int) else most

    @abc.abstractmethod
    def lay_out(self, chunk: Index) -> None: ...

    @abc.abstractmethod
    def multiply(self, chunk: Index, group: Index, totals: Pointer) -> None: ...

    @abc.abstractmethod
    def finish(self, filter_: Index, totals: Pointer) -> None: ...

    def emit(self) -> None:
        fn, groups = self.fn, self._plan.groups
        sweeps = ceil_div(groups.length, _SWEEP) if self.waits else 1
        sweep = ceil_div(groups.count, sweeps)
        group_bytes = 4 * self.capacity * aligned(groups.tile, 2 * self.lanes)
        scratch = self.frame.scratch(group_bytes * (sweep if self.waits else 1))
        with self.frame.runs([self._strips, sweeps], sweep) as (item, begin, end):
            self._first, first_group = fn.times(item[0], self._strip), fn.times(item[1], sweep)
            #: The pixels of this strip.
            self.count = fn.at_most(fn.subtract(dims.product(self.axes), self._first), self._strip)
            end = fn.at_most(end, fn.subtract(groups.count, first_group))
            with fn.loop(self._plan.chunk_count) as chunk:
                self.lay_out(chunk.index)
                with fn.loop_if_any(end, (), begin) as loop:
                    group = fn.add(first_group, loop.index)
                    totals = fn.advance(scratch, loop.index, group_bytes * self.waits)
                    self.multiply(chunk.index, group, totals)
                    with fn.when(self.is_last(chunk.index)):
                        self.finish(groups.start(fn, group), totals)

    def is_last(self, chunk: Index) -> str:
        return self.fn.compare_indices("eq", chunk, self._plan.chunk_count - 1)

    def pixel(self, index: Index) -> list[Index]:
        """Past the end of the strip, its last pixel repeats."""
        fn = self.fn
        return fn.unravel(fn.add(self._first, fn.at_most(index, fn.add(self.count, -1))), self.axes)

    def terms(self, pixel: Index, chunk: Index) -> Pointer:
        fn, plan = self.fn, self._plan
        *taps, piece = fn.unravel(chunk, [*(count for count, _ in plan.taps), plan.chunks.count])
        moves = map(fn.times, taps, (stride for _, stride in plan.taps))
        offset = functools.reduce(fn.add, moves, plan.chunks.start(fn, piece))
        return fn.advance(self.frame.pointer(plan.x, self.pixel(pixel)), offset, 4)

    def add_to_totals(self, chunk: Index, place: Pointer, sums: list[Vec]) -> None:
        fn, places = self.fn, [place.plus(4 * self.lanes * at) for at in range(len(sums))]
        with fn.when(fn.compare_indices("eq", chunk, 0)):
            for at, each in zip(places, sums, strict=True):
                fn.store(at, each)
        if self.waits:
            with fn.when(fn.compare_indices("ne", chunk, 0)):
                for at, each in zip(places, sums, strict=True):
                    fn.store(at, fn.binary("fadd", fn.load(at, FLOAT32, self.lanes, False), each))

"""Large products by Winograd's inner product, which trades multiplications for additions.

    x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1

The last two products are summed once for each pixel and once for each filter. That pays on a CPU
whose adders would otherwise idle beside its multipliers. An addition loses the digits of its
smaller operand, so both sides are first scaled to about 1, by powers of two.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import attrs

from qnn.codegen.emit.access import Point, row_points
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.summation import Level, Summation
from qnn.codegen.emit.tiling import Tiling
from qnn.codegen.kernel import gemm_cost
from qnn.codegen.kernel.chunked import paired_pixels, paired_weights
from qnn.codegen.kernel.chunked.paired_pixels import SCALE, SPAN
from qnn.codegen.kernel.chunked.walk import MOST_CHUNKS, Chunked, Walk, float_product
from qnn.codegen.llvm.text import Index, Pointer, Vec
from qnn.codegen.plan.call import Candidate, Copies
from qnn.codegen.plan.packing import Packing
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import View, aligned, ceil_div
from qnn.codegen.program import ALIGNMENT
from qnn.codegen.target import DotStep
from qnn.dtypes import FLOAT32
from qnn.ir import dims

#: With a pair of terms and their weights, this tile takes 16 registers.
_PIXELS, _VECTORS = 5, 2
#: The lengths that a chunk may have, best first. A block's weights stay in the first-level cache.
_CHUNKS = range(256, 64, -paired_pixels.LANES)
#: The most blocks of filters in a group.
_BLOCKS = 4
#: A strip's terms stay in the second-level cache.
_STRIP_BYTES = 200 << 10
#: How many pixels ahead the terms are fetched, and what each tile fetches of the next weights.
_AHEAD, _FETCHED_BYTES = 2, 16 * ALIGNMENT
#: Cycles of overhead, estimated for Zen 3.
_PER_TILE, _PER_PIXEL, _PER_TERM, _PER_VECTOR = 50, 60, 0.6, 1.5


@attrs.frozen
class PairedGemm(Chunked):
    step: DotStep
    w: View
    term_scales: View
    filter_scales: View

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        isa, copies = task.isa, Copies()
        if (step := isa.paired_step) is None or (found := float_product(task, copies)) is None:
            return
        product, w = found
        shape, width = product.shape, _VECTORS * isa.lanes
        terms, needed = shape.taps * shape.run, ceil_div(shape.filters, width)
        chunk = next((length for length in _CHUNKS if shape.run % length == 0), 0)
        if terms > MOST_CHUNKS * chunk:
            return
        blocks = min(range(_BLOCKS, 0, -1), key=lambda count: aligned(needed, count))
        pixels = typical(dims.product(product.x.shape[:-1]))
        cycles = pixels * _cycles(
            step, max(pixels, shape.width), terms, chunk, aligned(needed, blocks)
        )
        plain = product.cycles(shape.tiles(isa, product.step, 0)[0])
        if cycles >= plain or not paired_weights.keep_digits(w.array()):
            return
        groups = Tiling(shape.filters, min(shape.filters, blocks * width))
        scaled = Packing(paired_weights.scaled, w)
        packed = Packing(paired_weights.packed, scaled, (groups, chunk, isa.lanes))
        plan = cls(
            product.x,
            product.taps,
            product.epilogue,
            Tiling(shape.run, chunk),
            groups,
            step,
            packed.view((terms // chunk, groups.count, blocks, 1 + chunk, width), FLOAT32),
            Packing(paired_weights.term_scales, scaled).view((terms,), FLOAT32),
            Packing(paired_weights.filter_scales, scaled).view((shape.filters,), FLOAT32),
        )
        cost = gemm_cost.with_cold_weights(isa, cycles, 4 * terms * shape.filters)
        yield Candidate(cost, functools.partial(plan.calls, product, cycles), copies)

    @property
    def algorithm(self) -> str:
        return f"paired float32 {_PIXELS}x{self.groups.tile}"

    def emit(self, frame: Frame) -> None:
        _Walk(frame, self).emit()


def _cycles(step: DotStep, pixels: int, terms: int, chunk: int, blocks: int) -> float:
    """For each pixel."""
    each = blocks * (chunk * step.cost + _PER_TILE / _PIXELS) + _PER_PIXEL + _PER_TERM * chunk
    each = terms // chunk * each + blocks * _VECTORS * _PER_VECTOR
    return each * aligned(pixels, _PIXELS) / pixels


class _Walk(Walk):
    """Totals are shaped (block, pixel, filter)."""

    def __init__(self, frame: Frame, plan: PairedGemm) -> None:
        self.plan, self.length = plan, plan.chunks.tile
        self.tile_bytes = 4 * _PIXELS * (self.length + SPAN)
        super().__init__(frame, plan, _STRIP_BYTES // self.tile_bytes * _PIXELS, _PIXELS)
        self.blocks, _, self.width = dims.static(plan.w.shape[2:])
        self.block_bytes = 4 * self.capacity * self.width
        self.tiles = frame.scratch(self.capacity // _PIXELS * self.tile_bytes)

    def _tile_count(self) -> Index:
        return self.fn.quotient(self.fn.add(self.count, _PIXELS - 1), _PIXELS)

    def lay_out(self, chunk: Index) -> None:
        fn = self.fn
        scales = self.frame.pointer(self.plan.term_scales, [fn.times(chunk, self.length)])
        with fn.loop(self._tile_count()) as tile, fn.loop(_PIXELS) as member:
            pixel = fn.add(fn.times(tile.index, _PIXELS), member.index)
            x, ahead = self.terms(pixel, chunk), self.terms(fn.add(pixel, _AHEAD), chunk)
            for line in range(0, 4 * self.length, ALIGNMENT):
                fn.prefetch(ahead.plus(line))
            result = fn.advance(self.tiles, tile.index, self.tile_bytes)
            result = fn.advance(result, member.index, 4 * SPAN)
            paired_pixels.lay_out(fn, x, scales, self.length, result, 4 * _PIXELS)

    def multiply(self, chunk: Index, group: Index, totals: Pointer) -> None:
        fn, size = self.fn, 4 * (1 + self.length) * self.width
        with fn.loop(self.blocks) as block, fn.loop(self._tile_count()) as tile:
            w = self.frame.pointer(self.plan.w, [chunk, group, block.index])
            with fn.when(fn.compare_indices("slt", tile.index, ceil_div(size, _FETCHED_BYTES))):
                for line in range(size, size + _FETCHED_BYTES, ALIGNMENT):
                    fn.prefetch(fn.advance(w, tile.index, _FETCHED_BYTES).plus(line))
            pixel = fn.times(tile.index, _PIXELS)
            with fn.when(self.is_last(chunk)):
                filter_ = self.plan.groups.start(fn, group)
                self._fetch_results(pixel, fn.add(filter_, fn.times(block.index, self.width)))
            own = fn.advance(totals, block.index, self.block_bytes)
            own = fn.advance(own, pixel, 4 * self.width)
            for line in range(0, 4 * _PIXELS * self.width * self.waits, ALIGNMENT):
                fn.prefetch(own.plus(line))
            x = fn.advance(self.tiles, tile.index, self.tile_bytes)
            self.add_to_totals(chunk, own, self._sums(x, w))

    def _fetch_results(self, first: Index, filter_: Index) -> None:
        """The epilogue has no products left to hide its waiting behind."""
        with self.fn.loop(_PIXELS) as loop:
            indices = [*self.pixel(self.fn.add(first, loop.index)), filter_]
            for view in self.plan.epilogue.views:
                if any(stride != 0 for stride in view.strides[:-1]):
                    self.fn.prefetch(self.frame.pointer(view, indices))

    def _sums(self, x: Pointer, w: Pointer) -> list[Vec]:
        fn, lanes = self.fn, self.lanes
        distances = [4 * SPAN * pixel for pixel in range(_PIXELS)]
        members = [(distance, vector) for distance in distances for vector in range(_VECTORS)]

        def after_terms(distance: int, entry: int) -> Vec:
            place = x.plus(4 * _PIXELS * self.length + distance + 4 * entry)
            return fn.load_splat(place, FLOAT32, lanes, fixed=False)

        starts = [fn.load(w.plus(4 * lanes * vector), FLOAT32, lanes) for vector in range(_VECTORS)]
        sums = [fn.binary("fsub", starts[at], after_terms(by, at)) for by, at in members]
        level = Level(self.length, 4 * _PIXELS, 4 * self.width)
        summation = Summation(fn, self.plan.step, distances, [level], FLOAT32, fixed=False)
        pairs = zip(members, summation.run(x, w.plus(level.w), sums), strict=True)
        return [fn.binary("fmul", each, after_terms(by, SCALE)) for (by, _), each in pairs]

    def finish(self, filter_: Index, totals: Pointer) -> None:
        fn, plan, lanes = self.fn, self.plan, self.lanes
        pieces = row_points(plan.groups.tile, lanes)
        points = [Point((*[0] * len(self.axes), start), valid) for start, valid in pieces]
        scales = self.frame.pointer(plan.filter_scales, [filter_])
        with fn.loop(self.count) as loop:
            row, found = fn.advance(totals, loop.index, 4 * self.width), []
            for start, _ in pieces:
                block, within = divmod(start, self.width)
                place = row.plus(block * self.block_bytes + 4 * within)
                scale = fn.load(scales.plus(4 * start), FLOAT32, lanes)
                found.append(fn.binary("fmul", fn.load(place, FLOAT32, lanes, False), scale))
            cursor = Cursor(self.frame, plan.epilogue, [*self.pixel(loop.index), filter_])
            cursor.finish_from_zero(points, found)

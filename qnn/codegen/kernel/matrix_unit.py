"""The matrix kernel on AMX.

A tile is up to two strips of 16 pixels by two vectors of filters. Its sums go through scratch
memory to the vector registers, where the epilogue runs.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import attrs

from qnn.codegen.emit.access import Point, row_points
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.summation import Level
from qnn.codegen.emit.tiling import Tiling
from qnn.codegen.kernel import gemm_cost
from qnn.codegen.kernel.grid import Grid
from qnn.codegen.kernel.product import Product, product_of
from qnn.codegen.llvm.text import Index, Pointer
from qnn.codegen.plan.call import Call, Candidate, Copies, KernelPlan
from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.views import View, aligned, ceil_div
from qnn.codegen.target import Isa, amx
from qnn.dtypes import INT8, INT32
from qnn.ir import dims

#: A product takes a cycle for each row, but hardly less than this.
_LEAST_CYCLES = 10
_TILE_OVERHEAD = 100
#: Pixels that go through the epilogue together.
_TOGETHER = 4


def _depth(run: int) -> int:
    """The bytes of a run that one product takes: equal parts, none far past the run's end."""
    even = aligned(ceil_div(run, ceil_div(run, amx.ROW_BYTES)), 4)
    return even if aligned(run, even) - run <= amx.ROW_BYTES else amx.ROW_BYTES


def tiles(shape: gemm_cost.Shape, tail: float) -> list[gemm_cost.Tile]:
    """A tile has two rows of one strip each, or one row of one strip or two."""
    height, width, filters, taps, run = shape
    vectors = min(ceil_div(filters, amx.LANES), 2)
    steps, blocks = taps * ceil_div(run, _depth(run)), ceil_div(filters, vectors * amx.LANES)
    found = []
    for rows, strips in ((1, 1), (1, 2), (2, 1)):
        length = min(ceil_div(width, ceil_div(width, strips * amx.ROWS) * strips), width // strips)
        if length and rows <= height:
            registers = rows * strips * vectors
            # Loads keep up with four products a step, but not with fewer.
            step = max(length, _LEAST_CYCLES) * max(registers, rows * strips + vectors)
            each = steps * step + registers * length * (tail + 3) / 2 + _TILE_OVERHEAD
            count = blocks * ceil_div(height, rows) * ceil_div(width, strips * length)
            found.append(gemm_cost.Tile(each * count, rows, strips * length, vectors))
    return sorted(found)


@attrs.frozen
class MatrixUnitGemm(KernelPlan):
    takes_open_sizes = True

    grid: Grid
    #: The bytes of a run that one product takes.
    depth: int
    levels: tuple[Level, ...]
    x: View
    w: View
    epilogue: Epilogue

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        copies = Copies()
        if not task.isa.matrix_unit or (product := product_of(task, copies)) is None:
            return
        w = product.constant_weights()
        if w is None or not dims.is_static(product.x.strides[-2:]):
            return
        inside = product.x.may_overread or product.run % _depth(product.shape.run) == 0
        if w.dtype == product.step.w == INT8 and inside:
            for tile in tiles(product.shape, product.epilogue.cost):
                build = functools.partial(cls._calls, product, tile, task.isa)
                yield Candidate(product.cost(tile, task.isa), build, copies)

    @classmethod
    def _calls(cls, product: Product, tile: gemm_cost.Tile, isa: Isa) -> list[Call]:
        blocks, depth = product.blocks(tile, amx.LANES), _depth(product.shape.run)
        width, inner = aligned(blocks.tile, amx.LANES), slice(product.axes + 1, None)
        packing, shape = product.packing(blocks, width, 4, aligned(product.run, depth) // 4, INT8)
        w = product.over_pixels(packing.view(shape, INT8))
        taps = [Level(*tap, at) for tap, at in zip(product.taps, w.strides[inner], strict=False)]
        levels = (*taps, Level(ceil_div(product.run, depth), depth, depth * width))
        return [
            product.call(cls(grid, depth, levels, product.x, w, product.epilogue), tile, when)
            for grid, when in Grid.cases(isa, product, tile, blocks, math.prod(shape[inner]))
        ]

    @property
    def algorithm(self) -> str:
        return f"gemm amx {self.grid.tile}"

    def emit(self, frame: Frame) -> None:
        _Emitter(frame, self).emit()


class _Emitter:
    def __init__(self, frame: Frame, plan: MatrixUnitGemm) -> None:
        self.frame, self.fn, self.plan = frame, frame.fn, plan
        self.rows, self.columns = plan.grid.rows.tile, plan.grid.columns.tile
        self.blocks, self.width = plan.grid.blocks, aligned(plan.grid.blocks.tile, amx.LANES)
        across = 1 if self.columns <= amx.ROWS else 2
        self.length = self.columns // across
        self.strips = [(r, c * self.length) for r in range(self.rows) for c in range(across)]
        assert frame.isa.matrix_unit is not None
        self.unit = frame.isa.matrix_unit(frame.fn, self.length, plan.depth)
        self.sums = frame.scratch(self.rows * self.columns * self.width * 4)

    def emit(self) -> None:
        self.unit.begin(self.frame.constant(self.unit.configuration()))
        with self.plan.grid.each_tile(self.frame) as (pixel, block, _):
            self._tile(pixel, block)
        self.unit.end()

    def _tile(self, pixel: list[Index], block: Index) -> None:
        frame, vectors = self.frame, self.width // amx.LANES
        registers = list(itertools.product(range(len(self.strips)), range(vectors)))
        for strip, vector in registers:
            self.unit.zero(amx.SUMS + 2 * strip + vector)
        x, w = frame.pointer(self.plan.x, pixel), frame.pointer(self.plan.w, [*pixel, block])
        self._sum(self.plan.levels, x, w, registers)
        for strip, vector in registers:
            place = self.sums.plus(4 * (strip * self.length * self.width + vector * amx.LANES))
            self.unit.store(amx.SUMS + 2 * strip + vector, place, 4 * self.width)
        self._epilogue(pixel, block)

    def _sum(
        self, levels: Sequence[Level], x: Pointer, w: Pointer, registers: list[tuple[int, int]]
    ) -> None:
        fn, unit = self.fn, self.unit
        if levels:
            with fn.loop(levels[0].trips) as loop:
                x, w = (
                    fn.advance(x, loop.index, levels[0].x),
                    fn.advance(w, loop.index, levels[0].w),
                )
                self._sum(levels[1:], x, w, registers)
            return
        down, (across,) = self.plan.x.strides[-3], dims.static(self.plan.x.strides[-2:-1])
        for strip, vector in registers:
            row, column = self.strips[strip]
            if vector == 0:
                unit.load(amx.PIXELS + strip, x.plus(row * down + column * across), across)
            if strip == 0:
                unit.load(amx.WEIGHTS + vector, w.plus(vector * amx.ROW_BYTES), 4 * self.width)
            unit.multiply(amx.SUMS + 2 * strip + vector, amx.PIXELS + strip, amx.WEIGHTS + vector)

    def _epilogue(self, pixel: list[Index], block: Index) -> None:
        fn, (*outer, top, left) = self.fn, pixel
        groups = Tiling(self.columns, min(self.columns, _TOGETHER))
        pieces = row_points(self.blocks.tile, amx.LANES)
        places = list(itertools.product(range(groups.tile), pieces))
        points = [Point((*[0] * (len(outer) + 1), c, start), count) for c, (start, count) in places]
        with fn.loop(self.rows) as row, fn.loop(groups.count) as group:
            column = groups.start(fn, group.index)
            at = fn.advance(self.sums, row.index, 4 * self.columns * self.width)
            at = fn.advance(at, column, 4 * self.width)
            indices = [fn.add(top, row.index), fn.add(left, column), self.blocks.start(fn, block)]
            sums = [at.plus(4 * (c * self.width + start)) for c, (start, _) in places]
            Cursor(self.frame, self.plan.epilogue, [*outer, *indices]).finish_from_zero(
                points, [fn.load(place, INT32, amx.LANES, False) for place in sums]
            )

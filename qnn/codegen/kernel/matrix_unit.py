"""The matrix kernel on AMX.

A tile is up to two strips of 16 pixels by two vectors of filters. Its sums go through scratch
memory to the vector registers, where the epilogue runs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from qnn.codegen.emit.access import Point, row_points
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame, Kernel, Tiling, aligned, ceil_div
from qnn.codegen.emit.summation import Level, pack_weights
from qnn.codegen.kernel import gemm_cost
from qnn.codegen.kernel.gemm import Tiled
from qnn.codegen.kernel.product import Product
from qnn.codegen.llvm.text import Index, Pointer
from qnn.codegen.plan.views import View
from qnn.codegen.target import amx
from qnn.dtypes import INT8, INT32

#: A product takes a cycle for each row, but hardly less than this.
_LEAST_CYCLES = 10
_TILE_OVERHEAD = 100
#: Pixels that go through the epilogue together.
_TOGETHER = 4


def _depth(run: int) -> int:
    """The bytes of a run that one product takes: equal parts, none far past the run's end."""
    even = aligned(ceil_div(run, ceil_div(run, amx.ROW_BYTES)), 4)
    return even if aligned(run, even) - run <= amx.ROW_BYTES else amx.ROW_BYTES


def choose_tile(
    height: int, width: int, filters: int, taps: int, run: int, tail: float
) -> gemm_cost.Tile:
    """The tile has two rows of one strip each, or one row of one strip or two."""
    vectors = min(ceil_div(filters, amx.LANES), 2)
    steps, blocks = taps * ceil_div(run, _depth(run)), ceil_div(filters, vectors * amx.LANES)
    tiles = []
    for rows, strips in ((1, 1), (1, 2), (2, 1)):
        length = min(ceil_div(width, ceil_div(width, strips * amx.ROWS) * strips), width // strips)
        if length and rows <= height:
            registers = rows * strips * vectors
            # Loads keep up with four products a step, but not with fewer.
            step = max(length, _LEAST_CYCLES) * max(registers, rows * strips + vectors)
            each = steps * step + registers * length * (tail + 3) / 2 + _TILE_OVERHEAD
            count = blocks * ceil_div(height, rows) * ceil_div(width, strips * length)
            tiles.append(gemm_cost.Tile(each * count, rows, strips * length, vectors))
    return min(tiles)


def tile_for(product: Product) -> gemm_cost.Tile | None:
    """The best tile, if the unit can take this product."""
    w = product.constant_weights()
    inside = product.x.may_overread or product.run % _depth(product.run) == 0
    if w is None or w.dtype != INT8 or not inside:
        return None
    *_, height, width, filters = product.epilogue.shape
    taps = product.terms // product.run
    return choose_tile(height, width, filters, taps, product.run, product.epilogue.cost)


class MatrixUnitGemm(Tiled):
    def __init__(self, frame: Frame, product: Product, tile: gemm_cost.Tile) -> None:
        super().__init__(frame, product, tile)
        across = 1 if tile.columns <= amx.ROWS else 2
        self.length, depth = tile.columns // across, _depth(product.run)
        self.strips = [(r, c * self.length) for r in range(tile.rows) for c in range(across)]
        assert frame.isa.matrix_unit is not None
        self.unit = frame.isa.matrix_unit(frame.fn, self.length, depth)
        data = product.constant_weights()
        assert data is not None
        packed = pack_weights(data, self.blocks, self.width, 4, aligned(product.run, depth) // 4)
        self.w: View = self.over_pixels(packed)
        self.block_bytes = math.prod(self.w.shape[product.axes + 1 :])
        strides = self.w.strides[product.axes + 1 :]
        self.levels = [Level(*tap, w) for tap, w in zip(product.taps, strides, strict=False)]
        self.levels.append(Level(ceil_div(product.run, depth), depth, depth * self.width))
        self.sums = frame.scratch(tile.rows * tile.columns * self.width * 4)

    def emit(self) -> Kernel:
        self.unit.begin(self.frame.constant(self.unit.configuration()))
        self.each_tile(self.block_bytes, self._tile)
        self.unit.end()
        return self.finish("amx")

    def _tile(self, pixel: list[Index], block: Index, member: Index, share: int) -> None:
        frame, vectors = self.frame, self.width // amx.LANES
        registers = list(itertools.product(range(len(self.strips)), range(vectors)))
        for strip, vector in registers:
            self.unit.zero(amx.SUMS + 2 * strip + vector)
        x, w = frame.pointer(self.product.x, pixel), frame.pointer(self.w, [*pixel, block])
        self._sum(self.levels, x, w, registers)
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
        down, across = self.product.x.strides[-3:-1]
        for strip, vector in registers:
            row, column = self.strips[strip]
            if vector == 0:
                unit.load(amx.PIXELS + strip, x.plus(row * down + column * across), across)
            if strip == 0:
                unit.load(amx.WEIGHTS + vector, w.plus(vector * amx.ROW_BYTES), 4 * self.width)
            unit.multiply(amx.SUMS + 2 * strip + vector, amx.PIXELS + strip, amx.WEIGHTS + vector)

    def _epilogue(self, pixel: list[Index], block: Index) -> None:
        fn, tile, (*outer, top, left) = self.fn, self.tile, pixel
        groups = Tiling(tile.columns, min(tile.columns, _TOGETHER))
        pieces = row_points(self.blocks.tile, amx.LANES)
        places = list(itertools.product(range(groups.tile), pieces))
        points = [Point((*[0] * (len(outer) + 1), c, start), count) for c, (start, count) in places]
        with fn.loop(tile.rows) as row, fn.loop(groups.count) as group:
            column = groups.start(fn, group.index)
            at = fn.advance(self.sums, row.index, 4 * tile.columns * self.width)
            at = fn.advance(at, column, 4 * self.width)
            indices = [fn.add(top, row.index), fn.add(left, column), self.blocks.start(fn, block)]
            sums = [at.plus(4 * (c * self.width + start)) for c, (start, _) in places]
            Cursor(self.frame, self.product.epilogue, [*outer, *indices]).finish_from_zero(
                points, [fn.load(place, INT32, amx.LANES, False) for place in sums]
            )

"""The Winograd kernel, for 8-bit and float convolutions with three taps.

The image is cut into tiles. Each is transformed into values at several positions, each
position is one small matrix product, and the sums are transformed back into the tile's outputs.
A few tiles go through all three stages at a time, in scratch memory. Where the weights are too
large to stream for every few tiles, a first kernel transforms the whole input.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from qnn.codegen.emit.access import Point, row_points
from qnn.codegen.emit.arithmetic import widen
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame, Kernel, Tiling, aligned, ceil_div
from qnn.codegen.emit.summation import Level, Prefetch, Summation, pack_weights
from qnn.codegen.kernel import gemm_cost
from qnn.codegen.kernel.product import Copy
from qnn.codegen.kernel.winograd_cost import Plan
from qnn.codegen.kernel.winograd_forms import Transform
from qnn.codegen.llvm.text import Function, Index, Pointer, Vec, splat
from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.views import View
from qnn.codegen.program import ALIGNMENT
from qnn.dtypes import INT32, UINT8, Array, DType

#: The transformed input that meets one block of filters before the next block has its turn.
_CHUNK_BYTES = gemm_cost.SECOND_LEVEL_BYTES * 5 // 16


@attrs.frozen
class _Term:
    """A vector with Python's operators, for the transforms to work on."""

    fn: Function
    vector: Vec

    def __add__(self, other: _Term) -> _Term:
        return _Term(self.fn, self.fn.arithmetic("add", self.vector, other.vector))

    def __sub__(self, other: _Term) -> _Term:
        return _Term(self.fn, self.fn.arithmetic("sub", self.vector, other.vector))

    def __lshift__(self, bits: int) -> _Term:
        return _Term(self.fn, self.fn.binary("shl", self.vector, bits))


def _apply(fn: Function, transform: Transform, vectors: Sequence[Vec]) -> list[Vec]:
    return [term.vector for term in transform([_Term(fn, vector) for vector in vectors])]


def _load_column(
    fn: Function, at: Pointer, stride: int, count: int, dtype: DType, lanes: int
) -> list[Vec]:
    return [fn.load(at.plus(index * stride), dtype, lanes, False) for index in range(count)]


def _store_column(fn: Function, at: Pointer, stride: int, vectors: Sequence[Vec]) -> None:
    for index, vector in enumerate(vectors):
        fn.store(at.plus(index * stride), vector)


def _unaliased(size: int) -> int:
    """A stride of at least `size` bytes whose multiples spread over the cache's sets."""
    return (ceil_div(size, ALIGNMENT) | 1) * ALIGNMENT


def emit_winograd(
    new_frame: Callable[[], Frame],
    epilogue: Epilogue,
    plan: Plan,
    x: View,
    w: Array,
    copy: Copy,
) -> list[Kernel]:
    x = x if x.has_dense_rows and x.may_overread else copy(x)
    frame = new_frame()
    layer = _Winograd(frame, epilogue, plan, x, w)
    if not plan.staged:
        return [layer.emit(None)]
    spread = View.dense((plan.positions * layer.position_bytes,), UINT8)
    first = new_frame()
    with first.items([plan.tiles]) as (tile,):
        layer.spread(first, tile, first.fn.advance(first.pointer(spread), tile, layer.tile_bytes))
    return [
        first.finish("winograd input", 0, spread.shape[0] / layer.vector_bytes * 2),
        layer.emit(spread),
    ]


class _Winograd:
    def __init__(self, frame: Frame, epilogue: Epilogue, plan: Plan, x: View, w: Array) -> None:
        self.frame, self.fn, self.epilogue, self.plan = frame, frame.fn, epilogue, plan
        self.x, self.w, self.lanes = x, w, frame.isa.lanes
        self.step = step = plan.step
        batch, height, width, filters = epilogue.shape
        self.rows = Tiling(height, plan.down.outputs)
        self.columns = Tiling(width, plan.across.outputs)
        self.grid = [batch, self.rows.count, self.columns.count]
        self.blocks = Tiling(filters, min(filters, plan.tile.vectors * self.lanes))
        self.block_width = aligned(self.blocks.tile, self.lanes)
        #: The lanes of the input's transform.
        self.words = self.lanes * (4 // step.x.itemsize if x.shape[3] > self.lanes else 1)
        self.vector_bytes = self.words * step.x.itemsize
        self.tile_bytes = ceil_div(x.shape[3], self.words) * self.vector_bytes
        group = plan.tile.columns
        groups = ceil_div(plan.tiles, group)
        fit = max(_CHUNK_BYTES // (plan.positions * self.tile_bytes * group), 2)
        together = ceil_div(groups, ceil_div(groups, fit)) if plan.staged else 1
        self.chunks = Tiling(plan.tiles, min(together * group, plan.tiles))
        self.groups = Tiling(self.chunks.tile, group)
        #: From one position to the next, in the transformed input and in the sums.
        held = plan.tiles if plan.staged else self.chunks.tile
        self.position_bytes = _unaliased(held * self.tile_bytes)
        self.sum_bytes = _unaliased(self.chunks.tile * self.block_width * 4)

    def emit(self, spread: View | None) -> Kernel:
        fn, frame, plan = self.fn, self.frame, self.plan
        packed = pack_weights(
            plan.transformed(self.w), self.blocks, self.block_width, self.step.depth
        )
        weights, sums = View.packed(packed), frame.scratch(plan.positions * self.sum_bytes)

        def finish_block(first: Index, block: Index, source: Pointer) -> None:
            self._multiply(source, weights, block, sums)
            self._collect(first, block, sums)

        if spread is not None:
            with frame.items([self.chunks.count, self.blocks.count]) as (chunk, block):
                first = self.chunks.start(fn, chunk)
                finish_block(
                    first, block, fn.advance(frame.pointer(spread), first, self.tile_bytes)
                )
        else:
            source = frame.scratch(plan.positions * self.position_bytes)
            with frame.items([self.chunks.count]) as (chunk,):
                first = self.chunks.start(fn, chunk)
                with fn.loop(self.chunks.tile) as tile:
                    place = fn.advance(source, tile.index, self.tile_bytes)
                    self.spread(frame, fn.add(first, tile.index), place)
                with fn.loop(self.blocks.count) as loop:
                    finish_block(first, loop.index, source)
        name = f"winograd F({plan.down.outputs}x{plan.across.outputs})"
        name += f" {self.groups.tile}x{self.blocks.tile}"
        operations = 2 * math.prod(self.epilogue.shape) * self.w[0].size
        return frame.finish(name, operations, plan.cycles)

    def _corner(self, fn: Function, tile: Index) -> tuple[Index, Index, Index]:
        """The image, row and column of a tile's first output."""
        image, row, column = fn.unravel(tile, self.grid)
        return image, self.rows.start(fn, row), self.columns.start(fn, column)

    def spread(self, frame: Frame, tile: Index, result: Pointer) -> None:
        """Transform one tile of the input: down its columns, then along its rows in place."""
        fn, x, down, across = frame.fn, self.x, self.plan.down, self.plan.across
        image, top, left = self._corner(fn, tile)
        corner = frame.pointer(
            x, [image, fn.times(top, down.stride), fn.times(left, across.stride)]
        )
        vectors, step = self.tile_bytes // self.vector_bytes, self.position_bytes
        _, row_bytes, pixel_bytes, _ = (stride * x.dtype.itemsize for stride in x.strides)
        with fn.loop(vectors) as vector:
            source = fn.advance(corner, vector.index, self.words * x.dtype.itemsize)
            target = fn.advance(result, vector.index, self.vector_bytes)
            with fn.loop(across.size) as column:
                at = fn.advance(source, column.index, pixel_bytes)
                loaded = _load_column(fn, at, row_bytes, down.size, x.dtype, self.words)
                spread = _apply(fn, down.spread, [widen(fn, each, self.step.x) for each in loaded])
                _store_column(
                    fn, fn.advance(target, column.index, step), across.size * step, spread
                )
        with fn.loop(vectors) as vector, fn.loop(down.size) as row:
            at = fn.advance(result, vector.index, self.vector_bytes)
            at = fn.advance(at, row.index, across.size * step)
            loaded = _load_column(fn, at, step, across.size, self.step.x, self.words)
            _store_column(fn, at, step, _apply(fn, across.spread, loaded))

    def _multiply(self, source: Pointer, weights: View, block: Index, sums: Pointer) -> None:
        fn, step, groups = self.fn, self.step, self.groups
        level = Level(weights.shape[2], step.word_bytes, step.w.itemsize * weights.strides[2])
        distances = [tile * self.tile_bytes for tile in range(groups.tile)]
        summation = Summation(fn, step, distances, [level], step.w, self.plan.staged)
        zeros = [splat(0, step.total, self.lanes)] * (groups.tile * self.block_width // self.lanes)
        with fn.loop(self.plan.positions) as position, fn.loop(groups.count) as group:
            first = groups.start(fn, group.index)
            x = fn.advance(source, position.index, self.position_bytes)
            w, prefetch = self.frame.pointer(weights, [block, position.index]), None
            if weights.buffer.size > gemm_cost.SECOND_LEVEL_BYTES // 2:
                prefetch = Prefetch.of(fn, w, level.trips * level.w, group.index, groups.count)
            totals = summation.run(fn.advance(x, first, self.tile_bytes), w, zeros, prefetch)
            result = fn.advance(sums, position.index, self.sum_bytes)
            _store_column(
                fn, fn.advance(result, first, 4 * self.block_width), 4 * self.lanes, totals
            )

    def _collect(self, first: Index, block: Index, sums: Pointer) -> None:
        """Transform the sums down their columns in place, then along each row into outputs."""
        fn, lanes, down, across = self.fn, self.lanes, self.plan.down, self.plan.across
        row_bytes = across.size * self.sum_bytes
        if down.size > 1:
            vectors = self.chunks.tile * self.block_width // lanes
            with fn.loop(across.size) as column, fn.loop(vectors) as vector:
                at = fn.advance(sums, column.index, self.sum_bytes)
                at = fn.advance(at, vector.index, 4 * lanes)
                loaded = _load_column(fn, at, row_bytes, down.size, self.step.total, lanes)
                _store_column(fn, at, row_bytes, _apply(fn, down.collect, loaded))
        # Up to four vectors of filters at a time, which narrow into one.
        vectors = self.block_width // lanes
        together = next(n for n in (4, 2, 3, 1) if vectors % n == 0)
        parts = Tiling(self.blocks.tile, min(self.blocks.tile, together * lanes))
        pieces = row_points(parts.tile, lanes)
        pixels = range(across.outputs)
        points = [Point((0, 0, pixel, start), count) for pixel in pixels for start, count in pieces]
        with fn.loop(self.chunks.tile) as tile:
            image, top, left = self._corner(fn, fn.add(first, tile.index))
            with fn.loop(parts.count) as part, fn.loop(down.outputs) as row:
                channel = parts.start(fn, part.index)
                at = fn.advance(sums, tile.index, 4 * self.block_width)
                at = fn.advance(fn.advance(at, channel, 4), row.index, row_bytes)
                columns = [self._row(at.plus(4 * start)) for start, _ in pieces]
                channel = fn.add(self.blocks.start(fn, block), channel)
                cursor = Cursor(
                    self.frame, self.epilogue, [image, fn.add(top, row.index), left, channel]
                )
                cursor.finish_from_zero(
                    points, [each[pixel] for pixel in pixels for each in columns]
                )

    def _row(self, at: Pointer) -> list[Vec]:
        """The true sums of one row of a tile."""
        fn, plan = self.fn, self.plan
        loaded = _load_column(fn, at, self.sum_bytes, plan.across.size, self.step.total, self.lanes)
        totals = _apply(fn, plan.across.collect, loaded)
        if self.step.total != INT32:
            return totals
        if (odd := plan.scale >> plan.lost_bits) > 1:
            inverse = np.array(pow(odd, -1, 2**32)).astype(INT32)
            totals = [fn.binary("mul", x, self.frame.scalar(inverse, self.lanes)) for x in totals]
        return [fn.binary("ashr", x, plan.lost_bits) for x in totals]

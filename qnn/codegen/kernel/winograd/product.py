"""The Winograd kernel, for 8-bit and float convolutions with three taps, or four.

The image is cut into tiles. Each is transformed into values at several positions, each
position is one small matrix product, and the sums are transformed back into the tile's outputs.
A few tiles go through all three stages at a time, in scratch memory. Where the weights are too
large to stream for every few tiles, a first kernel transforms the whole input.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from qnn.codegen.emit.access import Point, row_points
from qnn.codegen.emit.arithmetic import widen
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.summation import Level, Prefetch, Summation, pack_weights
from qnn.codegen.emit.tiling import Tiling
from qnn.codegen.kernel.winograd.cost import Scheme, one_run, schemes
from qnn.codegen.kernel.winograd.forms import Form, Transform
from qnn.codegen.llvm.text import Function, Index, Pointer, Vec, splat
from qnn.codegen.plan.call import Call, Candidate, Copies, KernelPlan
from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.packing import Packing
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import View, aligned, ceil_div
from qnn.codegen.program import ALIGNMENT
from qnn.codegen.target import Isa
from qnn.dtypes import INT32, UINT8, Array, DType
from qnn.ir import Shape, Size, dims
from qnn.op import prim

#: The share of the second-level cache for the transformed input that meets one block of filters.
_CHUNK_SHARE = 5 / 16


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
    fn: Function, at: Pointer, stride: Size, count: int, dtype: DType, lanes: int
) -> list[Vec]:
    return [fn.load(at.plus(index * stride), dtype, lanes, False) for index in range(count)]


def _store_column(fn: Function, at: Pointer, stride: int, vectors: Sequence[Vec]) -> None:
    for index, vector in enumerate(vectors):
        fn.store(at.plus(index * stride), vector)


def _unaliased(size: int) -> int:
    """A stride of at least `size` bytes whose multiples spread over the cache's sets."""
    return (ceil_div(size, ALIGNMENT) | 1) * ALIGNMENT


def _pack(
    w: Array, down: Form, across: Form, dtype: DType, blocks: Tiling[int], width: int, depth: int
) -> Array:
    """Turn OHWI weights into (block, position, step, filter of the block, depth)."""
    taps = np.ascontiguousarray(w.transpose(1, 2, 0, 3), dtype)
    for form in (across, down):
        taps = taps.swapaxes(0, 1)
        result = np.zeros((form.size, *taps.shape[1:]), dtype)
        for position, row in zip(result, form.weights, strict=True):
            for factor, tap in zip(row, taps, strict=True):
                if factor:
                    position += tap if factor == 1 else factor * tap
        taps = result
    if dtype.kind == "f":
        taps /= down.scale * across.scale
    return pack_weights(taps.reshape(-1, *taps.shape[2:]).swapaxes(1, 2), blocks, width, depth)


@attrs.frozen
class WinogradInput(KernelPlan):
    """The first kernel of a staged scheme."""

    scheme: Scheme
    result: Shape
    x: View
    spread: View

    @property
    def algorithm(self) -> str:
        return "winograd input"

    def emit(self, frame: Frame) -> None:
        layout = _Layout(self.scheme, self.x.shape[3], self.result, frame.isa)
        with frame.items([layout.runs, self.scheme.tiles]) as (layout.run, tile):
            place = frame.pointer(self.spread, [layout.run])
            layout.spread(frame, self.x, tile, frame.fn.advance(place, tile, layout.tile_bytes))


@attrs.frozen
class Winograd(KernelPlan):
    takes_open_sizes = True

    scheme: Scheme
    blocks: Tiling[int]
    channels: int
    #: The input, which is already transformed if the scheme is staged.
    x: View
    w: View
    epilogue: Epilogue

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        op, epilogue, copies = task.op, task.epilogue, Copies()
        if epilogue is None or not isinstance(op, prim.Conv):
            return
        x, w = task.operands[:2]
        if w.buffer.data is None or not w.is_static:
            return
        x = x if x.has_dense_rows and x.may_overread else copies.dense(x)
        for scheme in schemes(op, x.dtype, w.array(), epilogue.shape, task.isa):
            build = functools.partial(cls._calls, scheme, x, w, epilogue, task.isa)
            yield Candidate(scheme.cost * typical(_runs(epilogue.shape)), build, copies)

    @classmethod
    def _calls(cls, scheme: Scheme, x: View, w: View, epilogue: Epilogue, isa: Isa) -> list[Call]:
        layout, step = _Layout(scheme, w.shape[3], epilogue.shape, isa), scheme.step
        runs = typical(layout.runs)
        blocks, inner = layout.blocks, (layout.block_width, step.depth)
        packing = Packing(_pack, w, (scheme.down, scheme.across, step.w, blocks, *inner))
        shape = (blocks.count, scheme.positions, ceil_div(layout.channels, step.depth), *inner)
        calls = []
        if scheme.staged:
            size = scheme.positions * layout.position_bytes
            spread = View.dense((layout.runs, size), UINT8)
            first = WinogradInput(scheme, epilogue.shape, x, spread)
            calls.append(Call.of(first, 0, runs * size / layout.vector_bytes * 2))
            x = spread
        plan = cls(scheme, blocks, layout.channels, x, packing.view(shape, step.w), epilogue)
        return [
            *calls,
            Call.of(plan, 2 * dims.product((*epilogue.shape, *w.shape[1:])), runs * scheme.cycles),
        ]

    @property
    def algorithm(self) -> str:
        forms = f"F({self.scheme.down.outputs}x{self.scheme.across.outputs})"
        return f"winograd {forms} {self.scheme.tile.columns}x{self.blocks.tile}"

    @property
    def family(self) -> object:
        return type(self), self.scheme.down.outputs, self.scheme.across.outputs

    def emit(self, frame: Frame) -> None:
        _Emitter(frame, self).emit()


def _runs(result: Shape) -> Size:
    return result[0] // one_run(result)[0]


class _Layout:
    """The tiles of a layer, and where their transforms lie."""

    def __init__(self, scheme: Scheme, depth: Size, result: Shape, isa: Isa) -> None:
        (channels,) = dims.static([depth])
        self.channels, self.runs = channels, _runs(result)
        #: Which of the runs the code is in.
        self.run: Index = 0
        self.scheme, self.lanes = scheme, isa.lanes
        self.step = step = scheme.step
        batch, height, width, filters = one_run(result)
        self.rows = Tiling(height, scheme.down.outputs)
        self.columns = Tiling(width, scheme.across.outputs)
        self.grid = [batch, self.rows.count, self.columns.count]
        self.blocks = Tiling(filters, min(filters, scheme.tile.vectors * self.lanes))
        self.block_width = aligned(self.blocks.tile, self.lanes)
        #: The lanes of the input's transform.
        self.words = self.lanes * (4 // step.x.itemsize if channels > self.lanes else 1)
        self.vector_bytes = self.words * step.x.itemsize
        self.tile_bytes = ceil_div(channels, self.words) * self.vector_bytes
        group = scheme.tile.columns
        groups = ceil_div(scheme.tiles, group)
        chunk_bytes = int(_CHUNK_SHARE * isa.target.l2_bytes)
        fit = max(chunk_bytes // (scheme.positions * self.tile_bytes * group), 2)
        together = ceil_div(groups, ceil_div(groups, fit)) if scheme.staged else 1
        self.chunks = Tiling(scheme.tiles, min(together * group, scheme.tiles))
        self.groups = Tiling(self.chunks.tile, group)
        #: From one position to the next, in the transformed input and in the sums.
        kept = scheme.tiles if scheme.staged else self.chunks.tile
        self.position_bytes = _unaliased(kept * self.tile_bytes)
        self.sum_bytes = _unaliased(self.chunks.tile * self.block_width * 4)

    def _corner(self, fn: Function, tile: Index) -> tuple[Index, Index, Index]:
        """The image, row and column of a tile's first output."""
        image, row, column = fn.unravel(tile, self.grid)
        return fn.add(self.run, image), self.rows.start(fn, row), self.columns.start(fn, column)

    def spread(self, frame: Frame, x: View, tile: Index, result: Pointer) -> None:
        """Transform one tile of the input: down its columns, then along its rows in place."""
        fn, down, across = frame.fn, self.scheme.down, self.scheme.across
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


class _Emitter(_Layout):
    def __init__(self, frame: Frame, kernel: Winograd) -> None:
        super().__init__(kernel.scheme, kernel.channels, kernel.epilogue.shape, frame.isa)
        self.frame, self.fn, self.kernel = frame, frame.fn, kernel

    @functools.cached_property
    def _inverse(self) -> Pointer:
        """What undoes the odd part of the scale."""
        odd = self.scheme.scale >> self.scheme.lost_bits
        return self.frame.constant(np.array(pow(odd, -1, 2**32)).astype(INT32))

    def emit(self) -> None:
        fn, frame, scheme, x = self.fn, self.frame, self.scheme, self.kernel.x
        weights, sums = self.kernel.w, frame.scratch(scheme.positions * self.sum_bytes)

        def finish_block(first: Index, block: Index, source: Pointer) -> None:
            self._multiply(source, weights, block, sums)
            self._collect(first, block, sums)

        if scheme.staged:
            with frame.items([self.runs, self.chunks.count, self.blocks.count]) as item:
                self.run, chunk, block = item
                first, source = self.chunks.start(fn, chunk), frame.pointer(x, [self.run])
                finish_block(first, block, fn.advance(source, first, self.tile_bytes))
        else:
            source = frame.scratch(scheme.positions * self.position_bytes)
            with frame.items([self.runs, self.chunks.count]) as (self.run, chunk):
                first = self.chunks.start(fn, chunk)
                with fn.loop(self.chunks.tile) as tile:
                    place = fn.advance(source, tile.index, self.tile_bytes)
                    self.spread(frame, x, fn.add(first, tile.index), place)
                with fn.loop(self.blocks.count) as loop:
                    finish_block(first, loop.index, source)

    def _multiply(self, source: Pointer, weights: View, block: Index, sums: Pointer) -> None:
        fn, step, groups = self.fn, self.step, self.groups
        shape, strides = dims.static(weights.shape), dims.static(weights.strides)
        level = Level(shape[2], step.word_bytes, step.w.itemsize * strides[2])
        distances = [tile * self.tile_bytes for tile in range(groups.tile)]
        summation = Summation(fn, step, distances, [level], step.w, self.scheme.staged)
        zeros = [splat(0, step.total, self.lanes)] * (groups.tile * self.block_width // self.lanes)
        with fn.loop(self.scheme.positions) as position, fn.loop(groups.count) as group:
            first = groups.start(fn, group.index)
            x = fn.advance(source, position.index, self.position_bytes)
            w, prefetch = self.frame.pointer(weights, [block, position.index]), None
            if math.prod(shape) * step.w.itemsize > self.frame.isa.target.l2_bytes // 2:
                prefetch = Prefetch.of(
                    fn, w, strides[1] * step.w.itemsize, group.index, groups.count
                )
            totals = summation.run(fn.advance(x, first, self.tile_bytes), w, zeros, prefetch)
            result = fn.advance(sums, position.index, self.sum_bytes)
            _store_column(
                fn, fn.advance(result, first, 4 * self.block_width), 4 * self.lanes, totals
            )

    def _collect(self, first: Index, block: Index, sums: Pointer) -> None:
        """Transform the sums down their columns in place, then along each row into outputs."""
        fn, lanes, down, across = self.fn, self.lanes, self.scheme.down, self.scheme.across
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
                    self.frame, self.kernel.epilogue, [image, fn.add(top, row.index), left, channel]
                )
                cursor.finish_from_zero(
                    points, [each[pixel] for pixel in pixels for each in columns]
                )

    def _row(self, at: Pointer) -> list[Vec]:
        """The true sums of one row of a tile."""
        fn, scheme = self.fn, self.scheme
        loaded = _load_column(
            fn, at, self.sum_bytes, scheme.across.size, self.step.total, self.lanes
        )
        totals = _apply(fn, scheme.across.collect, loaded)
        if self.step.total != INT32:
            return totals
        if scheme.scale >> scheme.lost_bits > 1:
            factor = fn.load_splat(self._inverse, INT32, self.lanes)
            totals = [fn.binary("mul", x, factor) for x in totals]
        return [fn.binary("ashr", x, scheme.lost_bits) for x in totals]

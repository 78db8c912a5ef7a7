"""The depthwise kernel for any dot step.

A first pass zips a few input rows into scratch memory, where each word then holds a column of taps
of one channel, and a second pass does one dot step for each column of the filter. Two output rows
share the zipped rows where that saves work.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

import attrs
import numpy as np

from qnn.codegen.emit.access import Point, row_points
from qnn.codegen.emit.blocks import accumulate, product_block
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.tiling import Tiling, tilings
from qnn.codegen.kernel.strip.depthwise import takes_strips
from qnn.codegen.llvm.text import Index, Pointer, Vec
from qnn.codegen.passes.legalize import is_depthwise
from qnn.codegen.plan.call import Call, Candidate, Copies, KernelPlan
from qnn.codegen.plan.epilogue import Epilogue, fold_pixels
from qnn.codegen.plan.packing import Packing
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import View, aligned, ceil_div
from qnn.codegen.target import DotStep, Isa
from qnn.codegen.target.neon import LaneStep
from qnn.dtypes import Array, DType
from qnn.ir import Size, dims
from qnn.op import prim

_SCRATCH_BYTES = 12 << 10
#: Filters with more dot steps than this get a loop over their columns.
_MAX_UNROLLED = 10
#: Instructions to zip one vector.
_ZIP_COST = 4


@attrs.frozen
class _Bands:
    """How `outputs` output rows read their input rows, in bands as deep as a dot step."""

    outputs: int
    #: For each band, its input rows.
    bands: tuple[tuple[int, ...], ...]
    #: Each output row and band that meet, and for those, the filter's row at each depth, or -1.
    uses: tuple[tuple[int, int], ...]
    taps: tuple[tuple[int, ...], ...]


def _bands(outputs: int, height: int, stride: int, dilation: int, depth: int) -> _Bands:
    taps = [{out * stride + tap * dilation: tap for tap in range(height)} for out in range(outputs)]
    needed = sorted({row for rows in taps for row in rows})
    bands = [needed[first : first + depth] for first in range(0, len(needed), depth)]
    uses = {
        (out, index): [taps[out].get(row, -1) for row in band] + [-1] * (depth - len(band))
        for out in range(outputs)
        for index, band in enumerate(bands)
        if any(row in taps[out] for row in band)
    }
    return _Bands(outputs, tuple(map(tuple, bands)), tuple(uses), tuple(map(tuple, uses.values())))


def _pack(w: Array, taps: tuple[tuple[int, ...], ...], blocks: Tiling[int], width: int) -> Array:
    """Turn (channel, row, column, 1) into (block, column, use, channel of the block, depth)."""
    w = np.tile(w[..., 0].transpose(1, 2, 0), blocks.length // len(w))
    rows = np.concatenate([w, np.zeros_like(w[:1])])[np.array(taps)]
    packed = np.zeros((blocks.count, w.shape[1], len(taps), width, len(taps[0])), w.dtype)
    for block, start in enumerate(blocks.starts()):
        part = rows[..., start : start + blocks.tile]
        packed[block, :, :, : blocks.tile] = part.transpose(2, 0, 3, 1)
    return packed


@attrs.frozen
class Depthwise(KernelPlan):
    takes_open_sizes = True

    step: DotStep
    #: The filter's rows, and the input rows between output rows.
    height: int
    row_stride: int
    #: Elements between the filter's columns, and between output pixels.
    tap_stride: int
    pixel_stride: int
    bands: _Bands
    rows: Tiling[Size]
    #: The parts of a row that are zipped at once, and the tiles of each.
    segments: Tiling[Size]
    columns: Tiling[int]
    blocks: Tiling[int]
    x: View
    w: View
    epilogue: Epilogue

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        op, epilogue, lanes, copies = task.op, task.epilogue, task.isa.lanes, Copies()
        if epilogue is None or not isinstance(op, prim.Conv) or takes_strips(task):
            return
        x, w = task.operands[:2]
        if w.buffer.data is None or not (w.is_static and is_depthwise(op, w.shape, w.dtype)):
            return
        depth, tall, wide, _ = dims.static(w.shape)
        dense = x.has_dense_rows and (x.shape[2] == 1 or x.strides[2] == depth)
        x, step = x if dense and x.may_overread else copies.dense(x), task.isa.step_for(w.dtype)
        factor = lanes // math.gcd(lanes, depth)
        if op.strides[1] == 1 and factor > 1:
            epilogue = fold_pixels(epilogue, factor) or epilogue
        batch, height, width, channels = map(typical, epilogue.shape)
        for outputs in (1, 2) if dims.bounds(epilogue.shape[1])[0] > 1 else (1,):
            bands = _bands(outputs, tall, op.strides[0], op.dilation[0], step.depth)
            zipping = len(bands.bands) * op.strides[1] * (_ZIP_COST if step.depth > 1 else 0.5)
            work = len(bands.uses) * wide * step.cost + zipping + outputs * epilogue.cost
            cycles = (
                batch * width * ceil_div(channels, lanes) * ceil_div(height, outputs) * work / 2
            )
            build = functools.partial(cls._calls, task.isa, op, x, w, epilogue, bands, cycles)
            yield Candidate(cycles, build, copies)

    @classmethod
    def _calls(
        cls,
        isa: Isa,
        op: prim.Conv,
        x: View,
        w: View,
        epilogue: Epilogue,
        bands: _Bands,
        cycles: float,
    ) -> list[Call]:
        step, (_, _, width, channels) = isa.step_for(w.dtype), map(typical, epilogue.shape)
        depth, tall, wide, _ = dims.static(w.shape)
        tap_stride, pixel_stride = op.dilation[1] * depth, op.strides[1] * channels
        needed, totals = ceil_div(channels, isa.lanes), isa.target.registers // 2
        vectors = next(n for n in (4, 2, 3, 1) if needed % n == 0 and n * bands.outputs <= totals)
        blocks = Tiling(channels, min(channels, vectors * isa.lanes))
        most = totals // (vectors * bands.outputs)
        pixels = min(range(1, min(most, width) + 1), key=lambda n: ceil_div(width, n) * (n + 0.4))
        per_pixel = len(bands.bands) * pixel_stride * step.word_bytes
        tiles = ceil_div(width, pixels)
        fit = max(
            _SCRATCH_BYTES // (per_pixel * pixels), ceil_div(4 * tap_stride, pixel_stride * pixels)
        )
        if not isinstance(epilogue.shape[2], int):  # what the last segment redoes must be little
            fit = min(fit, ceil_div(tiles, 4))
        segment = min(ceil_div(tiles, ceil_div(tiles, fit)) * pixels, width)
        shape = (blocks.count, wide, len(bands.uses), aligned(blocks.tile, isa.lanes))
        packing = Packing(_pack, w, (bands.taps, blocks, shape[3]))
        packed = packing.view((*shape, step.depth), w.dtype)
        geometry = (tall, op.strides[0], tap_stride, pixel_stride, bands)
        rows, calls = Tiling(epilogue.shape[1], bands.outputs), []
        operations = 2 * dims.product(epilogue.shape) * tall * wide
        for segments, when in tilings(epilogue.shape[2], segment, pixels):
            columns = Tiling(segments.tile, min(segments.tile, pixels))
            plan = cls(step, *geometry, rows, segments, columns, blocks, x, packed, epilogue)
            calls.append(Call.of(plan, operations, cycles, when))
        return calls

    @property
    def algorithm(self) -> str:
        return f"depthwise {self.step.w}"

    @property
    def _zips(self) -> bool:
        return self.step.depth > 1 or self.x.dtype != self.step.x

    def emit(self, frame: Frame) -> None:
        fn, images = frame.fn, self.epilogue.shape[0]
        with frame.items([images, self.rows.count, self.segments.count]) as (image, row, segment):
            top, left = self.rows.start(fn, row), self.segments.start(fn, segment)
            source = frame.pointer(self.x, [image, fn.times(top, self.row_stride)])
            source = fn.advance(source, left, self.pixel_stride * self.x.dtype.itemsize)
            bands = self._zip(frame, source)
            with fn.loop(self.blocks.count) as block, fn.loop(self.columns.count) as tile:
                column = self.columns.start(fn, tile.index)
                channel = self.blocks.start(fn, block.index)
                element = fn.add(fn.times(column, self.pixel_stride), channel)
                cursor = Cursor(frame, self.epilogue, [image, top, fn.add(left, column), channel])
                starts = [fn.advance(band, element, self.step.word_bytes) for band in bands]
                self._tile(cursor, starts, block.index)

    def _zip(self, frame: Frame, source: Pointer) -> list[Pointer]:
        """Return where each band starts, with one word for each element of a row."""
        fn, step, x, lanes = frame.fn, self.step, self.x, frame.isa.lanes
        row_bytes = x.strides[1] * x.dtype.itemsize
        if not self._zips:
            return [source.plus(band[0] * row_bytes) for band in self.bands.bands]
        length = (self.segments.tile - 1) * self.pixel_stride + self.blocks.length
        length += (dims.static(self.w.shape)[1] - 1) * self.tap_stride
        chunk = lanes * max(step.depth, 2)
        bands = [
            frame.scratch(step.word_bytes * (aligned(length, chunk) + lanes))
            for _ in self.bands.bands
        ]
        with fn.loop(ceil_div(length, chunk)) as loop:
            at = fn.advance(source, loop.index, chunk * x.dtype.itemsize)
            for band, rows in zip(bands, self.bands.bands, strict=True):
                padded = (rows + rows[-1:] * step.depth)[: step.depth]
                loaded = [fn.load(at.plus(row * row_bytes), x.dtype, chunk) for row in padded]
                for index, words in enumerate(frame.isa.interleave(fn, loaded)):
                    place = fn.advance(band, loop.index, step.word_bytes * chunk)
                    fn.store(place.plus(index * chunk * step.x.itemsize), fn.resize(words, step.x))
        return bands

    def _tile(self, cursor: Cursor, bands: list[Pointer], block: Index) -> None:
        fn, step, plan, lanes, weights = cursor.fn, self.step, self.bands, cursor.lanes, self.w
        pieces = row_points(self.blocks.tile, lanes)
        places = list(itertools.product(range(plan.outputs), range(self.columns.tile), pieces))
        points = [Point((0, out, pixel, start), count) for out, pixel, (start, count) in places]

        pairs: dict[Pointer, Vec] = {}

        def load(place: Pointer, channel: int, dtype: DType, fixed: bool = True) -> Vec:
            """NEON's 16-bit step takes either half of a register, so two vectors share one."""
            size, half = lanes * step.depth, channel // lanes % 2
            if not isinstance(step, LaneStep) or step.word_bytes != 2 or len(pieces) % 2:
                return fn.load(place, dtype, size, fixed)
            both = place.plus(-half * size * dtype.itemsize)
            if both not in pairs:
                pairs[both] = fn.load(both, dtype, 2 * size, fixed)
            return fn.shuffle(pairs[both], range(half * size, (half + 1) * size))

        def add_columns(first: Index, count: int, totals: list[Vec]) -> list[Vec]:
            totals = list(totals)
            starts = [fn.advance(band, first, step.word_bytes * self.tap_stride) for band in bands]
            filters = cursor.frame.pointer(weights, [block, first])
            loaded: dict[Pointer, Vec] = {}
            order = sorted(range(len(places)), key=lambda at: (places[at][2], places[at][1]))
            for at, column, (use, (out, band)) in itertools.product(
                order, range(count), enumerate(plan.uses)
            ):
                row, pixel, (start, _) = places[at]
                if row != out:
                    continue
                place = starts[band].plus(
                    step.word_bytes * (pixel * self.pixel_stride + column * self.tap_stride + start)
                )
                if place not in loaded:
                    loaded[place] = load(place, start, step.x, not self._zips)
                tap = filters.plus(Point((0, column, use, start, 0), 1).distance(weights))
                totals[at] = step.emit(fn, totals[at], loaded[place], load(tap, start, step.w))
            return totals

        totals, columns = cursor.starts(points, step.total), dims.static(weights.shape)[1]
        if step.unrolls and columns * len(plan.uses) <= _MAX_UNROLLED * plan.outputs:
            cursor.finish(points, add_columns(0, columns, totals))
            return
        size = product_block(step.total, self.height * columns, self.height)
        totals = accumulate(fn, columns, totals, lambda at, sums: add_columns(at, 1, sums), size)
        cursor.finish(points, totals)

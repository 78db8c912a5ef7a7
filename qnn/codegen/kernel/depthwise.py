"""The depthwise kernel.

A dot step sums neighbouring elements, but a depthwise filter sums across pixels. So a first pass
zips a few input rows into scratch memory, where each word then holds a column of taps of one
channel, and a second pass does one dot step for each column of the filter. Two output rows
share the zipped rows where that saves work.
"""

from __future__ import annotations

import itertools
import math

import attrs
import numpy as np

from qnn.codegen.emit.access import Point, row_points
from qnn.codegen.emit.blocks import accumulate, product_block
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame, Kernel, Tiling, aligned, ceil_div
from qnn.codegen.kernel.product import Copy
from qnn.codegen.llvm.text import Index, Pointer, Vec
from qnn.codegen.plan.epilogue import Epilogue, fold_pixels
from qnn.codegen.plan.views import View
from qnn.codegen.target import DotStep
from qnn.dtypes import Array
from qnn.op import prim

_SCRATCH_BYTES = 12 << 10
#: Filters with more dot steps than this get a loop over their columns.
_MAX_UNROLLED = 10
#: Instructions to zip one vector.
_ZIP_COST = 4


@attrs.frozen
class _Rows:
    """How `outputs` output rows read their input rows, in bands as deep as a dot step."""

    outputs: int
    #: For each band, its input rows.
    bands: list[list[int]]
    #: For each output row and band that meet, the filter's row at each depth, or -1.
    uses: dict[tuple[int, int], list[int]]


def _plan_rows(outputs: int, height: int, stride: int, dilation: int, depth: int) -> _Rows:
    taps = [{out * stride + tap * dilation: tap for tap in range(height)} for out in range(outputs)]
    needed = sorted({row for rows in taps for row in rows})
    bands = [needed[first : first + depth] for first in range(0, len(needed), depth)]
    uses = {
        (out, index): [taps[out].get(row, -1) for row in band] + [-1] * (depth - len(band))
        for out in range(outputs)
        for index, band in enumerate(bands)
        if any(row in taps[out] for row in band)
    }
    return _Rows(outputs, bands, uses)


def emit_depthwise(
    frame: Frame,
    epilogue: Epilogue,
    op: prim.Conv,
    x: View,
    w: Array,
    step: DotStep,
    copy: Copy,
) -> Kernel:
    dense = x.has_dense_rows and (x.shape[2] == 1 or x.strides[2] == x.shape[3])
    x = x if dense and x.may_overread else copy(x)
    return _Depthwise(frame, epilogue, op, x, w[..., 0].transpose(1, 2, 0), step).emit()


class _Depthwise:
    def __init__(
        self, frame: Frame, epilogue: Epilogue, op: prim.Conv, x: View, w: Array, step: DotStep
    ) -> None:
        self.frame, self.fn, self.op, self.x, self.step = frame, frame.fn, op, x, step
        self.lanes, self.word = frame.isa.lanes, step.word_bytes
        self.zips = step.depth > 1 or x.dtype != step.x
        #: Elements between the filter's columns, and between output pixels.
        self.tap_stride, self.pixel_stride = (
            n * x.shape[3] for n in (op.dilation[1], op.strides[1])
        )
        factor = self.lanes // math.gcd(self.lanes, x.shape[3])
        if op.strides[1] == 1 and factor > 1 and (folded := fold_pixels(epilogue, factor)):
            epilogue, w = folded, np.tile(w, factor)
            self.pixel_stride *= factor
        self.epilogue, self.w = epilogue, w
        _, height, width, channels = epilogue.shape
        plans = [
            _plan_rows(outputs, len(w), op.strides[0], op.dilation[0], step.depth)
            for outputs in range(1, min(height, 2) + 1)
        ]
        self.plan = min(plans, key=self._cost)
        self.rows = Tiling(height, self.plan.outputs)
        needed = ceil_div(channels, self.lanes)
        totals = frame.isa.target.registers // 2
        vectors = next(
            n for n in (4, 2, 3, 1) if needed % n == 0 and n * self.plan.outputs <= totals
        )
        self.blocks = Tiling(channels, min(channels, vectors * self.lanes))
        most = totals // (vectors * self.plan.outputs)
        pixels = min(range(1, min(most, width) + 1), key=lambda n: ceil_div(width, n) * (n + 0.4))
        per_pixel = len(self.plan.bands) * self.pixel_stride * self.word
        tiles = ceil_div(width, pixels)
        fit = max(
            _SCRATCH_BYTES // (per_pixel * pixels),
            ceil_div(4 * self.tap_stride, self.pixel_stride * pixels),
        )
        segment = min(ceil_div(tiles, ceil_div(tiles, fit)) * pixels, width)
        self.segments, self.columns = Tiling(width, segment), Tiling(segment, pixels)

    def _cost(self, plan: _Rows) -> float:
        """Instructions for one vector of every output row."""
        zipping = len(plan.bands) * self.op.strides[1] * (_ZIP_COST if self.step.depth > 1 else 0.5)
        work = len(plan.uses) * self.w.shape[1] * self.step.cost + zipping
        work += plan.outputs * self.epilogue.cost
        return float(work * ceil_div(self.epilogue.shape[1], plan.outputs))

    def _packed(self) -> View:
        """The weights as (block, column, use, channel, depth)."""
        w, blocks = self.w, self.blocks
        rows = np.concatenate([w, np.zeros_like(w[:1])])[list(self.plan.uses.values())]
        shape = (w.shape[1], len(rows), aligned(blocks.tile, self.lanes), self.step.depth)
        packed = np.zeros((blocks.count, *shape), w.dtype)
        for block, start in enumerate(blocks.starts()):
            part = rows[..., start : start + blocks.tile]
            packed[block, :, :, : blocks.tile] = part.transpose(2, 0, 3, 1)
        return View.of(packed)

    def emit(self) -> Kernel:
        fn, frame, shape = self.fn, self.frame, self.epilogue.shape
        weights = self._packed()
        with frame.items([shape[0], self.rows.count, self.segments.count]) as (image, row, segment):
            top, left = self.rows.start(fn, row), self.segments.start(fn, segment)
            source = frame.pointer(self.x, [image, fn.times(top, self.op.strides[0])])
            bands = self._zip(fn.advance(source, left, self.pixel_stride * self.x.dtype.itemsize))
            with fn.loop(self.blocks.count) as block, fn.loop(self.columns.count) as tile:
                column, channel = (
                    self.columns.start(fn, tile.index),
                    self.blocks.start(fn, block.index),
                )
                element = fn.add(fn.times(column, self.pixel_stride), channel)
                cursor = Cursor(frame, self.epilogue, [image, top, fn.add(left, column), channel])
                self._tile(
                    cursor,
                    [fn.advance(band, element, self.word) for band in bands],
                    weights,
                    block.index,
                )
        vectors = shape[0] * shape[2] * ceil_div(shape[3], self.lanes)
        operations = 2 * math.prod(shape) * self.w.shape[0] * self.w.shape[1]
        return frame.finish(
            f"depthwise {self.step.w}", operations, vectors * self._cost(self.plan) / 2
        )

    def _zip(self, source: Pointer) -> list[Pointer]:
        """Return where each band starts, with one word for each element of a row."""
        fn, step, x = self.fn, self.step, self.x
        row_bytes = x.strides[1] * x.dtype.itemsize
        if not self.zips:
            return [source.plus(band[0] * row_bytes) for band in self.plan.bands]
        length = (self.segments.tile - 1) * self.pixel_stride + (
            self.w.shape[1] - 1
        ) * self.tap_stride
        length += self.blocks.length
        chunk = self.lanes * max(step.depth, 2)
        bands = [
            self.frame.scratch(self.word * (aligned(length, chunk) + self.lanes))
            for _ in self.plan.bands
        ]
        with fn.loop(ceil_div(length, chunk)) as loop:
            at = fn.advance(source, loop.index, chunk * x.dtype.itemsize)
            for band, rows in zip(bands, self.plan.bands, strict=True):
                padded = (rows + rows[-1:] * step.depth)[: step.depth]
                loaded = [fn.load(at.plus(row * row_bytes), x.dtype, chunk) for row in padded]
                for index, words in enumerate(self.frame.isa.interleave(fn, loaded)):
                    place = fn.advance(band, loop.index, self.word * chunk)
                    fn.store(place.plus(index * chunk * step.x.itemsize), fn.resize(words, step.x))
        return bands

    def _tile(self, cursor: Cursor, bands: list[Pointer], weights: View, block: Index) -> None:
        fn, step, plan, lanes = self.fn, self.step, self.plan, self.lanes
        pieces = row_points(self.blocks.tile, lanes)
        places = list(itertools.product(range(plan.outputs), range(self.columns.tile), pieces))
        points = [Point((0, out, pixel, start), count) for out, pixel, (start, count) in places]

        def add_columns(first: Index, count: int, totals: list[Vec]) -> list[Vec]:
            totals = list(totals)
            starts = [fn.advance(band, first, self.word * self.tap_stride) for band in bands]
            filters = self.frame.pointer(weights, [block, first])
            loaded: dict[Pointer, Vec] = {}
            order = sorted(range(len(places)), key=lambda at: (places[at][2], places[at][1]))
            for at, column, (use, (out, band)) in itertools.product(
                order, range(count), enumerate(plan.uses)
            ):
                row, pixel, (start, _) = places[at]
                if row != out:
                    continue
                place = starts[band].plus(
                    self.word * (pixel * self.pixel_stride + column * self.tap_stride + start)
                )
                if place not in loaded:
                    loaded[place] = fn.load(place, step.x, lanes * step.depth, not self.zips)
                tap = filters.plus(Point((0, column, use, start, 0), 1).distance(weights))
                totals[at] = step.emit(
                    fn, totals[at], loaded[place], fn.load(tap, step.w, lanes * step.depth)
                )
            return totals

        totals, columns = cursor.starts(points, step.total), self.w.shape[1]
        if columns * len(plan.uses) <= _MAX_UNROLLED * plan.outputs:
            cursor.finish(points, add_columns(0, columns, totals))
            return
        size = product_block(step.total, len(self.w) * columns, len(self.w))
        totals = accumulate(fn, columns, totals, lambda at, sums: add_columns(at, 1, sums), size)
        cursor.finish(points, totals)

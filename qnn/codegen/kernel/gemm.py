"""The matrix kernel: convolutions, dense layers and matmuls, in every dtype.

A tile of pixels by vectors of filters stays in registers while the whole sum runs. Each step
loads one vector of weights per vector of filters, and broadcasts one word of x per pixel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from qnn.codegen.isa import DotStep
from qnn.codegen.kernel import gemm_plan
from qnn.codegen.kernel.access import Point, row_points
from qnn.codegen.kernel.cursor import Cursor
from qnn.codegen.kernel.frame import Frame, Kernel, Tiling, aligned, ceil_div
from qnn.codegen.kernel.product import Product
from qnn.codegen.llvm_text import Function, Index, Pointer, Vec
from qnn.codegen.program import ALIGNMENT
from qnn.codegen.views import View, dense_strides
from qnn.dtypes import INT8, INT16, INT32, Array, DType

#: Runs this short are unrolled, and longer ones until a trip has about this many dot steps.
_UNROLLED_STEPS = 4
_STEPS_PER_TRIP = 16
#: With this few pixels to share them, weights stay 8-bit in memory and widen in registers.
_FEW_PIXELS = 4


def pack_weights(w: Array, blocks: Tiling, width: int, depth: int) -> Array:
    """Turn (..., run, filters) into (block, ..., step, filter of the block, depth)."""
    *outer, run, _ = w.shape
    steps = ceil_div(run, depth)
    packed = np.zeros((blocks.count, *outer, steps, width, depth), w.dtype)
    for block, start in enumerate(blocks.starts()):
        for term in range(depth):
            part = w[..., term::depth, start : start + blocks.tile]
            packed[block, ..., : part.shape[-2], : blocks.tile, term] = part
    return packed


def multiply_tile(
    fn: Function,
    step: DotStep,
    totals: Sequence[Vec],
    pixels: Sequence[Pointer],
    w: Pointer,
    stored: DType,
    fixed: bool = True,
) -> list[Vec]:
    """One dot step for a tile whose accumulators are ordered pixel by pixel."""
    lanes, vectors = totals[0].lanes, len(totals) // len(pixels)
    word = INT32 if step.depth > 1 else step.x
    totals = list(totals)
    words: dict[int, Vec] = {}
    pairs = [(pixel, vector) for pixel in range(len(pixels)) for vector in range(vectors)]
    for pixel, vector in pairs if vectors <= len(pixels) else sorted(pairs, key=lambda p: p[1]):
        place = w.plus(vector * lanes * step.depth * stored.itemsize)
        weights = fn.load(place, stored, lanes * step.depth)
        weights = weights if stored == step.w else fn.resize(weights, step.w)
        if pixel not in words:
            words[pixel] = fn.bitcast(fn.load_splat(pixels[pixel], word, lanes, fixed), step.x)
        at = pixel * vectors + vector
        totals[at] = step.emit(fn, totals[at], words[pixel], weights)
    return totals


def emit_gemm(frame: Frame, product: Product, step: DotStep) -> Kernel:
    return _Gemm(frame, product, step).emit()


class _Gemm:
    def __init__(self, frame: Frame, product: Product, step: DotStep) -> None:
        self.frame, self.fn, self.product, self.step = frame, frame.fn, product, step
        isa = frame.isa
        *self.outer, height, width, filters = product.expression.shape
        machine = gemm_plan.Machine(isa.lanes, isa.target.registers - step.temporaries, step.cost)
        self.tile = gemm_plan.choose_tile(
            machine, height, width, filters, product.steps(step), product.expression.cost
        )
        self.rows = Tiling(height, self.tile.rows)
        self.columns = Tiling(width, self.tile.columns)
        self.blocks = Tiling(filters, min(filters, self.tile.vectors * isa.lanes))
        self.constant = product.w.buffer.data is not None
        self.w = self._packed() if self.constant else product.w

    def _packed(self) -> View:
        """The weights as (*pixel axes, block, *taps, step, filter, depth)."""
        w, axes = self.product.w, self.product.axes
        distinct = [size if stride else 1 for size, stride in zip(w.shape, w.strides, strict=True)]
        data = w.restride((*distinct[:axes], *w.shape[axes:]), w.strides).array()
        reuse = math.prod(w.shape[:axes]) // math.prod(distinct[:axes])
        if data.dtype == INT16 and reuse <= _FEW_PIXELS and -128 <= data.min() <= data.max() < 128:
            data = data.astype(INT8)
        width = aligned(self.blocks.tile, self.frame.isa.lanes)
        packed = np.ascontiguousarray(
            np.moveaxis(pack_weights(data, self.blocks, width, self.step.depth), 0, axes)
        )
        view = View.of(packed).restride(packed.shape, dense_strides(packed.shape))
        return view.broadcast((*w.shape[:axes], *packed.shape[axes:]))

    def emit(self) -> Kernel:
        fn, product, blocks = self.fn, self.product, self.blocks
        pixel_axes = zip(product.expression.shape[:-1], product.w.strides, strict=False)
        own = max(
            (axis + 1 for axis, (n, stride) in enumerate(pixel_axes) if stride and n > 1), default=0
        )
        grid = [*self.outer[own:], self.rows.count, self.columns.count]
        tiles = math.prod(grid)
        steps = product.steps(self.step)
        self.block_bytes = (
            steps
            * aligned(blocks.tile, self.frame.isa.lanes)
            * self.step.depth
            * self.w.dtype.itemsize
        )
        pixels = math.prod(product.expression.shape[own:-1])
        pixel_bytes = (
            min(abs(product.x.strides[-2]) or product.run, steps * self.step.depth)
            * self.step.x.itemsize
        )
        share = gemm_plan.pixel_tiles_per_pass(
            tiles, pixels * pixel_bytes, self.block_bytes * blocks.count, blocks.count
        )
        passes = Tiling(tiles, share)
        with self.frame.items([*self.outer[:own], passes.count, blocks.count, share]) as item:
            *groups, pass_, block, member = item
            flat = fn.add(passes.start(fn, pass_), member)
            *outer, row, column = fn.unravel(flat, grid)
            pixel = [*groups, *outer, self.rows.start(fn, row), self.columns.start(fn, column)]
            self._tile(pixel, block, member, share)
        terms = math.prod(count for count, _ in product.taps) * product.run
        operations = 2 * math.prod(product.expression.shape) * terms
        name = f"gemm {self.step.w} {self.tile.rows * self.tile.columns}x{blocks.tile}"
        return self.frame.finish(name, operations, self.tile.cycles * math.prod(self.outer))

    def _tile(self, pixel: list[Index], block: Index, member: Index, share: int) -> None:
        fn, frame, product = self.fn, self.frame, self.product
        first = self.blocks.start(fn, block)
        origin = [0] * len(self.outer)
        places = [(*origin, r, c) for r in range(self.tile.rows) for c in range(self.tile.columns)]
        pieces = row_points(self.blocks.tile, frame.isa.lanes)
        points = [Point((*place, start), count) for place in places for start, count in pieces]
        self.distances = [Point((*place, 0), 1).distance(product.x) for place in places]
        cursor = Cursor(frame, product.expression, [*pixel, first])
        if self.constant:
            w = frame.pointer(self.w, [*pixel, block])
        else:
            w = frame.pointer(self.w, [*pixel, *[0] * (len(product.taps) + 1), first])
        self.ahead = None
        if (
            self.constant
            and share > 1
            and self.block_bytes * self.blocks.count > gemm_plan.FIRST_LEVEL_BYTES
        ):
            # While one block is in use, each of its tiles fetches a part of the next.
            self.ahead = fn.advance(
                w.plus(self.block_bytes), member, ceil_div(self.block_bytes, share)
            )
            self.share = share
        totals = cursor.starts(points, self.step.total)
        cursor.finish(points, self._sum(0, frame.pointer(product.x, pixel), w, self.ahead, totals))

    def _sum(
        self, level: int, x: Pointer, w: Pointer, ahead: Pointer | None, totals: list[Vec]
    ) -> list[Vec]:
        fn, step, taps = self.fn, self.step, self.product.taps
        w_stride = self.w.strides[level - len(taps) - 3] * self.w.dtype.itemsize
        if level < len(taps):
            count, stride = taps[level]
            with fn.loop(count, totals) as loop:
                x = fn.advance(x, loop.index, stride * step.x.itemsize)
                w = fn.advance(w, loop.index, w_stride)
                ahead = ahead and fn.advance(ahead, loop.index, w_stride // self.share)
                loop.values = self._sum(level + 1, x, w, ahead, loop.values)
            return loop.values

        def some_steps(first: Index, count: int, totals: list[Vec]) -> list[Vec]:
            if ahead is not None and count:
                part = ceil_div(w_stride, self.share)
                for line in range(0, part * count, ALIGNMENT):
                    fn.prefetch(fn.advance(ahead, first, part).plus(line))
            word = step.depth * step.x.itemsize
            at_x, at_w = fn.advance(x, first, word), fn.advance(w, first, w_stride)
            for index in range(count):
                pixels = [at_x.plus(index * word + distance) for distance in self.distances]
                totals = multiply_tile(
                    fn, step, totals, pixels, at_w.plus(index * w_stride), self.w.dtype
                )
            return totals

        steps = ceil_div(self.product.run, step.depth)
        unroll = (
            steps if steps <= _UNROLLED_STEPS else min(max(_STEPS_PER_TRIP // len(totals), 1), 4)
        )
        trips, rest = divmod(steps, unroll)
        with fn.loop(trips, totals) as loop:
            loop.values = some_steps(fn.times(loop.index, unroll), unroll, loop.values)
        return some_steps(steps - rest, rest, loop.values)

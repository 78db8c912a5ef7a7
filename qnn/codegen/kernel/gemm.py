"""The matrix kernel: convolutions, dense layers and matmuls, in every dtype.

A tile of pixels by vectors of filters stays in registers while the whole sum runs. Each step
loads one vector of weights per vector of filters, and broadcasts one word of x per pixel.
"""

from __future__ import annotations

import math

import numpy as np

from qnn.codegen.isa import DotStep
from qnn.codegen.kernel import excess, gemm_plan
from qnn.codegen.kernel.access import Point, row_points
from qnn.codegen.kernel.cursor import Cursor
from qnn.codegen.kernel.frame import Frame, Kernel, Tiling, aligned, ceil_div
from qnn.codegen.kernel.product import Product
from qnn.codegen.kernel.summation import Ahead, Level, Summation, pack_weights
from qnn.codegen.llvm_text import Index
from qnn.codegen.views import View
from qnn.dtypes import INT8, INT16, Array


def emit_gemm(frame: Frame, product: Product, step: DotStep) -> Kernel:
    return _Gemm(frame, product, step).emit()


class _Gemm:
    def __init__(self, frame: Frame, product: Product, step: DotStep) -> None:
        self.frame, self.fn, self.product, isa = frame, frame.fn, product, frame.isa
        *self.outer, height, width, filters = product.expression.shape
        data, extra = product.constant_weights(), 0.0
        if data is not None and step.w == INT8:
            step, extra = excess.cheapest(data, isa.matrix_steps, isa.lanes)
        self.step, self.constant, steps = step, data is not None, product.steps(step)
        tail = product.expression.cost + extra * steps
        problem = gemm_plan.Problem(height, width, filters, steps, tail)
        self.tile = gemm_plan.choose_tile(isa, step, problem)
        self.rows = Tiling(height, self.tile.rows)
        self.columns = Tiling(width, self.tile.columns)
        self.blocks = Tiling(filters, min(filters, self.tile.vectors * isa.lanes))
        self.width = aligned(self.blocks.tile, isa.lanes)
        #: The trips of each loop in a tile's sum, and the bytes by which they move x.
        self.loops = [(count, stride * step.x.itemsize) for count, stride in product.taps]
        self.loops.append((ceil_div(product.run, step.depth), step.word_bytes))
        self.replay: excess.Replay | None = None
        self.w = product.w if data is None else self._packed(data)
        self.block_bytes = steps * self.width * step.depth * self.w.dtype.itemsize

    def _packed(self, data: Array) -> View:
        """The weights as (*pixel axes, block, *taps, step, filter, depth)."""
        shape, axes = self.product.w.shape, self.product.axes
        few = math.prod(shape[:axes]) <= gemm_plan.FEW_PIXELS * math.prod(data.shape[:axes])
        if self.step.w == INT16 and few and -128 <= data.min() <= data.max() < 128:
            data = data.astype(INT8)
        packed = np.moveaxis(pack_weights(data, self.blocks, self.width, self.step.depth), 0, axes)
        whole = packed.shape
        if self.step.w == INT8:
            rest = excess.split(
                packed.reshape(-1, *whole[axes + 1 :]), self.step, self.frame.isa.lanes
            )
            packed = rest.main
            if len(rest.owners):
                offsets = sum(np.ix_(*(np.arange(count) * stride for count, stride in self.loops)))
                self.replay = excess.Replay(self.frame, self.step, rest, np.asarray(offsets))
        view = View.packed(packed.reshape(whole))
        return view.broadcast((*shape[:axes], *whole[axes:]))

    def emit(self) -> Kernel:
        fn, product, blocks = self.fn, self.product, self.blocks
        pixel_axes = zip(product.expression.shape[:-1], product.w.strides, strict=False)
        own = max(
            (axis + 1 for axis, (n, stride) in enumerate(pixel_axes) if stride and n > 1), default=0
        )
        grid = [*self.outer[own:], self.rows.count, self.columns.count]
        tiles, terms = math.prod(grid), math.prod(n for n, _ in product.taps) * product.run
        pixels = math.prod(product.expression.shape[own:-1])
        pixel_bytes = min(abs(product.x.strides[-2]) or product.run, terms) * self.step.x.itemsize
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
        operations = 2 * math.prod(product.expression.shape) * terms
        name = f"gemm {self.step.name} {self.tile.rows * self.tile.columns}x{blocks.tile}"
        name += " with excess" if self.replay else ""
        return self.frame.finish(name, operations, self.tile.cycles * math.prod(self.outer))

    def _tile(self, pixel: list[Index], block: Index, member: Index, share: int) -> None:
        fn, frame, product = self.fn, self.frame, self.product
        first = self.blocks.start(fn, block)
        origin = [0] * len(self.outer)
        places = [(*origin, r, c) for r in range(self.tile.rows) for c in range(self.tile.columns)]
        pieces = row_points(self.blocks.tile, frame.isa.lanes)
        points = [Point((*place, start), count) for place in places for start, count in pieces]
        distances = [Point((*place, 0), 1).distance(product.x) for place in places]
        cursor = Cursor(frame, product.expression, [*pixel, first])
        x, ahead = frame.pointer(product.x, pixel), None
        if self.constant:
            w = frame.pointer(self.w, [*pixel, block])
            if share > 1 and self.block_bytes * self.blocks.count > gemm_plan.FIRST_LEVEL_BYTES:
                ahead = Ahead.of(fn, w, self.block_bytes, member, share)
        else:
            w = frame.pointer(self.w, [*pixel, *[0] * len(self.loops), first])
        strides = self.w.strides[-len(self.loops) - 2 : -2]
        levels = [
            Level(*loop, stride * self.w.dtype.itemsize)
            for loop, stride in zip(self.loops, strides, strict=True)
        ]
        summation = Summation(fn, self.step, distances, levels, self.w.dtype)
        totals = summation.run(x, w, cursor.starts(points, self.step.total), ahead)
        if self.replay is not None:
            owner = block
            for index, stride in zip(pixel, self.w.strides, strict=False):
                owner = fn.add(owner, fn.times(index, stride // self.block_bytes))
            totals = self.replay.run(owner, x, distances, totals)
        cursor.finish(points, totals)

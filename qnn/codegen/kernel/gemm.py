"""The matrix kernel: convolutions, dense layers and matmuls, in every dtype.

A tile of pixels by vectors of filters stays in registers while the whole sum runs. Each step
loads one vector of weights per vector of filters, and broadcasts one word of x per pixel.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from qnn.codegen.emit.access import Point, row_points
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame, Kernel, Tiling, aligned, ceil_div
from qnn.codegen.emit.summation import Level, Prefetch, Summation, pack_weights
from qnn.codegen.kernel import excess, gemm_cost
from qnn.codegen.kernel.product import Product
from qnn.codegen.llvm.text import Index
from qnn.codegen.plan.views import View
from qnn.codegen.target import DotStep
from qnn.dtypes import INT8, INT16, Array

#: Takes a tile's first pixel, its block of filters, and its place among how many tiles in a row
#: that use that block.
TileEmitter = Callable[[list[Index], Index, Index, int], None]


class Tiled:
    """A product cut into tiles, and the order in which they run."""

    def __init__(self, frame: Frame, product: Product, tile: gemm_cost.Tile) -> None:
        self.frame, self.fn, self.product, self.tile = frame, frame.fn, product, tile
        *self.outer, height, width, filters = product.epilogue.shape
        self.rows, self.columns = Tiling(height, tile.rows), Tiling(width, tile.columns)
        self.blocks = Tiling(filters, min(filters, tile.vectors * frame.isa.lanes))
        self.width = aligned(self.blocks.tile, frame.isa.lanes)

    def over_pixels(self, packed: Array) -> View:
        """View what `pack_weights` gave as (*pixel axes, block, *taps, step, filter, depth)."""
        axes = self.product.axes
        view = View.packed(np.moveaxis(packed, 0, axes))
        return view.broadcast((*self.product.w.shape[:axes], *view.shape[axes:]))

    def each_tile(self, block_bytes: int, emit: TileEmitter) -> None:
        fn, product, blocks = self.fn, self.product, self.blocks
        pixel_axes = zip(product.epilogue.shape[:-1], product.w.strides, strict=False)
        own = max(
            (axis + 1 for axis, (n, stride) in enumerate(pixel_axes) if stride and n > 1), default=0
        )
        grid = [*self.outer[own:], self.rows.count, self.columns.count]
        tiles, pixels = math.prod(grid), math.prod(product.epilogue.shape[own:-1])
        per_pixel = min(abs(product.x.strides[-2]) or product.run, product.terms)
        input_bytes = pixels * per_pixel * product.x.dtype.itemsize
        share = gemm_cost.pixel_tiles_per_pass(tiles, input_bytes, block_bytes, blocks.count)
        passes = Tiling(tiles, share)
        with self.frame.items([*self.outer[:own], passes.count, blocks.count, share]) as item:
            *groups, pass_, block, member = item
            *outer, row, column = fn.unravel(fn.add(passes.start(fn, pass_), member), grid)
            pixel = [*groups, *outer, self.rows.start(fn, row), self.columns.start(fn, column)]
            emit(pixel, block, member, share)

    def finish(self, how: str) -> Kernel:
        name = f"gemm {how} {self.tile.rows * self.tile.columns}x{self.blocks.tile}"
        operations = 2 * math.prod(self.product.epilogue.shape) * self.product.terms
        return self.frame.finish(name, operations, self.tile.cycles * math.prod(self.outer))


class Gemm(Tiled):
    def __init__(self, frame: Frame, product: Product, step: DotStep, tile: gemm_cost.Tile) -> None:
        super().__init__(frame, product, tile)
        self.step = step
        #: The trips of each loop in a tile's sum, and the bytes by which they move x.
        self.loops = [(count, stride * step.x.itemsize) for count, stride in product.taps]
        self.loops.append((ceil_div(product.run, step.depth), step.word_bytes))
        self.replay: excess.Replay | None = None
        data = product.constant_weights()
        self.constant = data is not None
        self.w = product.w if data is None else self.over_pixels(self._packed(data))
        self.block_bytes = product.steps(step) * self.width * step.depth * self.w.dtype.itemsize

    def _packed(self, data: Array) -> Array:
        axes, step = self.product.axes, self.step
        reuse = math.prod(self.product.w.shape[:axes]) // math.prod(data.shape[:axes])
        widens = step.w == INT16 and reuse <= gemm_cost.FEW_PIXELS
        if widens and -128 <= data.min() <= data.max() < 128:
            data = data.astype(INT8)
        packed = pack_weights(data, self.blocks, self.width, step.depth)
        if step.w != INT8:
            return packed
        by_owner = np.moveaxis(packed, 0, axes)
        flat = by_owner.reshape(-1, *by_owner.shape[axes + 1 :])
        rest = excess.split(flat, step, self.frame.isa.lanes)
        if len(rest.owners):
            offsets = sum(np.ix_(*(np.arange(count) * stride for count, stride in self.loops)))
            self.replay = excess.Replay(self.frame, step, rest, np.asarray(offsets))
        return np.moveaxis(rest.main.reshape(by_owner.shape), axes, 0)

    def emit(self) -> Kernel:
        self.each_tile(self.block_bytes, self._tile)
        return self.finish(self.step.name + "+" * bool(self.replay))

    def _tile(self, pixel: list[Index], block: Index, member: Index, share: int) -> None:
        fn, frame, product = self.fn, self.frame, self.product
        first = self.blocks.start(fn, block)
        origin = [0] * len(self.outer)
        places = [(*origin, r, c) for r in range(self.tile.rows) for c in range(self.tile.columns)]
        pieces = row_points(self.blocks.tile, frame.isa.lanes)
        points = [Point((*place, start), count) for place in places for start, count in pieces]
        distances = [Point((*place, 0), 1).distance(product.x) for place in places]
        cursor = Cursor(frame, product.epilogue, [*pixel, first])
        x, prefetch = frame.pointer(product.x, pixel), None
        if self.constant:
            w = frame.pointer(self.w, [*pixel, block])
            if share > 1 and self.block_bytes * self.blocks.count > gemm_cost.FIRST_LEVEL_BYTES:
                prefetch = Prefetch.of(fn, w, self.block_bytes, member, share)
        else:
            w = frame.pointer(self.w, [*pixel, *[0] * len(self.loops), first])
        strides = self.w.strides[-len(self.loops) - 2 : -2]
        levels = [
            Level(*loop, stride * self.w.dtype.itemsize)
            for loop, stride in zip(self.loops, strides, strict=True)
        ]
        summation = Summation(fn, self.step, distances, levels, self.w.dtype)
        totals = summation.run(x, w, cursor.starts(points, self.step.total), prefetch)
        if self.replay is not None:
            owner = block
            for index, stride in zip(pixel, self.w.strides, strict=False):
                owner = fn.add(owner, fn.times(index, stride // self.block_bytes))
            totals = self.replay.run(owner, x, distances, totals)
        cursor.finish(points, totals)

"""The matrix kernel: convolutions, dense layers and matmuls, in every dtype.

A tile of pixels by vectors of filters stays in registers while the whole sum runs. Each step
loads one vector of weights per vector of filters, and broadcasts one word of x per pixel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import attrs

from qnn.codegen.emit.access import Point, row_points
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.summation import Level, Prefetch, Summation
from qnn.codegen.kernel import excess, gemm_cost
from qnn.codegen.kernel.grid import Grid
from qnn.codegen.kernel.product import Product, product_of
from qnn.codegen.kernel.strip.product import StripProduct
from qnn.codegen.llvm.text import Function, Index, Pointer
from qnn.codegen.plan.call import Call, Candidate, Copies, KernelPlan
from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import View, aligned, ceil_div
from qnn.codegen.target import DotStep, Isa
from qnn.dtypes import INT8, INT16, DType
from qnn.ir import Dim, Size, dims

#: Of an open number of tiles that meet a block of filters, this many fetch the next block.
_OPEN_SHARE = 8
_STREAM_DISTANCE = 2048


@attrs.frozen
class Gemm(KernelPlan):
    takes_open_sizes = True

    step: DotStep
    grid: Grid
    #: The trips of each loop in a tile's sum, and the bytes by which they move x.
    loops: tuple[tuple[Size, Size], ...]
    x: View
    #: Shaped (*pixel axes, block, *loops, filter, depth) if packed, and else without blocks.
    w: View
    packed: bool
    #: The list of excess weights, if there are any.
    replay: tuple[View, ...]
    epilogue: Epilogue

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        isa, copies = task.isa, Copies()
        if any(StripProduct.candidates(task)) or (product := product_of(task, copies)) is None:
            return
        options, w = [(product.step, 0.0)], product.constant_weights()
        if w is not None and product.step.w == INT8:
            options = excess.rates(w.array()[(0,) * product.axes], isa.matrix_steps, isa.lanes)
        for step, rate in options:
            for tile in product.shape.tiles(isa, step, product.epilogue.cost, rate):
                build = functools.partial(cls._calls, product, step, rate, tile, isa)
                yield Candidate(product.cost(tile, isa), build, copies)

    @classmethod
    def _calls(
        cls, product: Product, step: DotStep, rate: float, tile: gemm_cost.Tile, isa: Isa
    ) -> list[Call]:
        lanes = isa.lanes
        blocks, steps = product.blocks(tile, lanes), ceil_div(product.run, step.depth)
        taps = [(count, stride * step.x.itemsize) for count, stride in product.taps]
        loops, width = (*taps, (steps, step.word_bytes)), aligned(blocks.tile, lanes)
        w, replay, constant = product.w, tuple[View, ...](), product.constant_weights()
        if constant is not None:
            stored = _stored_dtype(product, constant, step, isa)
            limits = excess.Limits.of(step) if step.w == INT8 else None
            if limits and (rate or excess.exceeds(constant.array(), limits)):
                packing, shape = product.packing(blocks, width, step.depth, steps, constant.dtype)
                known = tuple((n, by) for n, by in map(dims.static, loops))
                packing, replay = excess.split_off(
                    packing, shape, product.axes, limits, known, lanes
                )
            else:
                packing, shape = product.packing(blocks, width, step.depth, steps, stored)
            w = product.over_pixels(packing.view(shape, stored))
        calls, packed = [], constant is not None
        for grid, when in Grid.cases(
            isa, product, tile, blocks, _block_bytes(loops, width, step, w)
        ):
            if packed and grid.rows.tile * grid.columns.tile == 1 < tile.rows * tile.columns:
                count, most = (
                    typical(blocks.count),
                    max(isa.target.registers // 2 // (tile.vectors << _lacks_partner(step, 1)), 1),
                )
                grid = attrs.evolve(grid, together=ceil_div(count, ceil_div(count, most)))
            plan = cls(step, grid, loops, product.x, w, packed, replay, product.epilogue)
            calls.append(product.call(plan, tile, when))
        return calls

    @property
    def algorithm(self) -> str:
        return f"gemm {self.step.name}{'+' * bool(self.replay)} {self.grid.tile}"

    @property
    def family(self) -> object:
        return type(self), self.step.name, bool(self.replay)

    def _streams(self, isa: Isa, weight_bytes: int) -> bool:
        """Whether a lone pixel reads each weight once, and from the second-level cache.

        From memory, the CPU's own prefetching is the faster.
        """
        is_lone, target = dims.product(self.epilogue.shape[:-1]) == 1, isa.target
        is_near = target.l1_bytes // 2 <= weight_bytes <= target.l2_bytes // 4
        return is_lone and is_near and not target.small

    def emit(self, frame: Frame) -> None:
        with self.grid.each_tile(frame) as (pixel, block, member):
            self._tile(frame, pixel, block, member)

    def _tile(self, frame: Frame, pixel: list[Index], block: Index, member: Index) -> None:
        fn, grid, lanes = frame.fn, self.grid, frame.isa.lanes
        blocks, origin = [fn.add(block, at) for at in range(grid.together)], [0] * len(grid.outer)
        firsts = [grid.blocks.start(fn, each) for each in blocks]
        places = [(*origin, r, c) for r in range(grid.rows.tile) for c in range(grid.columns.tile)]
        places += places[-1:] * _lacks_partner(self.step, len(places))
        pieces = row_points(grid.blocks.tile, lanes)
        points = [Point((*place, start), count) for place in places for start, count in pieces]
        distances = [Point((*place, 0), 1).distance(self.x) for place in places]
        cursors = [Cursor(frame, self.epilogue, [*pixel, first]) for first in firsts]
        x, prefetch, block_bytes = frame.pointer(self.x, pixel), None, 0
        if self.packed:
            size = _block_bytes(self.loops, aligned(grid.blocks.tile, lanes), self.step, self.w)
            block_bytes, count = dims.static([size, grid.blocks.count])
            w = frame.pointer(self.w, [*pixel, block])
            if (
                grid.share != 1
                and grid.together == 1
                and block_bytes * count > frame.isa.target.l1_bytes
            ):
                prefetch = _prefetch(fn, w, block_bytes, member, grid.share)
            elif self._streams(frame.isa, block_bytes * count):
                prefetch = Prefetch(w.plus(_STREAM_DISTANCE), 1)
        else:
            w = frame.pointer(self.w, [*pixel, *[0] * len(self.loops), firsts[0]])
        strides = self.w.strides[-len(self.loops) - 2 : -2]
        levels = [
            Level(*loop, stride * self.w.dtype.itemsize)
            for loop, stride in zip(self.loops, strides, strict=True)
        ]
        apart = [at * block_bytes for at in range(grid.together)]
        summation = Summation(fn, self.step, distances, levels, self.w.dtype, blocks=apart)
        starts = [start for cursor in cursors for start in cursor.starts(points, self.step.total)]
        sums = summation.by_block(summation.run(x, w, starts, prefetch))
        for owner, cursor, totals in zip(blocks, cursors, sums, strict=True):
            if self.replay:
                for index, stride in zip(pixel, self.w.strides, strict=False):
                    owner = fn.add(owner, fn.times(index, stride // block_bytes))
                totals = excess.replay(frame, self.step, self.replay, owner, x, distances, totals)
            cursor.finish(points, totals)


def _lacks_partner(step: DotStep, pixels: int) -> bool:
    """A step that takes pixels in pairs does the last of a narrow tile twice."""
    return math.isinf(step.effort(pixels, 1).arithmetic)


def _prefetch(fn: Function, w: Pointer, size: int, member: Index, share: Size) -> Prefetch:
    if isinstance(share, Dim):
        member, share = fn.at_most(member, _OPEN_SHARE - 1), _OPEN_SHARE
    return Prefetch.of(fn, w, size, member, share)


def _block_bytes(loops: tuple[tuple[Size, Size], ...], width: int, step: DotStep, w: View) -> Size:
    return dims.product(trips for trips, _ in loops) * width * step.depth * w.dtype.itemsize


def _stored_dtype(product: Product, w: View, step: DotStep, isa: Isa) -> DType:
    """Weights that few pixels share stay 8-bit in memory if they can, and widen in registers.

    Not those so few that they stay in the first-level cache, as a small recurrence's do.
    """
    reuse = dims.product(product.w.shape[: product.axes]) // dims.product(w.shape[: product.axes])
    is_near = not isa.target.small and typical(dims.product(w.shape)) <= isa.target.l1_bytes // 8
    if step.w == INT16 and typical(reuse) <= gemm_cost.FEW_PIXELS and not is_near:
        data = w.array()
        return INT8 if -128 <= data.min() <= data.max() < 128 else step.w
    return step.w

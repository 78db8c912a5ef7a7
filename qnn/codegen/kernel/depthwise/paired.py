"""The depthwise kernel for bytes on a target whose exact dot step takes two 16-bit terms.

A routine that all layers share leaves a tile's sums in scratch memory, one vector of channels after
another. The epilogue takes them from there, and so stores whole vectors of neighbouring channels.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import attrs
import numpy as np

from qnn.codegen.emit.access import Point
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.tiling import Tiling
from qnn.codegen.kernel.depthwise.tile import Tile
from qnn.codegen.llvm.text import Function, Index, Pointer
from qnn.codegen.passes.legalize import is_depthwise
from qnn.codegen.plan.call import Call, Candidate, Copies, KernelPlan
from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.packing import Packing
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import View, ceil_div
from qnn.dtypes import INT16, INT32, UINT8, Array
from qnn.ir import Size, dims
from qnn.op import prim

#: A tile's code has no loop, so these limit its length.
_MAX_SIDE, _MAX_OUTPUTS, _MAX_PRODUCTS = 8, 16, 400
#: The sums that may be under way at once, beside the pairs.
_MAX_OPEN_SUMS = 12
#: The vectors of channels whose sums are in scratch memory together.
_MAX_BLOCKS = 16
#: Results that narrow into one vector.
_BUNDLE = 4
#: Instructions, for each vector of channels and for each call of the routine.
_PER_BLOCK, _PER_CALL = 6, 100
_CANDIDATES = 2


@attrs.frozen
class _Axis:
    """Tiles whose outputs lie `spacing` apart, so that a dilated filter's windows overlap."""

    spans: Tiling[Size]
    spacing: int

    @property
    def tile(self) -> int:
        return self.spans.tile // self.spacing

    @property
    def count(self) -> Size:
        return self.spans.count * self.spacing

    def start(self, fn: Function, index: Index) -> Index:
        span, phase = fn.unravel(index, [self.spans.count, self.spacing])
        return fn.add(self.spans.start(fn, span), phase)

    def __str__(self) -> str:
        return f"{self.spans}, {self.spacing} apart"


def _axes(length: Size, spacing: int) -> list[_Axis]:
    most = min(int(max(dims.bounds(length)[0], 0)) // spacing, _MAX_SIDE)
    tiles = [_Axis(Tiling(length, tile * spacing), spacing) for tile in range(2, most + 1)]
    return [_Axis(Tiling(length, 1), 1), *tiles]


def _pack(w: Array, tile: Tile, groups: Tiling[int], blocks: Tiling[int]) -> Array:
    """Turn (channel, row, column, 1) into (group, block, weight, channel of the block, half)."""
    halves = np.zeros((len(w), len(tile.weights), 2), INT16)
    for (index, weights), half in itertools.product(enumerate(tile.weights), (0, 1)):
        for sign, (row, column) in zip((1, -1), weights[half], strict=False):
            halves[:, index, half] += sign * w[:, row, column, 0]
    channels = sum(np.ix_(groups.starts(), blocks.starts(), range(blocks.tile)))
    return np.ascontiguousarray(halves[channels].swapaxes(2, 3))


def _groups(channels: int, lanes: int) -> tuple[Tiling[int], int]:
    """The channels that are summed at once, and how many of their vectors finish together."""
    needed = ceil_div(channels, lanes)

    def cost(size: int, together: int) -> float:
        """Roughly in cycles. A bundle may fall short, and is best stored in one piece."""
        narrowing = _BUNDLE / (_BUNDLE // together * together) - together / 16
        return ceil_div(needed, size) * (size * (6 + narrowing) + 2)

    sizes = range(1, min(needed, _MAX_BLOCKS) + 1)
    choices = [(size, n) for size in sizes for n in range(1, _BUNDLE + 1) if size % n == 0]
    size, together = min(choices, key=lambda each: cost(*each))
    return Tiling(channels, min(size * lanes, channels)), together


@attrs.frozen
class PairedDepthwise(KernelPlan):
    takes_open_sizes = True

    tile: Tile
    dilation: tuple[int, ...]
    rows: _Axis
    columns: _Axis
    groups: Tiling[int]
    #: The vectors of channels that go through the epilogue together.
    together: int
    x: View
    w: View
    epilogue: Epilogue

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        op, epilogue, isa, copies = task.op, task.epilogue, task.isa, Copies()
        if epilogue is None or not isinstance(op, prim.Conv) or not isa.pairs_bytes:
            return
        x, w = task.operands[:2]
        if w.buffer.data is None or not w.is_static or (x.dtype, w.dtype) != (UINT8, INT16):
            return
        depth, tall, wide, _ = dims.static(w.shape)
        if not is_depthwise(op, w.shape, w.dtype) or depth < isa.lanes:
            return
        # The difference of two weights must fit 16 bits.
        if not -(2**14) <= w.array().min() <= w.array().max() < 2**14:
            return
        x = x if x.has_dense_rows else copies.dense(x)
        (down, across), dilation = op.strides, op.dilation
        window = Tile(tall, wide, down, across, 1, 1)
        if tall == 1:
            turn = functools.partial(View.transpose, axes=(0, 2, 1, 3))
            x, w, epilogue = turn(x), turn(w), epilogue.map_views(turn)
            window, dilation = Tile(wide, tall, across, down, 1, 1), dilation[::-1]
        groups, together = _groups(depth, isa.lanes)
        blocks = Tiling(groups.tile, isa.lanes)
        tiles = _tiles(window, dilation, epilogue, blocks.count)
        for work, tile, rows, columns in sorted(tiles, key=lambda each: each[0])[:_CANDIDATES]:
            shape = (groups.count, blocks.count, len(tile.weights), isa.lanes, 2)
            packed = Packing(_pack, w, (tile, groups, blocks)).view(shape, INT16)
            plan = cls(tile, dilation, rows, columns, groups, together, x, packed, epilogue)
            cycles = typical(epilogue.shape[0]) * groups.count * work / isa.ports
            yield Candidate(cycles, functools.partial(plan._calls, cycles), copies)

    def _calls(self, cycles: float) -> list[Call]:
        taps = self.tile.height * self.tile.width
        return [Call.of(self, 2 * dims.product(self.epilogue.shape) * taps, cycles)]

    @property
    def algorithm(self) -> str:
        return f"depthwise pairs {self.tile.rows}x{self.tile.columns}"

    def emit(self, frame: Frame) -> None:
        fn, tile, lanes = frame.fn, self.tile, frame.isa.lanes
        blocks = ceil_div(self.groups.tile, lanes)
        sums = frame.scratch(blocks * tile.rows * tile.columns * lanes * INT32.itemsize)
        grid = [self.epilogue.shape[0], self.rows.count, self.columns.count]
        with frame.items(grid) as (image, row, column), fn.loop(self.groups.count) as group:
            top, left = self.rows.start(fn, row), self.columns.start(fn, column)
            channel = self.groups.start(fn, group.index)
            corner = [image, fn.times(top, tile.down), fn.times(left, tile.across), channel]
            tile.sum(
                fn,
                frame.isa,
                x=frame.pointer(self.x, corner),
                down=self.x.strides[1] * self.dilation[0],
                across=self.x.strides[2] * self.dilation[1],
                w=frame.pointer(self.w, [group.index]),
                sums=sums,
                blocks=blocks,
                last=self.groups.tile - lanes,
            )
            self._finish(frame, sums, [image, top, left, channel])

    def _finish(self, frame: Frame, sums: Pointer, corner: list[Index]) -> None:
        fn, tile, lanes = frame.fn, self.tile, frame.isa.lanes
        size, spacing = lanes * INT32.itemsize, (self.rows.spacing, self.columns.spacing)
        blocks, block_bytes = Tiling(self.groups.tile, lanes), tile.rows * tile.columns * size
        # Only the last block steps back, and so may lie at another distance from its neighbours.
        is_ragged = blocks.length % lanes != 0 and blocks.count > self.together
        together = 1 if is_ragged else self.together
        columns = Tiling(tile.columns, min(_BUNDLE // together, tile.columns))
        rows = Tiling(tile.rows, min(_BUNDLE // together // columns.tile, tile.rows))
        places = list(itertools.product(range(rows.tile), range(columns.tile), range(together)))
        starts = blocks.starts()
        points = [
            Point((0, row * spacing[0], column * spacing[1], starts[block]), lanes)
            for row, column, block in places
        ]
        with fn.loop(blocks.count // together) as part:
            first = fn.times(part.index, together)
            image, *place, channel = *corner[:3], fn.add(corner[3], blocks.start(fn, first))
            Cursor(frame, self.epilogue, [0, 0, 0, channel]).preload(points)
            with fn.loop(rows.count) as down, fn.loop(columns.count) as across:
                top, left = rows.start(fn, down.index), columns.start(fn, across.index)
                at = fn.advance(sums, fn.add(fn.times(top, tile.columns), left), size)
                at = fn.advance(at, first, block_bytes)
                apart = [(r * tile.columns + c) * size + b * block_bytes for r, c, b in places]
                found = [fn.load(at.plus(each), INT32, lanes, fixed=False) for each in apart]
                pixel = map(fn.add, place, map(fn.times, (top, left), spacing))
                cursor = Cursor(frame, self.epilogue, [image, *pixel, channel])
                cursor.finish_from_zero(points, found)


def _tiles(
    window: Tile, dilation: tuple[int, ...], epilogue: Epilogue, blocks: int
) -> Iterator[tuple[float, Tile, _Axis, _Axis]]:
    """With the instructions for one group of channels of one image."""
    reach = ceil_div(window.width, window.across)
    # Outputs share less of their input if there is a stride, so a long tile gains less.
    most = min(_MAX_OUTPUTS // window.across, _MAX_PRODUCTS // (window.height * window.width))
    for rows, columns in itertools.product(*map(_axes, epilogue.shape[1:3], dilation)):
        tall, wide = rows.tile, columns.tile
        open_sums = min(wide, reach) * min(tall, 2) * 3 // 2
        # Each shape is a routine to compile, so a tile is tall only where it cannot be wide.
        is_usual = tall <= 2 or (tall % 2 == 0 and typical(columns.spans.length) <= 2)
        if is_usual and tall * wide <= most and open_sums <= _MAX_OPEN_SUMS:
            tile = window._replace(rows=tall, columns=wide)
            each = blocks * (tile.instructions + tall * wide * (epilogue.cost + 1) + _PER_BLOCK)
            yield (each + _PER_CALL) * typical(rows.count * columns.count), tile, rows, columns

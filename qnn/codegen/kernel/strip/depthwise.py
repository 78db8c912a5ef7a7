"""Depthwise convolutions where dot instructions are of no use, since they sum across channels.

A strip of neighbouring pixels takes one row of the filter at a time. It loads each weight and each
element of x once, widening them as it does.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

import attrs
import numpy as np

from qnn.codegen.emit.access import Point
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.pointers import opaque, walk
from qnn.codegen.emit.tiling import Tiling
from qnn.codegen.kernel.strip.product import weight_offset
from qnn.codegen.llvm.text import Pointer, Vec
from qnn.codegen.passes.legalize import is_depthwise
from qnn.codegen.plan.call import Call, Candidate, Copies, KernelPlan
from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.packing import Packing
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.views import View
from qnn.dtypes import INT8, INT16, INT32, Array, DType
from qnn.ir import dims
from qnn.op import prim

#: Filters with more taps than this get a loop over their rows.
_MAX_UNROLLED = 9
_SWAPPED = (0, 2, 1, 3)


def takes_strips(task: Task) -> bool:
    """Whether the task is for this kernel, which then beats the one that zips rows."""
    if task.isa.strip_dots is None or not isinstance(task.op, prim.Conv) or not task.is_static:
        return False
    x, w = task.operands[:2]
    narrow = task.op.dtype == INT32 and {x.dtype, w.dtype} <= {INT8, INT16}
    return narrow and w.buffer.data is not None and is_depthwise(task.op, w.shape, w.dtype)


def _pack(w: Array, channels: Tiling[int], dtype: DType) -> Array:
    """Turn (channel, row, column, 1) into (vector, row, column, lane)."""
    lanes = np.add.outer(channels.starts(), np.arange(channels.tile))
    return np.ascontiguousarray(w[..., 0][lanes].transpose(0, 2, 3, 1), dtype)


@attrs.frozen
class StripDepthwise(KernelPlan):
    """A strip lies along a row. For one along a column, the plan's views are transposed."""

    #: The elements of x from one row of the filter to the next, and from one column.
    tap_strides: tuple[int, int]
    columns: Tiling[int]
    channels: Tiling[int]
    #: Each pixel's first tap, in the epilogue's shape.
    x: View
    w: View
    epilogue: Epilogue

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        op, isa, epilogue, copies = task.op, task.isa, task.epilogue, Copies()
        if not takes_strips(task):
            return
        assert epilogue is not None
        assert isa.strip_dots is not None
        assert isinstance(op, prim.Conv)
        x, w = task.operands[:2]
        x = x if x.has_dense_rows else copies.dense(x)
        batch, down, across, _ = dims.static(x.strides)
        x = x.restride(epilogue.shape, (batch, down * op.strides[0], across * op.strides[1], 1))
        taps = (down * op.dilation[0], across * op.dilation[1])
        (depth,) = dims.static(w.shape[:1])
        channels = Tiling(depth, isa.register_lanes if depth >= isa.register_lanes else 1)
        for _ in range(2):
            images, height, width, _, _, tall, wide, _ = dims.static((*epilogue.shape, *w.shape))
            (apart,) = dims.static(x.strides[2:3])
            for pixels in range(1, width + 1):
                if pixels + min(pixels, wide) > isa.strip_dots.depthwise_registers:
                    break
                columns = Tiling(width, pixels)
                loads = wide + len(_uses(pixels, apart, wide, taps[1]))
                work = tall * (loads + pixels * wide * min(channels.tile, 2)) + 12
                strips = math.prod((images, height, columns.count, channels.count))
                cycles = strips * (work + pixels * epilogue.cost) / isa.ports
                build = functools.partial(
                    cls._calls, taps, columns, channels, x, w, epilogue, cycles
                )
                yield Candidate(cycles, build, copies)
            x, w, taps = x.transpose(_SWAPPED), w.transpose(_SWAPPED), (taps[1], taps[0])
            epilogue = epilogue.map_views(lambda view: view.transpose(_SWAPPED))

    @classmethod
    def _calls(
        cls,
        taps: tuple[int, int],
        columns: Tiling[int],
        channels: Tiling[int],
        x: View,
        w: View,
        epilogue: Epilogue,
        cycles: float,
    ) -> list[Call]:
        (tall, wide), dtype = (
            dims.static(w.shape[1:3]),
            INT8 if weight_offset(w.array(), INT8) == 0 else INT16,
        )
        shape = (channels.count, tall, wide, channels.tile)
        packed = Packing(_pack, w, (channels, dtype)).view(shape, dtype)
        plan = cls(taps, columns, channels, x, packed, epilogue)
        return [Call.of(plan, 2 * dims.product(epilogue.shape) * tall * wide, cycles)]

    @property
    def algorithm(self) -> str:
        return f"depthwise {self.x.dtype} strip of {self.columns.tile}"

    def emit(self, frame: Frame) -> None:
        fn, columns, channels = frame.fn, self.columns, self.channels
        _, tall, wide, lanes = dims.static(self.w.shape)
        points = [Point((0, 0, pixel, 0), lanes) for pixel in range(columns.tile)]
        trips = tall if tall * wide > _MAX_UNROLLED else 1
        down = self.tap_strides[0] * self.x.dtype.itemsize
        with (
            frame.items(self.epilogue.shape[:2]) as row,
            fn.loop(columns.count) as column,
            fn.loop(channels.count) as vector,
        ):
            place = [*row, columns.start(fn, column.index), channels.start(fn, vector.index)]
            cursor = Cursor(frame, self.epilogue, place, lanes)
            starts = frame.pointer(self.x, place), frame.pointer(self.w, [vector.index])
            pointers = [opaque(fn, start) for start in starts]
            with walk(fn, trips, pointers, cursor.starts(points, INT32)) as rows:
                for _ in range(tall // trips):
                    x, w = rows.pointers
                    rows.values = self._add_row(frame, rows.values, x, w)
                    rows.pointers = [x.plus(down), w.plus(wide * lanes * self.w.dtype.itemsize)]
            for point, total in zip(points, rows.values, strict=True):
                cursor.finish([point], [total])

    def _add_row(self, frame: Frame, totals: list[Vec], x: Pointer, w: Pointer) -> list[Vec]:
        fn, totals = frame.fn, list(totals)
        wide, lanes, apart = dims.static((*self.w.shape[2:], self.x.strides[2]))

        @functools.cache
        def load(start: Pointer, at: int, dtype: DType) -> Vec:
            return fn.resize(fn.load_afresh(start.plus(at * dtype.itemsize), dtype, lanes), INT32)

        for at, uses in _uses(len(totals), apart, wide, self.tap_strides[1]).items():
            for pixel, tap in uses:
                factors = load(x, at, self.x.dtype), load(w, tap * lanes, self.w.dtype)
                totals[pixel] = fn.binary("add", totals[pixel], fn.binary("mul", *factors))
                if frame.isa.strip_dots and frame.isa.strip_dots.cramped:
                    fn.settle(totals[pixel])
        return totals


def _uses(pixels: int, apart: int, taps: int, stride: int) -> dict[int, list[tuple[int, int]]]:
    """For each element of a row of x, in order, the pixels and taps that read it."""
    found: dict[int, list[tuple[int, int]]] = {}
    for pixel, tap in itertools.product(range(pixels), range(taps)):
        found.setdefault(pixel * apart + tap * stride, []).append((pixel, tap))
    return dict(sorted(found.items()))

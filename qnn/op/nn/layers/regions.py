"""Pooling of regions of an image, as two-stage detectors do."""

import functools
import itertools
import math
from typing import Literal

import attrs
import numpy as np

from qnn.dtypes import INT32, Array
from qnn.ir import Op, Shape, Tensor, Value, define_op, dims
from qnn.op import prim
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.base import require_like
from qnn.op.nn.movement.indices import checked, require_integers
from qnn.op.support.checks import require, require_rank

#: The most samples along a side of a cell.
_MOST = 4096


@define_op("nn.roi_align")
@attrs.frozen
class RoiAlign(Op):
    """Cuts `regions` (left, top, right, bottom) of the NHWC `images` of x into `size` cells.

    A cell is the "mean" of `samples` by `samples` bilinear samples, or the "max" of their weighted
    corners. With 0, it has a sample for each pixel. `scale` takes the regions to pixels. Without
    `half_pixel` they are not shifted by half a pixel, and are at least one wide and high.
    """

    size: tuple[int, ...] = attrs.field(converter=dims.as_ints)
    samples: int = 0
    scale: float = 1.0
    half_pixel: bool = True
    mode: Literal["mean", "max"] = "mean"

    def infer(self, x: Tensor, regions: Tensor, images: Tensor) -> Tensor:
        require_like(x, regions=regions)
        require_rank("x", x, 4, "NHWC")
        require_rank("images", images, 1)
        require_integers("images", images)
        fits = dims.may_match(regions.shape, (*images.shape, 4))
        require(fits, "regions", regions, "four for each image")
        require(len(self.size) == 2 and min(self.size) > 0, "size", self.size, "two, positive")
        require(0 <= self.samples <= _MOST, "samples", self.samples, f"0 to {_MOST}")
        require(self.mode in ("mean", "max"), "mode", self.mode, "mean or max")
        return Tensor((regions.shape[0], *self.size, x.shape[3]), x.dtype)

    def reference(self, x: Array, regions: Array, images: Array) -> Array:
        result = np.zeros((len(regions), *self.size, x.shape[3]), x.dtype)
        for at, *cell in np.ndindex(result.shape[:3]):
            start, end = regions[at].reshape(2, 2)[:, ::-1] * self.scale - 0.5 * self.half_pixel
            lengths = (end - start).clip(None if self.half_pixel else 1, np.inf) / self.size
            grid = (
                np.full(2, self.samples) if self.samples else np.ceil(lengths).clip(0).astype(int)
            )
            terms = []
            for sample in np.ndindex(*grid):
                point = start + (cell + (np.array(sample) + 0.5) / grid) * lengths
                for (row, one), (column, other) in itertools.product(
                    *map(_taps, point, x.shape[1:3])
                ):
                    terms.append(x[images[at], row, column] * one * other)
            if terms:
                pooled = np.max(terms, 0) if self.mode == "max" else np.sum(terms, 0) / grid.prod()
                result[(at, *cell)] = pooled
        return result


def _taps(position: float, size: int) -> list[tuple[int, float]]:
    inside, position = -1 <= position <= size, min(max(position, 0), size - 1)
    low = math.floor(position)
    return [
        (low, inside * (low + 1 - position)),
        (min(low + 1, size - 1), inside * (position - low)),
    ]


def _sample_taps(
    b: Builder, positions: Value, size: dims.Size, shape: Shape
) -> list[tuple[Value, Value]]:
    """What `_taps` gives, for many positions."""
    positions, last = b.reshape(positions, shape), b.size(size - 1, positions.dtype)
    inside = b.ge(positions, -1) & b.le(positions, last + 1)
    positions = b.select(b.gt(positions, 0), b.min(positions, last), 0)
    low = b.round(positions, "floor")
    taps = (low, 1 - (positions - low)), (b.min(low + 1, last), positions - low)
    return [(b.cast(at, INT32), b.select(inside, weight, 0)) for at, weight in taps]


@lowering(RoiAlign)
def sample_all_cells(b: Builder, op: RoiAlign, x: Value, regions: Value, images: Value) -> Value:
    (batch, height, width, channels), count = x.shape, regions.shape[0]
    column, shape = (count, 1, 1, 1), (count, *op.size, channels)
    geometry = []
    for axis in range(2):
        ends = (b.slice(regions, 1, at - axis, 1) * op.scale for at in (1, 3))
        start, end = (each - 0.5 * op.half_pixel for each in ends)
        length = (end - start if op.half_pixel else b.max(end - start, 1)) / op.size[axis]
        grid = b.broadcast(b.const(op.samples, x.dtype), length.shape)
        grid = grid if op.samples else b.select(b.gt(length, 0), b.round(length, "ceil"), 0)
        geometry += [start + b.iota(op.size[axis], x.dtype) * length, length, grid]

    def step(
        carries: list[Value], _: list[Value], given: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        (_going, index, total), (pixels, origins, down, across) = carries, given[6:]
        sample = index / across, index - index / across * across
        taps, wanted = [], b.const(True, bool)
        for axis, spread in enumerate([(count, op.size[0], 1, 1), (count, 1, op.size[1], 1)]):
            (starts, length, grid), own = (
                given[3 * axis : 3 * axis + 3],
                b.cast(sample[axis], x.dtype),
            )
            positions = starts + (own + 0.5) * length / grid
            taps.append(_sample_taps(b, positions, x.shape[1 + axis], spread))
            wanted = wanted & b.reshape(b.lt(own, grid), column)
        terms = []
        for (row, one), (at, other) in itertools.product(*taps):
            places = (origins + row) * b.size(width, INT32) + at
            terms.append(b.gather(pixels, b.reshape(places, shape[:3]), 0) * (one * other))
        combine = b.max if op.mode == "max" else Value.__add__
        total = b.select(wanted, combine(total, functools.reduce(combine, terms)), total)
        return [b.lt(index + 1, down * across), index + 1, total], []

    origins = b.reshape(b.cast(checked(b, images, batch), INT32), column) * b.size(height, INT32)
    given = [*geometry, b.reshape(x, (batch * height * width, channels)), origins]
    start = b.broadcast(b.const(-np.inf if op.mode == "max" else 0, x.dtype), shape)
    # There are as many steps as the largest region has samples in a cell.
    down, across = (
        b.max(b.reshape(b.reduce("max", b.cast(grid, INT32), [0]), ()), 1)
        for grid in geometry[2::3]
    )
    within = b.le(b.max(down, across), _MOST)
    going = prim.Check(f"a region has cells of over {_MOST} pixels")(b.const(True, bool), within)
    carries, given = [going, b.const(0, INT32), start], [*given, down, across]
    (*_, total), _ = b.scan(step, carries, [], given, length=_MOST**2, conditional=True)
    samples = b.reshape(geometry[2] * geometry[5], column)
    return b.select(b.gt(samples, 0), total if op.mode == "max" else total / samples, 0)

"""Puts convolutions and matmuls into the one form that the matrix kernel takes."""

from __future__ import annotations

import math
from collections.abc import Callable

import attrs
import numpy as np

from qnn.codegen.emit.frame import ceil_div
from qnn.codegen.plan.epilogue import Epilogue, fold_pixels
from qnn.codegen.plan.views import View, merge_axes
from qnn.codegen.target import DotStep
from qnn.dtypes import Array
from qnn.op import prim

#: Returns a dense copy of a view, in the arena.
Copy = Callable[[View], View]


@attrs.frozen
class Product:
    """For each pixel, filters times the runs of x that start at each tap."""

    #: Over (*pixel axes, filters).
    epilogue: Epilogue
    #: Each pixel's first element, in the epilogue's shape.
    x: View
    #: The count and the stride in x of each loop around a run.
    taps: tuple[tuple[int, int], ...]
    run: int
    #: Shaped (*pixel axes, *taps, run, filters). Groups and batches are pixel axes with a stride.
    w: View

    @property
    def axes(self) -> int:
        return len(self.epilogue.shape) - 1

    @property
    def terms(self) -> int:
        return math.prod(count for count, _ in self.taps) * self.run

    def constant_weights(self) -> Array | None:
        """The weights, if they are known, with a size of 1 along the pixel axes that share them."""
        w = self.w
        if w.buffer.data is None:
            return None
        pixels = [size if stride else 1 for size, stride in zip(w.shape, w.strides, strict=True)]
        return w.restride((*pixels[: self.axes], *w.shape[self.axes :]), w.strides).array()

    def steps(self, step: DotStep) -> int:
        return math.prod(count for count, _ in self.taps) * ceil_div(self.run, step.depth)


def _usable(x: View, run: int, step: DotStep, copy: Copy) -> View:
    """A last step reads past a ragged run, into elements whose weights are zero."""
    return x if x.has_dense_rows and (x.may_overread or run % step.depth == 0) else copy(x)


def from_matmul(epilogue: Epilogue, x: View, w: View, step: DotStep, copy: Copy) -> Product:
    shape, run = epilogue.shape, x.shape[-1]
    x = _usable(x, run, step, copy).broadcast((*shape[:-1], run))
    w = w.split((*w.shape[:-2], 1, *w.shape[-2:]))
    return _finished(epilogue, x.restride(shape, (*x.strides[:-1], 0)), (), run, w, step, copy)


def from_conv(
    epilogue: Epilogue, op: prim.Conv, x: View, w: View, step: DotStep, copy: Copy, lanes: int
) -> Product:
    _, height, width, depth = w.shape
    x = _usable(x, depth, step, copy)
    batch, down, across, _ = x.strides
    stride = op.strides[1]
    constant = w.buffer.data is not None
    joined = constant and (width == 1 or across * op.dilation[1] == depth)
    if joined and op.groups == 1 and across == depth and (factor := lanes // w.shape[0]) > 1:
        epilogue, w, factor = _folded(epilogue, w, stride, factor)
        width, stride = w.shape[2], stride * factor
    taps = ((height, down * op.dilation[0]), (width, across * op.dilation[1]))
    run, filters = depth, w.shape[0] // op.groups
    if joined:
        taps, run = (taps[0], (1, 0)), width * depth
        w = w.reshape((w.shape[0], height, 1, run)) or View.of(
            w.array().reshape(-1, height, 1, run)
        )
    w = w.split((op.groups, filters, 1, 1, 1, *w.shape[1:])).transpose((0, 2, 3, 4, 5, 6, 7, 1))
    pixels = epilogue.shape[:3]
    epilogue = epilogue.map_views(
        lambda view: view.split((*pixels, op.groups, filters)).transpose((3, 0, 1, 2, 4))
    )
    x = x.restride(epilogue.shape, (depth, batch, down * op.strides[0], across * stride, 0))
    return _finished(epilogue, x, taps, run, w, step, copy)


def _folded(epilogue: Epilogue, w: View, stride: int, most: int) -> tuple[Epilogue, View, int]:
    """Fill the lanes of a layer with few filters by computing neighbouring pixels as one."""
    filters, height, width, depth = w.shape
    # Zero weights would turn a neighbour's infinity into this pixel's NaN.
    for factor in range(1 if w.dtype.kind == "f" else most, 1, -1):
        if (folded := fold_pixels(epilogue, factor)) is not None:
            spread = np.zeros(
                (factor, filters, height, width + (factor - 1) * stride, depth), w.dtype
            )
            for pixel in range(factor):
                spread[pixel, :, :, pixel * stride : pixel * stride + width] = w.array()
            return folded, View.of(spread.reshape(-1, *spread.shape[2:])), factor
    return epilogue, w, 1


def _finished(
    epilogue: Epilogue,
    x: View,
    taps: tuple[tuple[int, int], ...],
    run: int,
    w: View,
    step: DotStep,
    copy: Copy,
) -> Product:
    """Merge pixel axes, and end them with two along which the weights stay the same."""
    shape, inner = epilogue.shape, w.shape[-len(taps) - 2 :]
    if w.buffer.data is None:
        w = _packed_at_run_time(w, step, copy)
    w = w.broadcast((*shape[:-1], *w.shape[-len(inner) - (w.buffer.data is None) :]))
    inner, inner_strides = w.shape[len(shape) - 1 :], w.strides[len(shape) - 1 :]
    starts = w.restride(shape, (*w.strides[: len(shape) - 1], 0))
    x, starts, *views = merge_axes([x, starts, *epilogue.views], len(shape) - 1)
    *pixels, filters = x.shape
    shared = len(pixels)
    while shared and starts.strides[shared - 1] == 0:
        shared -= 1
    pixels[shared:shared] = [1] * max(2 - (len(pixels) - shared), 0)
    x, starts, *views = (view.split((*pixels, filters)) for view in (x, starts, *views))
    w = starts.restride((*pixels, *inner), (*starts.strides[:-1], *inner_strides))
    return Product(epilogue.over(views), x, taps, run, w)


def _packed_at_run_time(w: View, step: DotStep, copy: Copy) -> View:
    """Weights that are no constants become (..., steps, filters, depth), dense in the last two."""
    *outer, run, filters = w.shape
    rank = len(outer)
    w = w.split((*outer, run // step.depth, step.depth, filters))
    w = w.transpose((*range(rank + 1), rank + 2, rank + 1))
    rows = w.reshape((*w.shape[:-2], filters * step.depth))
    return w if rows is not None and rows.has_dense_rows and w.may_overread else copy(w)

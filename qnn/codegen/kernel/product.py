"""Puts convolutions and matmuls into the one form that the matrix kernel takes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs
import numpy as np

from qnn.codegen.emit.summation import pack_weights
from qnn.codegen.emit.tiling import Tiling
from qnn.codegen.kernel import gemm_cost
from qnn.codegen.passes.legalize import is_depthwise
from qnn.codegen.plan.call import Call, Copies, KernelPlan
from qnn.codegen.plan.epilogue import Epilogue, fold_pixels
from qnn.codegen.plan.packing import Packing
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import LENGTH, typical
from qnn.codegen.plan.views import View, merge_axes
from qnn.codegen.target import DotStep, Isa
from qnn.dtypes import Array, DType
from qnn.ir import Dim, Size, dims
from qnn.ir.dims import Condition
from qnn.op import prim

#: A row of this many pixels fills a tile by itself.
_WIDE = 24


def _long(size: Size) -> int:
    return LENGTH if isinstance(size, Dim) and typical(size) < _WIDE else typical(size)


@attrs.frozen
class Product:
    """For each pixel, filters times the runs of x that start at each tap."""

    #: Over (*pixel axes, filters).
    epilogue: Epilogue
    #: Each pixel's first element, in the epilogue's shape.
    x: View
    #: The count and the stride in x of each loop around a run.
    taps: tuple[tuple[Size, Size], ...]
    run: Size
    #: Shaped (*pixel axes, *taps, run, filters). Groups and batches are pixel axes with a stride.
    w: View
    #: The dot step that x and run-time weights are laid out for.
    step: DotStep

    @property
    def axes(self) -> int:
        return len(self.epilogue.shape) - 1

    @functools.cached_property
    def terms(self) -> Size:
        return dims.product(count for count, _ in self.taps) * self.run

    @functools.cached_property
    def shape(self) -> gemm_cost.Shape:
        """What the tile is chosen for. An open axis counts as long: a short one has its own."""
        *_, height, width, filters = self.epilogue.shape
        across = _long(width)
        down = 1 if isinstance(height, Dim) and across >= _WIDE else _long(height)
        taps = typical(dims.product(count for count, _ in self.taps))
        return gemm_cost.Shape(down, across, _long(filters), taps, typical(self.run))

    def constant_weights(self) -> View | None:
        """The weights, if they are known, with a size of 1 along the pixel axes that share them."""
        w = self.w
        if w.buffer.data is None:
            return None
        pixels = [size if stride else 1 for size, stride in zip(w.shape, w.strides, strict=True)]
        return w.restride((*pixels[: self.axes], *w.shape[self.axes :]), w.strides)

    def shared_weights(self) -> View | None:
        """Those, as (*taps, run, filters), if every pixel has the same."""
        w = self.constant_weights()
        if w is None or dims.product(w.shape[: self.axes]) != 1:
            return None
        return w.split(w.shape[self.axes :])

    def blocks(self, tile: gemm_cost.Tile, lanes: int) -> Tiling[Size]:
        filters = self.epilogue.shape[-1]
        return Tiling(filters, min(self.shape.filters, tile.vectors * lanes))

    def packing(
        self, blocks: Tiling[Size], width: int, depth: int, steps: Size, dtype: DType
    ) -> tuple[Packing, tuple[int, ...]]:
        """The weights as (*pixel axes, block, *taps, step, filter, depth), and that shape."""
        w, axes = self.constant_weights(), self.axes
        assert w is not None
        shape = dims.static((*w.shape[:axes], blocks.count, *w.shape[axes:-2], steps, width, depth))
        # Axes of one element come and go with the number of pixels, which must not change the key.
        w = w.split([*(size for size in w.shape[:axes] if size != 1), *w.shape[axes:]])
        return Packing(_pack, w, (len(self.taps), blocks, width, depth, steps, dtype)), shape

    def over_pixels(self, packed: View) -> View:
        return packed.broadcast((*self.w.shape[: self.axes], *packed.shape[self.axes :]))

    def cycles(self, tile: gemm_cost.Tile) -> float:
        height, width, filters = self.shape[:3]
        return tile.cycles * (self._outputs / (height * width * filters))

    @functools.cached_property
    def _outputs(self) -> int:
        return typical(dims.product(self.epilogue.shape))

    def cost(self, tile: gemm_cost.Tile, isa: Isa) -> float:
        """The cycles with the wait for weights, and without what any kernel's epilogue takes."""
        shared = self._outputs / isa.lanes * self.epilogue.cost / isa.ports
        size = typical(self.terms) * self.shape.filters * self.step.w.itemsize
        return gemm_cost.with_cold_weights(isa, self.cycles(tile) - shared, size)

    def call(self, plan: KernelPlan, tile: gemm_cost.Tile, when: Sequence[Condition]) -> Call:
        operations = 2 * dims.product(self.epilogue.shape) * self.terms
        return Call.of(plan, operations, self.cycles(tile), when)


def _pack(
    w: Array, taps: int, blocks: Tiling[int], width: int, depth: int, steps: int, dtype: DType
) -> Array:
    packed = pack_weights(w.astype(dtype, copy=False), blocks, width, depth, steps)
    return np.moveaxis(packed, 0, w.ndim - taps - 2)


def product_of(task: Task, copies: Copies) -> Product | None:
    """None if the task is no product, or one that is not for a matrix kernel."""
    op, epilogue, isa = task.op, task.epilogue, task.isa
    if epilogue is None or not isinstance(op, prim.Conv | prim.MatMul):
        return None
    x, w = task.operands[:2]
    if w.buffer.data is not None and not _is_known(w, 4 if isinstance(op, prim.Conv) else 2):
        w = copies.dense(w)
    if w.buffer.data is not None and is_depthwise(op, w.shape, w.dtype):
        return None
    if x.dtype.itemsize == 1 and not isa.matrix_steps:
        return None
    step = isa.matrix_steps[-1] if x.dtype.itemsize == 1 else isa.step_for(w.dtype)
    if isinstance(op, prim.Conv):
        return _from_conv(epilogue, op, x, w, step, copies, isa.lanes)
    return _from_matmul(epilogue, x, w, step, copies)


def _is_known(w: View, rank: int) -> bool:
    """Whether constants can be packed: open sizes may only repeat them along the outer axes."""
    outer = [size for size, stride in zip(w.shape[:-rank], w.strides, strict=False) if stride]
    return dims.is_static((*outer, *w.shape[-rank:], *w.strides, w.offset))


def _usable(x: View, run: Size, step: DotStep, copies: Copies) -> View:
    """A last step reads past a ragged run, into elements whose weights are zero."""
    return x if x.has_dense_rows and (x.may_overread or run % step.depth == 0) else copies.dense(x)


def _from_matmul(epilogue: Epilogue, x: View, w: View, step: DotStep, copies: Copies) -> Product:
    shape, run = epilogue.shape, w.shape[-2]
    x = x.restride((*x.shape[:-1], run), x.strides)
    x = _usable(x, run, step, copies).broadcast((*shape[:-1], run))
    w = w.split((*w.shape[:-2], 1, *w.shape[-2:]))
    return _finished(epilogue, x.restride(shape, (*x.strides[:-1], 0)), (), run, w, step, copies)


def _from_conv(
    epilogue: Epilogue, op: prim.Conv, x: View, w: View, step: DotStep, copies: Copies, lanes: int
) -> Product:
    count, height, width, depth = dims.static(w.shape)
    x = _usable(x, depth, step, copies)
    if (
        x.dtype.itemsize == 1
        and not dims.is_static(x.strides[1 + (height == 1) :])
        and dims.is_static(x.shape[2 + (height == 1) :])
    ):
        x = copies.dense(x)  # excess weights are listed by their distance in x
    batch, down, across, _ = x.strides
    stride = op.strides[1]
    constant = w.buffer.data is not None
    joined = constant and (width == 1 or across * op.dilation[1] == depth)
    if joined and op.groups == 1 and across == depth and (factor := lanes // count) > 1:
        epilogue, w, factor = _folded(epilogue, w, stride, factor)
        (count, _, width, _), stride = dims.static(w.shape), stride * factor
    taps = ((height, down * op.dilation[0] * (height > 1)), (width, across * op.dilation[1]))
    run, filters = depth, count // op.groups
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
    return _finished(epilogue, x, taps, run, w, step, copies)


def _folded(epilogue: Epilogue, w: View, stride: int, most: int) -> tuple[Epilogue, View, int]:
    """Fill the lanes of a layer with few filters by computing neighbouring pixels as one."""
    filters, height, width, depth = dims.static(w.shape)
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
    taps: tuple[tuple[Size, Size], ...],
    run: Size,
    w: View,
    step: DotStep,
    copies: Copies,
) -> Product:
    """Merge pixel axes, and end them with two along which the weights stay the same."""
    shape, inner = epilogue.shape, w.shape[-len(taps) - 2 :]
    if w.buffer.data is None:
        w = _packed_at_run_time(w, step, copies)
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
    return Product(epilogue.over(views), x, taps, run, w, step)


def _packed_at_run_time(w: View, step: DotStep, copies: Copies) -> View:
    """Weights that are no constants become (..., steps, filters, depth), dense in the last two."""
    *outer, run, filters = w.shape
    rank = len(outer)
    w = w.split((*outer, run // step.depth, step.depth, filters))
    w = w.transpose((*range(rank + 1), rank + 2, rank + 1))
    rows = w.reshape((*w.shape[:-2], filters * step.depth))
    return w if rows is not None and rows.has_dense_rows and w.may_overread else copies.dense(w)

"""Primitives that sum or compare many elements. Elementwise ops fuse onto their results."""

import functools
import math
from typing import Literal, TypeAlias

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT64, INT32, INT64, Array, DType
from qnn.ir import Shape, Tensor, broadcast, define_op, dims
from qnn.op.prim.base import Primitive
from qnn.op.support import window
from qnn.op.support.checks import require, require_arithmetic, require_rank

Reduction: TypeAlias = Literal["sum", "prod", "max", "min"]
_COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.fmax,
    "min": np.fmin,
}
#: The most floats that a reduction, or a conv or matmul, adds to one running total. Past that,
#: native code sums in blocks and NumPy in float64.
SUM_BLOCK = 64
LONG_PRODUCT = 512


def neutral(kind: Reduction, dtype: DType) -> float:
    """The result of reducing no elements."""
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else dtypes.int_range(dtype)
    return {"sum": 0, "prod": 1, "max": low, "min": high}[kind]


def _check_product(dtype: DType, x: Tensor, w: Tensor, x_zero: Tensor, w_zero: Tensor) -> None:
    for role, operand, zero in (("x", x, x_zero), ("w", w, w_zero)):
        require_arithmetic(role, operand)
        if dtype.kind == "f":
            require(operand.dtype == dtype, role, operand, dtypes.name_of(dtype))
        else:
            require(dtype in (INT32, INT64), "dtype", dtype, "int32, int64 or a float")
            require(operand.dtype.kind in "iu", role, operand, "integers")
        require(zero.dtype == operand.dtype, f"{role}_zero", zero, dtypes.name_of(operand.dtype))


def _centered(x: Array, x_zero: Array, w: Array, w_zero: Array, terms: int) -> tuple[Array, Array]:
    """Both operands less their zero points, in the fastest dtype that sums them exactly."""
    if x.dtype.kind == "f":
        total = FLOAT64 if terms > LONG_PRODUCT else x.dtype
        return (x - x_zero).astype(total, copy=False), (w - w_zero).astype(total, copy=False)
    bound = terms << 8 * (x.itemsize + w.itemsize)
    wide = np.float64 if bound < 2**53 else np.int64
    return x.astype(wide) - x_zero.astype(wide), w.astype(wide) - w_zero.astype(wide)


def _wrapped(total: Array, dtype: DType) -> Array:
    return (total if dtype.kind == "f" else total.astype(np.int64)).astype(dtype)


def conv_shape(
    x: Tensor,
    w: Tensor,
    strides: tuple[int, ...],
    padding: Shape,
    dilation: tuple[int, ...],
    groups: int,
) -> Shape:
    """The result's shape, for NHWC data and OHWI weights."""
    require_rank("x", x, 4, "(NHWC)")
    require_rank("w", w, 4, "(OHWI)")
    require(isinstance(groups, int) and groups > 0, "groups", groups, "a positive integer")
    require(dims.may_equal(w.shape[0] % groups, 0), "w", w, f"filters in {groups} equal groups")
    takes = f"{w.shape[3] * groups} channels, for w of shape {w.shape} and groups={groups}"
    require(dims.may_equal(x.shape[3], w.shape[3] * groups), "x", x, takes)
    image = window.output_size(x.shape[1:3], w.shape[1:3], strides, dilation, padding)
    return (x.shape[0], *image, w.shape[0])


def convolve(
    x: Array,
    w: Array,
    strides: tuple[int, ...],
    padding: Shape,
    dilation: tuple[int, ...],
    groups: int,
) -> Array:
    """Convolve in NumPy, in the operands' own dtype, padding with zeros."""
    x = np.pad(x, [dims.static(pair) for pair in window.pad_widths(padding)])
    filters, depth = w.shape[0] // groups, w.shape[3]
    image = dims.static(window.output_size(x.shape[1:3], w.shape[1:3], strides, dilation))
    pixels = x.shape[0] * image[0] * image[1]
    total = np.zeros((pixels, groups, filters), x.dtype)
    for row, column, seen in window.taps(x, w.shape[1:3], strides, dilation):
        data = seen.reshape(pixels, groups, depth)
        tap = w[:, row, column].reshape(groups, filters, depth)
        if depth == 1:
            total += data * tap[:, :, 0]
        else:
            total += (data.swapaxes(0, 1) @ np.ascontiguousarray(tap).swapaxes(1, 2)).swapaxes(0, 1)
    return total.reshape(x.shape[0], *image, w.shape[0])


@define_op("prim.conv")
@attrs.frozen
class Conv(Primitive):
    """The sum of (x - x_zero)(w - w_zero) over each window, in `dtype`. Integer sums wrap.

    x is NHWC and w is OHWI. Taps in the padding add nothing. `x_zero` is a scalar, and `w_zero`
    a scalar or one per filter.
    """

    dtype: DType = attrs.field(converter=dtypes.as_dtype)
    strides: tuple[int, ...] = attrs.field(default=(1, 1), converter=dims.as_ints)
    padding: Shape = attrs.field(default=(0, 0, 0, 0), converter=dims.as_shape)
    dilation: tuple[int, ...] = attrs.field(default=(1, 1), converter=dims.as_ints)
    groups: int = 1

    def infer(self, x: Tensor, w: Tensor, x_zero: Tensor, w_zero: Tensor) -> Tensor:
        shape = conv_shape(x, w, self.strides, self.padding, self.dilation, self.groups)
        _check_product(self.dtype, x, w, x_zero, w_zero)
        require_rank("x_zero", x_zero, 0)
        require(w_zero.shape in ((), w.shape[:1]), "w_zero", w_zero, "one, or one per filter")
        return Tensor(shape, self.dtype)

    def evaluate(self, x: Array, w: Array, x_zero: Array, w_zero: Array) -> Array:
        x, w = _centered(x, x_zero, w, w_zero.reshape(-1, 1, 1, 1), int(np.prod(w.shape[1:])))
        total = convolve(x, w, self.strides, self.padding, self.dilation, self.groups)
        return _wrapped(total, self.dtype)


def matmul_shape(x: Tensor, w: Tensor) -> Shape:
    require(x.rank >= 2, "x", x, "rank 2 or more")
    require(w.rank >= 2, "w", w, "rank 2 or more")
    require(dims.may_equal(x.shape[-1], w.shape[-2]), "w", w, f"{x.shape[-1]} rows, for x {x}")
    return (*broadcast(x.shape[:-2], w.shape[:-2]), x.shape[-2], w.shape[-1])


@define_op("prim.matmul")
@attrs.frozen
class MatMul(Primitive):
    """(x - x_zero) @ (w - w_zero), in `dtype`. Integer sums wrap, and leading axes broadcast.

    Zero points broadcast against their operand, and may not vary along the summed axis.
    """

    dtype: DType = attrs.field(converter=dtypes.as_dtype)

    def infer(self, x: Tensor, w: Tensor, x_zero: Tensor, w_zero: Tensor) -> Tensor:
        shape = matmul_shape(x, w)
        _check_product(self.dtype, x, w, x_zero, w_zero)
        for role, operand, zero, summed in (("x_zero", x, x_zero, -1), ("w_zero", w, w_zero, -2)):
            joined = broadcast(operand.shape, zero.shape)
            fits = dims.may_match(joined, operand.shape)
            constant = (1, 1, *zero.shape)[summed] == 1
            require(fits and constant, role, zero, "a shape that is 1 along the summed axis")
        return Tensor(shape, self.dtype)

    def evaluate(self, x: Array, w: Array, x_zero: Array, w_zero: Array) -> Array:
        x, w = _centered(x, x_zero, w, w_zero, x.shape[-1])
        return _wrapped(x @ w, self.dtype)


def _check_reduction(kind: str, dtype: DType, x: Tensor) -> None:
    require(kind in _COMBINE, "kind", kind, ", ".join(_COMBINE))
    require_arithmetic("x", x)
    same_kind = (x.dtype.kind == "f") == (dtype.kind == "f") and dtype.kind != "b"
    require(same_kind and np.can_cast(x.dtype, dtype), "x", x, f"numbers that {dtype} holds")


def _running_dtype(kind: Reduction, dtype: DType, terms: int) -> DType:
    return FLOAT64 if kind == "sum" and dtype.kind == "f" and terms > SUM_BLOCK else dtype


@define_op("prim.reduce")
@attrs.frozen
class Reduce(Primitive):
    """Combine along `axes`, which stay with size 1, after widening to `dtype`.

    `max` and `min` skip NaNs. The order of a float sum or product is not defined.
    """

    kind: Reduction
    axes: tuple[int, ...] = attrs.field(converter=dims.as_ints)
    dtype: DType = attrs.field(converter=dtypes.as_dtype)

    def infer(self, x: Tensor) -> Tensor:
        _check_reduction(self.kind, self.dtype, x)
        usable = list(self.axes) == sorted(set(self.axes) & set(range(x.rank)))
        require(usable, "axes", self.axes, f"distinct axes of x {x}, in rising order")
        return Tensor([1 if at in self.axes else n for at, n in enumerate(x.shape)], self.dtype)

    def evaluate(self, x: Array) -> Array:
        start = neutral(self.kind, self.dtype)
        running = _running_dtype(self.kind, self.dtype, math.prod(x.shape[at] for at in self.axes))
        total = _COMBINE[self.kind].reduce(x, self.axes, running, keepdims=True, initial=start)
        return np.asarray(total, self.dtype)


@define_op("prim.reduce_window")
@attrs.frozen
class ReduceWindow(Primitive):
    """Combine each window of an NHWC tensor, after widening to `dtype`."""

    kind: Reduction
    dtype: DType = attrs.field(converter=dtypes.as_dtype)
    size: tuple[int, ...] = attrs.field(converter=dims.as_ints)
    strides: tuple[int, ...] = attrs.field(default=(1, 1), converter=dims.as_ints)
    dilation: tuple[int, ...] = attrs.field(default=(1, 1), converter=dims.as_ints)

    def infer(self, x: Tensor) -> Tensor:
        require_rank("x", x, 4, "(NHWC)")
        _check_reduction(self.kind, self.dtype, x)
        image = window.output_size(x.shape[1:3], self.size, self.strides, self.dilation)
        return Tensor((x.shape[0], *image, x.shape[3]), self.dtype)

    def evaluate(self, x: Array) -> Array:
        running = _running_dtype(self.kind, self.dtype, math.prod(self.size))
        taps = window.taps(x.astype(running), self.size, self.strides, self.dilation)
        start = np.asarray(neutral(self.kind, self.dtype), running)
        total = functools.reduce(_COMBINE[self.kind], (seen for _, _, seen in taps), start)
        return total.astype(self.dtype, copy=False)

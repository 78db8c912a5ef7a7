"""Quantized pools and means."""

import functools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import INT32, INT64, Array, DType
from qnn.ir import Op, QType, Shape, Size, Tensor, Value, define_op, dims
from qnn.op import nn
from qnn.op.builder import Builder, qtype_of
from qnn.op.lowering import lowering
from qnn.op.quantized.quantization import check_output, round_steps, working_float
from qnn.op.rounding import Rounding
from qnn.op.support import window
from qnn.op.support.checks import own_qtype, quantized, require, require_rank
from qnn.op.support.pool_geometry import PoolGeometry

#: The greatest sum that `_average` divides in float32.
_MOST_IN_FLOAT32 = 2**22


@attrs.frozen
class Pool(PoolGeometry):
    """A pool of quantized data."""

    def pooled_shape(self, x: Tensor) -> Shape:
        quantized("x", x)
        require_rank("x", x, 4, "(NHWC)")
        require(x.channel_axis in (None, 0, 3), "x", x, "no per-axis parameters on H or W")
        shape = self.result_shape(x)
        spans = [(taps - 1) * gap for taps, gap in zip(self.size, self.dilation, strict=True)]
        sides = zip(self.padding, spans * 2, strict=True)
        narrow = all(not isinstance(width, int) or width <= span for width, span in sides)
        require(narrow, "padding", self.padding, "widths less than the window's")
        return shape

    def taps(self, x: Array, fill: float) -> list[Array]:
        return self.padded_taps(x, self.padding, fill)


@define_op("qnn.max_pool2d")
@attrs.frozen
class MaxPool2d(Pool):
    """The greatest value in each window of quantized NHWC data. Padding takes no part.

    `padding` is top, left, bottom, right, each less than the window. Per-axis parameters may lie
    on N or C.
    """

    shares_parameters = True

    def infer(self, x: Tensor) -> Tensor:
        return Tensor(self.pooled_shape(x), x.element)

    def reference(self, x: Array) -> Array:
        return functools.reduce(np.maximum, self.taps(x, -np.inf))

    def in_float(self) -> Op:
        return nn.MaxPool2d(self.size, self.strides, self.padding, self.dilation)


@lowering(MaxPool2d)
def window_maximum(b: Builder, op: MaxPool2d, x: Value) -> Value:
    padded = b.pad(x, window.pad_widths(op.padding), dtypes.qmin(x.dtype))
    return b.reduce_window("max", padded, op.size, op.strides, op.dilation)


@define_op("qnn.avg_pool2d")
@attrs.frozen
class AvgPool2d(Pool):
    """The mean of each window of quantized NHWC data, in the type `out`.

    `padding` is top, left, bottom, right, each less than the window. It takes no part, unless
    `count_padding` makes it real zeros. Per-axis parameters may lie on N or C.
    """

    free_output = True
    out: QType = attrs.field(kw_only=True)
    rounding: Rounding = attrs.field(default=Rounding.HALF_AWAY, kw_only=True)
    count_padding: bool = attrs.field(default=False, kw_only=True)

    def infer(self, x: Tensor) -> Tensor:
        check_output(self.out, self.rounding)
        return Tensor(self.pooled_shape(x), self.out)

    def reference(self, x: Array) -> Array:
        return np.asarray(sum(self.taps(x, 0)) / self.counts(x.shape))

    def counts(self, shape: Shape) -> Array:
        """What each window's sum is divided by, shaped to broadcast against the result."""
        if self.count_padding or not any(self.padding):
            return np.asarray(math.prod(self.size))
        image, padding = dims.static(shape[1:3]), dims.static(self.padding)
        pooled = dims.static(
            window.output_size(image, self.size, self.strides, self.dilation, padding)
        )
        inside = []
        for axis in range(2):
            starts = np.arange(pooled[axis]) * self.strides[axis] - padding[axis]
            first = np.maximum(-(starts // self.dilation[axis]), 0)
            last = np.minimum(
                (image[axis] - 1 - starts) // self.dilation[axis], self.size[axis] - 1
            )
            inside.append(np.maximum(last - first + 1, 1))
        return np.asarray(np.outer(*inside)[:, :, None])

    def divisors(self, b: Builder, shape: Shape) -> Value:
        """`counts` as int32, for open sizes too."""
        is_fixed = dims.is_static((*shape[1:3], *self.padding))
        if is_fixed or self.count_padding or not any(self.padding):
            return b.const(self.counts(shape), INT32)
        ones = b.broadcast(b.const(1, INT32), (1, *shape[1:3], 1))
        padded = b.pad(ones, window.pad_widths(self.padding), 0)
        return b.max(b.reduce_window("sum", padded, self.size, self.strides, self.dilation), 1)

    def in_float(self) -> Op:
        counted = self.padding if self.count_padding else (0, 0, 0, 0)
        return nn.AveragePool2d(self.size, self.strides, self.padding, self.dilation, counted)


def _sum_dtype(x: Value, count: Size) -> DType:
    """The dtype that holds a sum of `count` entries of x, with or without their zero point."""
    return INT32 if dims.bounds(count)[1] * 256**x.dtype.itemsize <= 2**31 else INT64


def window_sums(b: Builder, op: Pool, x: Value) -> Value:
    """The sum of x less its zero point over each window, as int32 or int64."""
    count, zeros = math.prod(op.size), qtype_of(x).zero_points(4)
    dtype = _sum_dtype(x, count)
    if zeros.ndim:
        x, zeros = b.centered(x, dtype), np.asarray(0)
    padded = b.pad(x, window.pad_widths(op.padding), zeros)
    total = b.reduce_window("sum", padded, op.size, op.strides, op.dilation, dtype)
    return total - int(zeros) * count if zeros else total


def _average(
    b: Builder, op: "AvgPool2d | Mean", x: Value, total: Value, counts: Value, most: float
) -> Value:
    """Dividing last keeps a tie a tie, where the scales are equal."""
    ratios = qtype_of(x).scales(x.rank) / op.out.scales(x.rank)
    dtype = working_float(max(ratios.max(), most * 256.0**x.dtype.itemsize / 4), op.out)
    steps = b.cast(total, dtype)
    steps = steps if (ratios == 1).all() else steps * ratios
    return round_steps(b, steps / b.cast(counts, dtype), op.out, op.rounding)


@lowering(AvgPool2d)
def divide_window_sums(b: Builder, op: AvgPool2d, x: Value) -> Value:
    counts = op.divisors(b, x.shape)
    most = math.prod(op.size) if counts.data is None else int(counts.data.max())
    return _average(b, op, x, window_sums(b, op, x), counts, most)


@define_op("qnn.mean")
@attrs.frozen
class Mean(Op):
    """The mean of quantized x over distinct, non-empty `axes`, in the type `out`.

    Per-axis parameters of x may lie on any other axis.
    """

    free_output = True
    axes: tuple[int, ...] = attrs.field(converter=dims.as_ints)
    out: QType
    keepdims: bool = False
    rounding: Rounding = Rounding.HALF_AWAY

    def infer(self, x: Tensor) -> Tensor:
        quantized("x", x)
        check_output(self.out, self.rounding)
        axes = {dims.normalize_axis(axis, x.rank) for axis in self.axes}
        require(len(axes) == len(self.axes), "axes", self.axes, "each axis once")
        require(x.channel_axis not in axes, "x", x, "no per-axis parameters on a reduced axis")
        require(all(x.shape[axis] != 0 for axis in axes), "x", x, "entries to average")
        kept = [1 if at in axes else size for at, size in enumerate(x.shape)]
        dropped = [size for at, size in enumerate(x.shape) if at not in axes]
        return Tensor(kept if self.keepdims else dropped, self.out)

    def reference(self, x: Array) -> Array:
        return np.asarray(x.mean(self.axes, keepdims=self.keepdims))

    def count(self, x: Value) -> Size:
        """How many entries each mean is over."""
        return dims.product(x.shape[axis] for axis in self.axes)

    def in_float(self) -> Op:
        return nn.Mean(self.axes, self.keepdims)


def axis_sums(b: Builder, op: Mean, x: Value) -> Value:
    """The sum of x less its zero point over the axes, which stay, as int32 or int64."""
    count, zeros = op.count(x), qtype_of(x).zero_points(x.rank)
    total = b.reduce("sum", x, op.axes, _sum_dtype(x, count))
    if not zeros.any():
        return total
    return total - (zeros * count if isinstance(count, int) else b.size(count, total.dtype) * zeros)


@lowering(Mean)
def divide_axis_sums(b: Builder, op: Mean, x: Value) -> Value:
    shape = op.infer(x.type).shape
    if not op.keepdims and op.out.axis is not None:
        reduced = {axis % x.rank for axis in op.axes}
        axis = [at for at in range(x.rank) if at not in reduced][op.out.axis]
        op = attrs.evolve(op, out=attrs.evolve(op.out, axis=axis))
    total, count = axis_sums(b, op, x), op.count(x)
    counts = b.size(count, INT64)
    mean = _average(b, op, x, total, counts, dims.bounds(count)[1])
    if not isinstance(count, int):
        # The same integers as for a fixed count, which is divided in float32 if it is small.
        few = _MOST_IN_FLOAT32 // 256**x.dtype.itemsize
        narrow = _average(b, op, x, total, counts, few)
        mean = b.select(b.le(counts, few), b.raw(narrow), b.raw(mean))
    return b.reshape(b.raw(mean), shape)


def max_pool2d(
    x: Value,
    size: Sequence[int],
    *,
    strides: Sequence[int] = (1, 1),
    padding: Sequence[Size] = (0, 0, 0, 0),
    dilation: Sequence[int] = (1, 1),
) -> Value:
    """The greatest value in each window of quantized NHWC data."""
    return MaxPool2d(size, strides, padding, dilation)(x)


def avg_pool2d(
    x: Value,
    size: Sequence[int],
    out: QType | None = None,
    *,
    strides: Sequence[int] = (1, 1),
    padding: Sequence[Size] = (0, 0, 0, 0),
    count_padding: bool = False,
    rounding: Rounding = Rounding.HALF_AWAY,
) -> Value:
    """The mean of each window of quantized NHWC data, in the type `out` or that of x."""
    out = out or own_qtype(AvgPool2d, x)
    op = AvgPool2d(size, strides, padding, out=out, rounding=rounding, count_padding=count_padding)
    return op(x)


def mean(
    x: Value,
    axes: Sequence[int],
    out: QType | None = None,
    *,
    keepdims: bool = False,
    rounding: Rounding = Rounding.HALF_AWAY,
) -> Value:
    """The mean of quantized x over `axes`, in the type `out` or that of x."""
    return Mean(axes, out or own_qtype(Mean, x), keepdims, rounding)(x)

"""Quantized convolution and dense layers.

Each returns its int32 accumulator, for a separate `requantize`. Given `out`, it requantizes by
itself from a 64-bit accumulator, which is what 16-bit activations need.
"""

from collections.abc import Sequence

import attrs
import numpy as np

from qnn.dtypes import INT8, INT16, INT32, INT64, UINT8, UINT16, Array, DType
from qnn.ir import Op, QType, Shape, Size, Tensor, Value, define_op, dims
from qnn.op import nn, runtimes
from qnn.op.builder import Builder, qtype_of
from qnn.op.lowering import lowering
from qnn.op.nn.layers.linear import dense_shape
from qnn.op.prim.anchor import conv_shape, convolve
from qnn.op.quantized.quantization import check_output
from qnn.op.rounding import Rounding
from qnn.op.support.checks import per_tensor, quantized, require

NARROW = (INT8, UINT8, INT16, UINT16)


@attrs.frozen(kw_only=True)
class Linear(Op):
    """What the layers share: weights with a filter on each index of axis 0, and a bias.

    x has 8 or 16 bits and one scale; w has 8 or 16 bits, and one scale or one per filter. The
    bias holds one int32 per filter (or int64, given `out`), in the accumulator's scale.
    """

    free_output = True
    out: QType | None = None
    rounding: Rounding = Rounding.HALF_AWAY

    def result(self, shape: Shape, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        scale = per_tensor("x", x, *NARROW).scale * quantized("w", w, *NARROW).scale
        require(w.channel_axis in (None, 0), "w", w, "per-axis parameters only on axis 0")
        if bias is not None:
            require(bias.shape == w.shape[:1], "bias", bias, f"the shape {w.shape[:1]}")
            allowed = (INT32, INT64) if self.out else (INT32,)
            require(bias.dtype in allowed, "bias", bias, " or ".join(map(str, allowed)))
            if bias.qtype is not None:
                alike = np.allclose(bias.qtype.scale, scale, rtol=1e-5, atol=0)
                takes = "zero point 0, and the scale of x times that of w"
                require(alike and not np.any(bias.qtype.zero_point), "bias", bias, takes)
        if self.out is not None:
            check_output(self.out, self.rounding)
            return Tensor(shape, self.out)
        return Tensor(shape, QType(INT32, scale, 0, len(shape) - 1 if np.ndim(scale) else None))

    @property
    def accumulator(self) -> DType:
        return INT32 if self.out is None else INT64

    def finish(self, b: Builder, total: Value, x: Value, w: Value, bias: Value | None) -> Value:
        """Add the bias to the sum of products, and requantize if there is an `out`."""
        if bias is not None:
            total = total + b.cast(bias, total.dtype)
        if self.out is None:
            return total
        return b.rescale(total, qtype_of(x).scale * qtype_of(w).scale, self.out, self.rounding)

    @property
    def arithmetic(self) -> str | None:
        return runtimes.of_rescale(self.rounding)


@define_op("qnn.dense")
@attrs.frozen
class Dense(Linear):
    """x @ w.T + bias over the last axis of x, for weights shaped (out, in)."""

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.result(dense_shape(x, w), x, w, bias)

    def reference(self, x: Array, w: Array, bias: Array | float = 0.0) -> Array:
        return np.asarray(x @ w.T + bias)

    def in_float(self) -> Op:
        return nn.Dense()


@lowering(Dense)
def dense_as_matmul(b: Builder, op: Dense, x: Value, w: Value, bias: Value | None = None) -> Value:
    rows = b.reshape(x, (1, *x.shape)) if x.rank == 1 else x
    zeros = qtype_of(x).zero_point, qtype_of(w).zero_point
    total = b.matmul(rows, b.transpose(b.raw(w), (1, 0)), *zeros, dtype=op.accumulator)
    return b.reshape(op.finish(b, total, x, w, bias), (*x.shape[:-1], w.shape[0]))


@define_op("qnn.conv2d")
@attrs.frozen
class Conv2d(Linear):
    """A convolution of NHWC data with OHWI weights. Padding stands for real zeros.

    `padding` is top, left, bottom, right. A depthwise convolution has as many `groups` as x has
    channels; with a multiplier m, filter f reads channel f // m.
    """

    strides: tuple[int, ...] = attrs.field(default=(1, 1), converter=dims.as_ints)
    padding: Shape = attrs.field(default=(0, 0, 0, 0), converter=dims.as_shape)
    dilation: tuple[int, ...] = attrs.field(default=(1, 1), converter=dims.as_ints)
    groups: int = 1

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        shape = conv_shape(x, w, self.strides, self.padding, self.dilation, self.groups)
        return self.result(shape, x, w, bias)

    def reference(self, x: Array, w: Array, bias: Array | float = 0.0) -> Array:
        return convolve(x, w, self.strides, self.padding, self.dilation, self.groups) + bias

    def in_float(self) -> Op:
        return nn.Conv2d(self.strides, self.padding, self.dilation, self.groups)


@lowering(Conv2d)
def conv2d_as_conv(b: Builder, op: Conv2d, x: Value, w: Value, bias: Value | None = None) -> Value:
    total = b.conv(
        x,
        w,
        qtype_of(x).zero_point,
        qtype_of(w).zero_point,
        strides=op.strides,
        padding=op.padding,
        dilation=op.dilation,
        groups=op.groups,
        dtype=op.accumulator,
    )
    return op.finish(b, total, x, w, bias)


def dense(x: Value, w: Value, bias: Value | None = None) -> Value:
    """The int32 accumulator of a dense layer whose weights are shaped (out, in)."""
    return Dense()(x, w, *([] if bias is None else [bias]))


def conv2d(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int] = (1, 1),
    padding: Sequence[Size] = (0, 0, 0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> Value:
    """The int32 accumulator of a convolution of NHWC data with OHWI weights."""
    op = Conv2d(strides, padding, dilation, groups)
    return op(x, w, *([] if bias is None else [bias]))

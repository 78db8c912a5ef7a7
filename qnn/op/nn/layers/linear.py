"""Float convolutions and matrix products."""

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.ir import Op, Shape, Tensor, Value, define_op, dims
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.base import require_like
from qnn.op.nn.elementwise.arithmetic import Add
from qnn.op.prim.anchor import conv_shape, convolve, matmul_shape
from qnn.op.support.checks import require, require_rank
from qnn.op.support.upsampling import Upsampling


def _layer_result(shape: Shape, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    require_like(x, w=w, bias=bias)
    require(bias is None or bias.shape == w.shape[:1], "bias", bias, f"the shape {w.shape[:1]}")
    return Tensor(shape, x.dtype)


def dense_shape(x: Tensor, w: Tensor) -> Shape:
    require_rank("w", w, 2, "(out, in)")
    fits = x.rank > 0 and dims.may_equal(x.shape[-1], w.shape[1])
    require(fits, "x", x, f"a last axis of {w.shape[1]}, for w of shape {w.shape}")
    return (*x.shape[:-1], w.shape[0])


@define_op("nn.matmul")
@attrs.frozen
class MatMul(Op):
    """x @ w over the last two axes. The leading axes broadcast."""

    def infer(self, x: Tensor, w: Tensor) -> Tensor:
        require_like(x, w=w)
        return Tensor(matmul_shape(x, w), x.dtype)

    def reference(self, x: Array, w: Array) -> Array:
        return np.asarray(x @ w)


@lowering(MatMul)
def multiply_matrices(b: Builder, op: MatMul, x: Value, w: Value) -> Value:
    return b.matmul(x, w)


@define_op("nn.dense")
@attrs.frozen
class Dense(Op):
    """x @ w.T + bias over the last axis of x, for weights shaped (out, in)."""

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        return _layer_result(dense_shape(x, w), x, w, bias)

    def reference(self, x: Array, w: Array, bias: Array | float = 0.0) -> Array:
        return np.asarray(x @ w.T + bias)


@lowering(Dense)
def dense_as_matmul(b: Builder, op: Dense, x: Value, w: Value, bias: Value | None = None) -> Value:
    rows = b.reshape(x, (1, *x.shape)) if x.rank == 1 else x
    total = MatMul()(rows, b.transpose(w, (1, 0)))
    if bias is not None:
        total = Add()(total.named("matmul"), bias)
    return b.reshape(total, (*x.shape[:-1], w.shape[0]))


@attrs.frozen
class Convolution(Op):
    """The geometry of a convolution. `padding` is top, left, bottom, right."""

    strides: tuple[int, ...] = attrs.field(default=(1, 1), converter=dims.as_ints)
    padding: Shape = attrs.field(default=(0, 0, 0, 0), converter=dims.as_shape)
    dilation: tuple[int, ...] = attrs.field(default=(1, 1), converter=dims.as_ints)
    groups: int = 1


@define_op("nn.conv2d")
@attrs.frozen
class Conv2d(Convolution):
    """A convolution of NHWC data with OHWI weights, plus a bias."""

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        shape = conv_shape(x, w, self.strides, self.padding, self.dilation, self.groups)
        return _layer_result(shape, x, w, bias)

    def reference(self, x: Array, w: Array, bias: Array | float = 0.0) -> Array:
        return convolve(x, w, self.strides, self.padding, self.dilation, self.groups) + bias


@lowering(Conv2d)
def conv2d_as_conv(b: Builder, op: Conv2d, x: Value, w: Value, bias: Value | None = None) -> Value:
    total = b.conv(
        x, w, strides=op.strides, padding=op.padding, dilation=op.dilation, groups=op.groups
    )
    return total if bias is None else total + bias


@define_op("nn.conv2d_transpose")
@attrs.frozen
class Conv2dTranspose(Convolution):
    """Each NHWC pixel, times the OHWI weights, is added into the result, `strides` apart.

    `padding` is cut from the result's edges. A negative bottom or right extends the result.
    """

    @property
    def geometry(self) -> Upsampling:
        padding = dims.static(self.padding)
        cuts = (*padding[:2], *(max(end, 0) for end in padding[2:]))
        extra = tuple(max(-end, 0) for end in padding[2:])
        return Upsampling(self.strides, cuts, extra, self.dilation, self.groups)

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        return _layer_result(self.geometry.shape(x, w), x, w, bias)

    def reference(self, x: Array, w: Array, bias: Array | float = 0.0) -> Array:
        return self.geometry.scatter(x, w) + bias


@lowering(Conv2dTranspose)
def convolve_each_phase(
    b: Builder, op: Conv2dTranspose, x: Value, w: Value, bias: Value | None = None
) -> Value:
    def finish(sums: Value, filters: Array) -> Value:
        return sums if bias is None else sums + b.gather(bias, filters, 0)

    return op.geometry.build(b, x, w, x.dtype, finish)

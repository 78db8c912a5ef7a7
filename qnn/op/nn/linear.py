"""Float convolutions and matrix products."""

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.ir import Op, Shape, Tensor, Value, define_op, dims
from qnn.op.builder import Builder
from qnn.op.checks import require, require_rank
from qnn.op.linear import dense_shape
from qnn.op.lowering import lowering
from qnn.op.nn.arithmetic import Add
from qnn.op.nn.base import require_like
from qnn.op.prim.anchor import conv_shape, convolve, matmul_shape


def _layer_result(shape: Shape, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    require_like(x, w=w, bias=bias)
    require(bias is None or bias.shape == w.shape[:1], "bias", bias, f"the shape {w.shape[:1]}")
    return Tensor(shape, x.dtype)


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
        total = Add()(total.named("product"), bias)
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

    `padding` is cut from the result's edges. Where it is negative, the result is extended.
    """

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        require_rank("w", w, 4, "(OHWI)")
        require(0 not in w.shape[1:3], "w", w, "a window of one tap or more")
        pointwise = Tensor((w.shape[0], 1, 1, w.shape[3]), w.dtype)
        conv_shape(x, pointwise, self.strides, (0, 0, 0, 0), self.dilation, self.groups)
        require(len(self.padding) == 4, "padding", self.padding, "top, left, bottom, right")
        return _layer_result((x.shape[0], *self.image(x.shape, w.shape), w.shape[0]), x, w, bias)

    def image(self, x: Shape, w: Shape) -> Shape:
        """The height and width of the result, given the operands' shapes."""
        return tuple(
            (x[1 + axis] - 1) * self.strides[axis]
            + (w[1 + axis] - 1) * self.dilation[axis]
            + (1 - self.padding[axis] - self.padding[axis + 2])
            for axis in range(2)
        )

    def reference(self, x: Array, w: Array, bias: Array | float = 0.0) -> Array:
        height, width = dims.static(self.image(x.shape, w.shape))
        padding = dims.static(self.padding)
        margin = max(map(abs, padding))
        canvas = np.zeros((len(x), height + 2 * margin, width + 2 * margin, len(w)), x.dtype)
        for tap in np.ndindex(w.shape[1:3]):
            top, left = np.multiply(tap, self.dilation) + margin - padding[:2]
            weights = w[:, tap[0], tap[1], None, None]
            reached = canvas[:, top :: self.strides[0], left :: self.strides[1]]
            product = convolve(x, weights, (1, 1), (0, 0, 0, 0), (1, 1), self.groups)
            reached[:, : x.shape[1], : x.shape[2]] += product
        return canvas[:, margin : margin + height, margin : margin + width] + bias


def _dilated(b: Builder, w: Value, dilation: tuple[int, ...]) -> Value:
    """OHWI weights with zeros between their taps."""
    if dilation == (1, 1):
        return w
    (filters, rows, columns, depth), (down, across) = w.shape, dilation
    widths = [(0, 0), (0, 0), (0, down - 1), (0, 0), (0, across - 1), (0, 0)]
    spaced = b.pad(b.reshape(w, (filters, rows, 1, columns, 1, depth)), widths, 0)
    spaced = b.reshape(spaced, (filters, rows * down, columns * across, depth))
    spaced = b.slice(spaced, 1, 0, (rows - 1) * down + 1)
    return b.slice(spaced, 2, 0, (columns - 1) * across + 1)


def _phase_filters(b: Builder, w: Value, strides: tuple[int, ...], groups: int) -> Value:
    """One flipped filter for each group, position within a stride, and output channel."""
    (filters, height, width, depth), (down, across) = dims.static(w.shape), strides
    rows, columns = -(-height // down), -(-width // across)
    w = b.pad(w, [(0, 0), (0, -height % down), (0, -width % across), (0, 0)], 0)
    w = b.reshape(w, (groups, filters // groups, rows, down, columns, across, depth))
    w = b.slice(b.slice(w, 2, rows - 1, rows, -1), 4, columns - 1, columns, -1)
    w = b.transpose(w, (0, 3, 5, 1, 2, 4, 6))
    return b.reshape(w, (filters * down * across, rows, columns, depth))


@lowering(Conv2dTranspose)
def convolve_each_phase(
    b: Builder, op: Conv2dTranspose, x: Value, w: Value, bias: Value | None = None
) -> Value:
    filters = _phase_filters(b, _dilated(b, w, op.dilation), op.strides, op.groups)
    reach = [taps - 1 for taps in filters.shape[1:3]]
    phases = b.conv(x, filters, padding=(*reach, *reach), groups=op.groups)
    (batch, rows, columns, _), (down, across) = phases.shape, op.strides
    split = (batch, rows, columns, op.groups, down, across, w.shape[0] // op.groups)
    total = b.transpose(b.reshape(phases, split), (0, 1, 4, 2, 5, 3, 6))
    total = b.reshape(total, (batch, rows * down, columns * across, w.shape[0]))
    for axis, size in enumerate(op.image(x.shape, w.shape), 1):
        start = op.padding[axis - 1]
        before, after = dims.maximum(-start, 0), dims.maximum(start + size - total.shape[axis], 0)
        widths = [(before, after) if at == axis else (0, 0) for at in range(4)]
        total = b.slice(b.pad(total, widths, 0), axis, start + before, size)
    return total if bias is None else total + bias

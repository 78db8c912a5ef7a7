"""Convolutions over three spatial axes, as ones over two whose channels hold the depth's taps."""

from collections.abc import Callable

import attrs
import numpy as np

from qnn.dtypes import INT64, Array
from qnn.ir import Operand, Shape, Size, Tensor, Value, define_op, dims
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.base import Composite
from qnn.op.nn.layers.linear import Conv2d, Conv2dTranspose
from qnn.op.support import window
from qnn.op.support.checks import require, require_rank

#: Convolves NHWC data with OHWI weights.
Planar = Callable[[Value, Value], Value]


@attrs.frozen
class VolumeConvolution(Composite):
    """`padding` is front, top, left, back, bottom, right."""

    strides: tuple[int, ...] = attrs.field(default=(1, 1, 1), converter=dims.as_ints)
    padding: Shape = attrs.field(default=(0,) * 6, converter=dims.as_shape)
    dilation: tuple[int, ...] = attrs.field(default=(1, 1, 1), converter=dims.as_ints)
    groups: int = 1

    def planar(self) -> Conv2d | Conv2dTranspose:
        """What the op does along the height and the width."""
        layer = Conv2dTranspose if isinstance(self, Conv3dTranspose) else Conv2d
        padding = (*self.padding[1:3], *self.padding[4:])
        return layer(self.strides[1:], padding, self.dilation[1:], self.groups)

    def depth(self, size: Size, taps: int) -> Size:
        raise NotImplementedError

    def source(self, plane: int, tap: int) -> float:
        """The plane of x that a tap sees. A fraction, like one out of range, is none."""
        raise NotImplementedError

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        require_rank("x", x, 5, "NDHWC")
        require_rank("w", w, 5, "ODHWI")
        for role, sizes in (("strides", self.strides), ("dilation", self.dilation)):
            require(len(sizes) == 3 and min(sizes) > 0, role, sizes, "three positive integers")
        require(len(self.padding) == 6, "padding", self.padding, "six sizes")
        plane, taps = (Tensor((each.shape[0], *each.shape[2:]), each.dtype) for each in (x, w))
        batch, *rest = self.planar().infer(plane, taps, bias).shape
        return Tensor((batch, self.depth(x.shape[1], *dims.static(w.shape[1:2])), *rest), x.dtype)

    def reference(self, x: Array, w: Array, bias: Array | float = 0.0) -> Array:
        types = (Tensor(each.shape, x.dtype) for each in (x, w))
        result = np.zeros(dims.static(self.infer(*types).shape), x.dtype)
        for plane, tap in np.ndindex(result.shape[1], w.shape[1]):
            if (source := self.source(plane, tap)) in range(x.shape[1]):
                result[:, plane] += self.planar().reference(x[:, int(source)], w[:, tap])
        return result + bias


def _side_by_side(b: Builder, planes: list[Value], w: Value, convolve: Planar) -> Value:
    """Convolve in two dimensions, with what each tap along the depth sees as more channels."""
    batch, depth, *image, channels = planes[0].shape
    data = b.concat([b.reshape(each, (*each.shape, 1)) for each in planes], 5)
    data = b.reshape(data, (batch * depth, *image, channels * len(planes)))
    filters = b.transpose(w, (0, 2, 3, 4, 1))
    result = convolve(data, b.reshape(filters, (*filters.shape[:3], w.shape[4] * len(planes))))
    return b.reshape(result, (batch, depth, *result.shape[1:]))


@define_op("nn.conv3d")
@attrs.frozen
class Conv3d(VolumeConvolution):
    """A convolution of NDHWC data with ODHWI weights, plus a bias.

    `padding` is front, top, left, back, bottom, right.
    """

    def depth(self, size: Size, taps: int) -> Size:
        front, back = self.padding[::3]
        geometry = (taps, 1), (self.strides[0], 1), (self.dilation[0], 1), (front, 0, back, 0)
        return window.output_size((size, 1), *geometry)[0]

    def source(self, plane: int, tap: int) -> float:
        return plane * self.strides[0] + tap * self.dilation[0] - dims.static(self.padding)[0]

    def by_planes(self, b: Builder, x: Value, w: Value, convolve: Planar, zero: Operand) -> Value:
        """The convolution in any arithmetic. `zero` is what x is padded with."""
        (taps,), gap = dims.static(w.shape[1:2]), self.dilation[0]
        depth = self.depth(x.shape[1], taps)
        padded = b.pad(x, [(0, 0), self.padding[::3], *[(0, 0)] * 3], zero)
        planes = [b.slice(padded, 1, tap * gap, depth, self.strides[0]) for tap in range(taps)]
        return _side_by_side(b, planes, w, convolve)


@lowering(Conv3d)
def stack_planes(b: Builder, op: Conv3d, x: Value, w: Value, *bias: Value) -> Value:
    return op.by_planes(b, x, w, lambda data, filters: op.planar()(data, filters, *bias), 0)


@define_op("nn.conv3d_transpose")
@attrs.frozen
class Conv3dTranspose(VolumeConvolution):
    """`nn.conv2d_transpose` for NDHWC data and ODHWI weights."""

    def depth(self, size: Size, taps: int) -> Size:
        whole = (size - 1) * self.strides[0] + (taps - 1) * self.dilation[0] + 1
        return whole - sum(self.padding[::3])

    def source(self, plane: int, tap: int) -> float:
        return (plane + dims.static(self.padding)[0] - tap * self.dilation[0]) / self.strides[0]


@lowering(Conv3dTranspose)
def gather_planes(b: Builder, op: Conv3dTranspose, x: Value, w: Value, *bias: Value) -> Value:
    (taps,), stride = dims.static(w.shape[1:2]), op.strides[0]
    # A tap that falls between two planes, or outside, reads the plane of zeros at the end.
    padded = b.pad(x, [(0, 0), (0, 1), *[(0, 0)] * 3], 0)
    zeros, own, planes = b.size(x.shape[1], INT64), b.iota(op.depth(x.shape[1], taps), INT64), []
    for tap in range(taps):
        position = own + b.size(op.padding[0] - tap * op.dilation[0], INT64)
        found = b.ge(position, 0) & b.eq(position / stride * stride, position)
        planes.append(b.gather(padded, b.select(found, b.min(position / stride, zeros), zeros), 1))
    return _side_by_side(b, planes, w, lambda data, filters: op.planar()(data, filters, *bias))

"""Quantized transposed convolution."""

from collections.abc import Sequence

import attrs
import numpy as np

from qnn.dtypes import INT32, INT64, Array
from qnn.ir import Op, Tensor, Value, define_op, dims
from qnn.op import nn
from qnn.op.builder import Builder, qtype_of
from qnn.op.lowering import lowering
from qnn.op.quantized.layers.linear import Linear
from qnn.op.support.checks import per_tensor
from qnn.op.support.upsampling import Upsampling


@define_op("qnn.conv2d_transpose")
@attrs.frozen
class Conv2dTranspose(Linear):
    """Each pixel of NHWC x adds its multiple of the OHWI filters to the result, `strides` apart.

    `padding` (top, left, bottom, right) is cut from the result, and `output_padding` extends it
    at the bottom and the right.
    """

    strides: tuple[int, ...] = attrs.field(default=(1, 1), converter=dims.as_ints)
    padding: tuple[int, ...] = attrs.field(default=(0, 0, 0, 0), converter=dims.as_ints)
    output_padding: tuple[int, ...] = attrs.field(default=(0, 0), converter=dims.as_ints)
    dilation: tuple[int, ...] = attrs.field(default=(1, 1), converter=dims.as_ints)
    groups: int = 1

    @property
    def geometry(self) -> Upsampling:
        return Upsampling(
            self.strides, self.padding, self.output_padding, self.dilation, self.groups
        )

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        result = self.result(self.geometry.shape(x, w), x, w, bias)
        if self.out is not None:
            per_tensor("out", result)
        return result

    def reference(self, x: Array, w: Array, bias: Array | float = 0.0) -> Array:
        return self.geometry.scatter(x, w) + bias

    def in_float(self) -> Op:
        ends = (
            cut - extra for cut, extra in zip(self.padding[2:], self.output_padding, strict=True)
        )
        return nn.Conv2dTranspose(
            self.strides, (*self.padding[:2], *ends), self.dilation, self.groups
        )


@lowering(Conv2dTranspose)
def convolve_each_phase(
    b: Builder, op: Conv2dTranspose, x: Value, w: Value, bias: Value | None = None
) -> Value:
    def finish(sums: Value, filters: Array) -> Value:
        if bias is not None:
            sums = sums + b.cast(b.gather(b.raw(bias), filters, 0), sums.dtype)
        if op.out is None:
            return sums
        scale = qtype_of(x).scale * qtype_of(w).scale
        return b.rescale(sums, scale[filters] if np.ndim(scale) else scale, op.out, op.rounding)

    wide = any(v is not None and v.dtype.itemsize in (2, 8) for v in (x, w, bias))
    return op.geometry.build(b, x, w, INT64 if wide and op.out else INT32, finish)


def conv2d_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0, 0, 0),
    output_padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> Value:
    """The int32 accumulator of a transposed convolution of NHWC data with OHWI weights."""
    op = Conv2dTranspose(strides, padding, output_padding, dilation, groups)
    return op(x, w, *([] if bias is None else [bias]))

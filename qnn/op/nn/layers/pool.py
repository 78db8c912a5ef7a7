"""Float pooling over the height and width of NHWC data."""

import functools

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.ir import Shape, Tensor, Value, define_op, dims
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.base import require_like
from qnn.op.support import window
from qnn.op.support.checks import require, require_rank
from qnn.op.support.pool_geometry import PoolGeometry


@attrs.frozen
class Pool(PoolGeometry):
    """A pool of floats."""

    def infer(self, x: Tensor) -> Tensor:
        require_like(x)
        require_rank("x", x, 4, "(NHWC)")
        return Tensor(self.result_shape(x), x.dtype)

    def combine(self, function: np.ufunc, x: Array, padding: Shape, fill: float) -> Array:
        return functools.reduce(function, self.padded_taps(x, padding, fill))


@define_op("nn.max_pool2d")
@attrs.frozen
class MaxPool2d(Pool):
    """The greatest element of each window. Padding takes no part."""

    shares_parameters = True

    def reference(self, x: Array) -> Array:
        return self.combine(np.maximum, x, self.padding, -np.inf)


@lowering(MaxPool2d)
def greatest_in_window(b: Builder, op: MaxPool2d, x: Value) -> Value:
    padded = b.pad(x, window.pad_widths(op.padding), -np.inf)
    return b.reduce_window("max", padded, op.size, op.strides, op.dilation)


@define_op("nn.average_pool2d")
@attrs.frozen
class AveragePool2d(Pool):
    """The mean of each window. Of `padding`, only the `counted` part takes part, as zeros."""

    counted: Shape = attrs.field(default=(0, 0, 0, 0), converter=dims.as_shape)

    def infer(self, x: Tensor) -> Tensor:
        result = super().infer(x)
        inside = len(self.counted) == 4 and all(
            not isinstance(size, int) or size >= 0 for size in (*self.counted, *self.uncounted)
        )
        require(inside, "counted", self.counted, f"a part of the padding {self.padding}")
        return result

    @property
    def uncounted(self) -> Shape:
        return tuple(whole - part for whole, part in zip(self.padding, self.counted, strict=True))

    def counted_image(self, shape: Shape) -> Shape:
        top, left, bottom, right = self.counted
        return (1, shape[1] + top + bottom, shape[2] + left + right, 1)

    def counts(self, shape: Shape) -> Array:
        """How many cells of each window take part, for an x of this shape."""
        ones = np.ones(dims.static(self.counted_image(shape)), np.float32)
        return self.combine(np.add, ones, self.uncounted, 0)

    def reference(self, x: Array) -> Array:
        return np.asarray(self.combine(np.add, x, self.padding, 0) / self.counts(x.shape))


@lowering(AveragePool2d)
def sum_and_divide(b: Builder, op: AveragePool2d, x: Value) -> Value:
    def sums(values: Value, padding: Shape) -> Value:
        padded = b.pad(values, window.pad_widths(padding), 0)
        return b.reduce_window("sum", padded, op.size, op.strides, op.dilation)

    total = sums(x, op.padding)
    if op.padding == op.counted:
        return total / (op.size[0] * op.size[1])
    if dims.is_static(x.shape[1:3]):
        return total / op.counts(x.shape)
    return total / sums(b.broadcast(b.const(1, x.dtype), op.counted_image(x.shape)), op.uncounted)

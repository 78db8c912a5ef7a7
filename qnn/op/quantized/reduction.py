"""Quantized sums and products along axes."""

import attrs
import numpy as np

from qnn.dtypes import INT32, INT64, Array
from qnn.ir import Op, QType, Size, Tensor, Value, define_op, dims
from qnn.op import nn
from qnn.op.builder import Builder, qtype_of
from qnn.op.lowering import lowering
from qnn.op.nn.reduction import reduced_shape, sorted_axes
from qnn.op.quantized.layers.linear import NARROW
from qnn.op.quantized.quantization import check_output
from qnn.op.rounding import Rounding
from qnn.op.support.checks import per_tensor, require


@attrs.frozen
class Reduce(Op):
    """What the ops share: x has 8 or 16 bits, and x and `out` have one scale each."""

    axes: tuple[int, ...] = attrs.field(converter=dims.as_ints)
    out: QType
    keepdims: bool = False
    rounding: Rounding = Rounding.HALF_AWAY

    def infer(self, x: Tensor) -> Tensor:
        per_tensor("x", x, *NARROW)
        check_output(self.out, self.rounding)
        require(self.out.channels is None, "out", self.out, "one scale and zero point")
        return Tensor(reduced_shape(x.shape, self.axes, self.keepdims), self.out)

    def count(self, x: Value) -> Size:
        """How many elements go into each result."""
        sizes = [x.shape[axis] for axis in sorted_axes(self.axes, x.rank)]
        return dims.product(sizes)


@define_op("qnn.sum")
@attrs.frozen
class Sum(Reduce):
    """The sum along `axes`, in the type `out`."""

    free_output = True

    def reference(self, x: Array) -> Array:
        return np.asarray(x.sum(sorted_axes(self.axes, x.ndim), keepdims=self.keepdims))

    def in_float(self) -> Op:
        return nn.Sum(self.axes, self.keepdims)


@lowering(Sum)
def rescale_total(b: Builder, op: Sum, x: Value) -> Value:
    count, qtype = op.count(x), qtype_of(x)
    wide = INT32 if dims.bounds(count)[1] * 256**x.dtype.itemsize < 2**31 else INT64
    total = b.reduce("sum", x, op.axes, wide) - b.size(qtype.zero_point * count, wide)
    result = b.rescale(total, qtype.scale, op.out, op.rounding)
    return b.reshape(result, reduced_shape(x.shape, op.axes, op.keepdims))


@define_op("qnn.prod")
@attrs.frozen
class Prod(Reduce):
    """The product along `axes`, in the type `out`.

    As in TFLite, each of the n factors brings the nth root of the rescale, and is rounded with it.
    """

    def infer(self, x: Tensor) -> Tensor:
        require(0 not in x.shape, "x", x, "elements to multiply")
        return Reduce.infer(self, x)

    def reference(self, x: Array) -> Array:
        return np.asarray(x.prod(sorted_axes(self.axes, x.ndim), keepdims=self.keepdims))

    def in_float(self) -> Op:
        return nn.Prod(self.axes, self.keepdims)


@lowering(Prod)
def rescale_at_each_factor(b: Builder, op: Prod, x: Value) -> Value:
    (count,), axes = dims.static([op.count(x)]), sorted_axes(op.axes, x.rank)
    ratio = qtype_of(x).scale / op.out.scale ** (1 / count)
    shape = reduced_shape(x.shape, axes, op.keepdims)
    order = (*axes, *(axis for axis in range(x.rank) if axis not in axes))
    factors = b.reshape(b.transpose(b.centered(x, INT64), order), (count, *shape))

    def step(
        carries: list[Value], entries: list[Value], _: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        scaled = b.multiply(carries[0] * entries[0], ratio, op.rounding)
        return [b.cast(b.saturate(scaled, INT32), INT64)], []

    product = b.reshape(b.slice(factors, 0, 0, 1), shape)
    if count > 1:
        (product,), _ = b.scan(step, [product], [b.slice(factors, 0, 1, count - 1)])
    return b.narrow(b.multiply(product, ratio, op.rounding), op.out)

"""Float reductions along any axes."""

from typing import ClassVar

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, Array, DType
from qnn.ir import Op, Shape, Tensor, Value, define_op, dims
from qnn.op import prim
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.base import require_like
from qnn.op.prim.anchor import Reduction
from qnn.op.support.checks import require


def sorted_axes(axes: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """The axes counted from the front, each once."""
    return tuple(sorted({dims.normalize_axis(axis, rank) for axis in axes}))


def reduced_shape(shape: Shape, axes: tuple[int, ...], keepdims: bool) -> Shape:
    gone = sorted_axes(axes, len(shape))
    return tuple(1 if at in gone else n for at, n in enumerate(shape) if keepdims or at not in gone)


@attrs.frozen
class Reduce(Op):
    """Combines elements along `axes`, which stay with size 1 under `keepdims`."""

    kind: ClassVar[Reduction]
    axes: tuple[int, ...] = attrs.field(converter=dims.as_ints)
    keepdims: bool = False

    def infer(self, x: Tensor) -> Tensor:
        require_like(x)
        return Tensor(reduced_shape(x.shape, self.axes, self.keepdims), x.dtype)

    def reference(self, x: Array) -> Array:
        combined = prim.Reduce(self.kind, sorted_axes(self.axes, x.ndim), x.dtype).evaluate(x)
        return combined.reshape(dims.static(reduced_shape(x.shape, self.axes, self.keepdims)))


@define_op("nn.sum")
@attrs.frozen
class Sum(Reduce):
    """The sum along `axes`."""

    kind = "sum"


@define_op("nn.prod")
@attrs.frozen
class Prod(Reduce):
    """The product along `axes`."""

    kind = "prod"


@define_op("nn.reduce_max")
@attrs.frozen
class ReduceMax(Reduce):
    """The greatest element along `axes`."""

    kind = "max"
    shares_parameters = True


@define_op("nn.reduce_min")
@attrs.frozen
class ReduceMin(Reduce):
    """The least element along `axes`."""

    kind = "min"
    shares_parameters = True


@lowering(Sum)
@lowering(Prod)
@lowering(ReduceMax)
@lowering(ReduceMin)
def reduce_axes(b: Builder, op: Reduce, x: Value) -> Value:
    return b.reshape(b.reduce(op.kind, x, op.axes), reduced_shape(x.shape, op.axes, op.keepdims))


@define_op("nn.mean")
@attrs.frozen
class Mean(Reduce):
    """The mean along `axes`."""

    kind = "sum"

    def reference(self, x: Array) -> Array:
        return np.asarray(x.mean(sorted_axes(self.axes, x.ndim), keepdims=self.keepdims))


@lowering(Mean)
def divide_sum(b: Builder, op: Mean, x: Value) -> Value:
    count = dims.product(x.shape[axis] for axis in sorted_axes(op.axes, x.rank))
    mean = b.reduce("sum", x, op.axes) / b.size(count, x.dtype)
    return b.reshape(mean, reduced_shape(x.shape, op.axes, op.keepdims))


@attrs.frozen
class ArgReduce(Op):
    """Finds the first extreme element along `axis`, or the `last`. A NaN counts as extreme.

    x may hold integers too, quantized or not.
    """

    kind: ClassVar[Reduction]
    axis: int
    keepdims: bool = False
    last: bool = False
    dtype: DType = attrs.field(default=INT64, converter=dtypes.as_dtype)

    def infer(self, x: Tensor) -> Tensor:
        shape = reduced_shape(x.shape, (self.axis,), self.keepdims)
        usable = x.dtype != BOOL and x.shape[self.axis] != 0 and x.channel_axis is None
        require(usable, "x", x, f"numbers of one scale along axis {self.axis}")
        require(self.dtype in (INT32, INT64), "dtype", self.dtype, "int32 or int64")
        return Tensor(shape, self.dtype)

    def reference(self, x: Array) -> Array:
        find = np.argmax if self.kind == "max" else np.argmin
        found = find(np.flip(x, self.axis) if self.last else x, self.axis, keepdims=self.keepdims)
        return np.asarray(x.shape[self.axis] - 1 - found if self.last else found, self.dtype)


@define_op("nn.arg_max")
@attrs.frozen
class ArgMax(ArgReduce):
    """The index of the greatest element along `axis`."""

    kind = "max"


@define_op("nn.arg_min")
@attrs.frozen
class ArgMin(ArgReduce):
    """The index of the least element along `axis`."""

    kind = "min"


@lowering(ArgMax)
@lowering(ArgMin)
def find_extreme(b: Builder, op: ArgReduce, x: Value) -> Value:
    axis = op.axis % x.rank
    length = x.shape[axis]
    positions = b.reshape(b.iota(length), (length, *[1] * (x.rank - 1 - axis)))
    if x.dtype in (INT8, UINT8) and isinstance(length, int) and 0 < length <= 256:
        # One reduction finds both the byte and its position, which settles ties.
        flip, word = 255 * ((op.kind == "max") != op.last), INT16 if x.dtype == INT8 else UINT16
        keys = (b.cast(x, word) << 8) | b.cast(positions ^ flip, word)
        index = (b.reduce(op.kind, keys, [axis]) & 255) ^ flip
    else:
        found = b.eq(x, b.reduce(op.kind, x, [axis]))
        if x.dtype.kind == "f":
            found = found | b.ne(x, x)
        candidates = b.select(found, positions, 0 if op.last else dtypes.qmax(INT32))
        index = b.reduce("max" if op.last else "min", candidates, [axis])
    return b.reshape(b.cast(index, op.dtype), reduced_shape(x.shape, (axis,), op.keepdims))

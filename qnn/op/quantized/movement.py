"""Joining, padding and rearranging quantized tensors."""

from collections.abc import Sequence

import attrs
import numpy as np

from qnn.dtypes import BOOL, Array
from qnn.errors import GraphError
from qnn.ir import Op, Operand, QType, Shape, Size, Tensor, Value, define_op, dims
from qnn.op import nn, prim
from qnn.op.builder import Builder, qtype_of
from qnn.op.lowering import lowering
from qnn.op.prim.movement import as_widths, joined_shape, padded_shape
from qnn.op.quantized.quantization import Requantize, check_output
from qnn.op.rounding import Rounding
from qnn.op.support.checks import own_qtype, quantized, require


@define_op("qnn.concatenate")
@attrs.frozen
class Concatenate(Op):
    """Quantized operands joined along `axis`. Those not of the type `out` are requantized.

    Per-axis parameters of `out` may lie on any other axis.
    """

    shares_parameters = True
    axis: int
    out: QType
    rounding: Rounding = Rounding.HALF_AWAY

    def infer(self, *parts: Tensor) -> Tensor:
        for index, part in enumerate(parts):
            quantized(f"operand {index}", part)
        check_output(self.out, self.rounding)
        result = Tensor(joined_shape(parts, self.axis), self.out)
        across = result.channel_axis != self.axis % result.rank
        require(across, "out", self.out, "no per-axis parameters on the joined axis")
        return result

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def in_float(self) -> Op:
        return prim.Concat(self.axis)


@lowering(Concatenate)
def requantize_and_join(b: Builder, op: Concatenate, *parts: Value) -> Value:
    requantize = Requantize(op.out, op.rounding)
    return b.concat([x if x.qtype == op.out else requantize(x) for x in parts], op.axis)


@define_op("qnn.pad")
@attrs.frozen
class Pad(Op):
    """Quantized x inside a border of the real number `value`.

    `widths` has a (before, after) pair per axis. Per-axis parameters may lie on an unpadded axis.
    """

    shares_parameters = True
    widths: tuple[Shape, ...] = attrs.field(converter=as_widths)
    value: float = 0.0

    def infer(self, x: Tensor) -> Tensor:
        qtype, shape = quantized("x", x), padded_shape(x, self.widths)
        require(isinstance(self.value, int | float | np.number), "value", self.value, "a number")
        whole = x.channel_axis is None or self.widths[x.channel_axis] == (0, 0)
        require(whole, "x", x, "no per-axis parameters on a padded axis")
        return Tensor(shape, qtype)

    def reference(self, x: Array) -> Array:
        widths = [dims.static(pair) for pair in self.widths]
        return np.pad(x, widths, constant_values=self.value) if widths else x

    def in_float(self) -> Op:
        return nn.Pad(self.widths, value=self.value)


@lowering(Pad)
def pad_with_stored_value(b: Builder, op: Pad, x: Value) -> Value:
    fills = qtype_of(x).from_real(np.full([1] * x.rank, op.value))
    padded = b.pad(x, op.widths, fills.flat[0])
    if (fills == fills.flat[0]).all():
        return padded
    inside = b.pad(b.broadcast(b.const(True, BOOL), x.shape), op.widths, False)
    return b.select(inside, padded, fills)


def concatenate(
    parts: Sequence[Value],
    axis: int,
    out: QType | None = None,
    *,
    rounding: Rounding = Rounding.HALF_AWAY,
) -> Value:
    """Join quantized values along `axis`, in the type `out` or that of the first."""
    if not isinstance(parts, Sequence) or not parts:
        raise GraphError(f"qnn.concatenate: parts is {parts!r}; takes a list of one or more values")
    return Concatenate(axis, out or own_qtype(Concatenate, parts[0]), rounding)(*parts)


def pad(x: Value, widths: Sequence[Sequence[Size]], value: float = 0.0) -> Value:
    """Put a border of the real number `value` around quantized x."""
    return Pad(widths, value)(x)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """The same elements under another shape, of which one size may be -1. Keeps any QType."""
    return prim.Reshape(shape)(x)


def transpose(x: Value, axes: Sequence[int]) -> Value:
    """Make axis i of the result axis `axes[i]` of x. Keeps any QType."""
    return prim.Transpose(axes)(x)


def slice(x: Value, axis: int, start: Size, size: Size, step: int = 1) -> Value:
    """`size` entries of one axis from `start`, `step` apart. Keeps any QType."""
    if not isinstance(x, Value):
        raise GraphError(f"prim.slice: x is a {type(x).__name__}; takes a value")
    return Builder().slice(x, axis, start, size, step)


def gather(x: Value, indices: Operand, axis: int = 0) -> Value:
    """The entries of `axis` at `indices`, as in `numpy.take`, none negative. Keeps any QType."""
    return Builder().gather(x, indices, axis)

"""Padding with a number, or with the tensor's own elements."""

from typing import Literal, TypeAlias, get_args

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.ir import Op, Shape, Size, Tensor, Value, define_op, dims
from qnn.op import prim
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.prim.movement import as_widths
from qnn.op.support.checks import require

PadMode: TypeAlias = Literal["constant", "reflect", "symmetric", "edge", "wrap"]


@define_op("nn.pad")
@attrs.frozen
class Pad(Op):
    """`numpy.pad`. `widths` has a (before, after) pair per axis.

    The constant is `value`, and needs a float x. The other modes move elements of any type.
    """

    shares_parameters = True
    widths: tuple[Shape, ...] = attrs.field(converter=as_widths)
    mode: PadMode = "constant"
    value: float = 0.0

    def infer(self, x: Tensor) -> Tensor:
        require(self.mode in get_args(PadMode), "mode", self.mode, ", ".join(get_args(PadMode)))
        result = prim.Pad(self.widths).infer(x, Tensor((), x.dtype))
        if self.mode == "constant":
            require(x.dtype.kind == "f", "x", x, "a float tensor")
        else:
            pairs = zip(x.shape, result.shape, strict=True)
            require(all(old != 0 or new == 0 for old, new in pairs), "x", x, "elements to repeat")
        return result

    def reference(self, x: Array) -> Array:
        widths = [dims.static(pair) for pair in self.widths]
        if self.mode == "constant":
            return np.pad(x, widths, constant_values=self.value)
        return np.pad(x, widths, self.mode)


def _sources(b: Builder, mode: PadMode, size: Size, before: Size, after: Size) -> Value:
    """For each position of a padded axis, the index of the element that goes there."""
    last = b.size(size - 1, np.int32)
    position = b.iota(before + size + after) - b.size(before, np.int32)
    if mode == "edge":
        return b.clamp(position, 0, last)
    length = {"wrap": size, "symmetric": 2 * size, "reflect": dims.maximum(2 * size - 2, 1)}[mode]
    period = b.size(length, np.int32)
    phase = position - position / period * period
    phase = b.select(b.lt(phase, 0), phase + period, phase)
    return b.select(b.gt(phase, last), period - phase - int(mode == "symmetric"), phase)


@lowering(Pad)
def fill_border(b: Builder, op: Pad, x: Value) -> Value:
    if op.mode == "constant":
        return b.pad(x, op.widths, op.value)
    for axis, (before, after) in enumerate(op.widths):
        if (before, after) != (0, 0):
            x = b.gather(x, _sources(b, op.mode, x.shape[axis], before, after), axis)
    return x

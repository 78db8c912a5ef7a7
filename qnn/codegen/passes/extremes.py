"""Lets dynamic quantization find both ends of a tensor's range in one pass, on all threads."""

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, Array
from qnn.ir import Tensor, Value, dims
from qnn.op import prim
from qnn.op.builder import Builder, Declined
from qnn.op.compat.onnxruntime.dynamic import DynamicQuantize, quantize_between
from qnn.op.lowering import lowering

PARTS = 16
#: Below this many elements, a kernel more costs as much as a pass less saves.
_LEAST = 4096


@attrs.frozen
class Extremes(prim.Primitive):
    """Two rows, whose least and greatest entries are those of x and 0. NaN is passed over."""

    name = "cpu.extremes"

    def infer(self, x: Tensor) -> Tensor:
        return Tensor((2, PARTS), FLOAT32)

    def evaluate(self, x: Array) -> Array:
        ends = [[np.fmin.reduce(x, initial=0)], [np.fmax.reduce(x, initial=0)]]
        return np.array(ends, FLOAT32).repeat(PARTS, 1)


@lowering(DynamicQuantize)
def measure_in_one_pass(b: Builder, op: DynamicQuantize, x: Value) -> tuple[Value, ...] | Declined:
    count = dims.product(x.shape)
    if not b.is_native or dims.bounds(count)[1] < _LEAST:
        return b.decline("it pays in native code, for a large tensor")
    ends = Extremes()(b.reshape(x, (count,)))
    return quantize_between(b, x, b.slice(ends, 0, 0, 1), b.slice(ends, 0, 1, 1))

"""Rounding to the 16-bit float types, which qnn holds as float32."""

from typing import Literal

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, INT32, Array
from qnn.ir import Tensor, Value, define_op
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.base import Unary
from qnn.op.support.checks import require

#: The bits of the fraction, and the least and the greatest exponent of a normal number.
_FORMATS = {"float16": (10, -14, 15), "bfloat16": (7, -126, 127)}


@define_op("nn.narrow")
@attrs.frozen
class Narrow(Unary):
    """The nearest float16 or bfloat16, as a float32. Ties go to even, and overflow to infinity."""

    dtypes = (FLOAT32,)
    to: Literal["float16", "bfloat16"] = "float16"

    def infer(self, x: Tensor) -> Tensor:
        require(self.to in _FORMATS, "to", self.to, " or ".join(_FORMATS))
        return super().infer(x)

    def reference(self, x: Array) -> Array:
        bits, least, greatest = _FORMATS[self.to]
        step = 2.0 ** (np.maximum(np.frexp(x)[1] - 1, least) - bits)
        rounded = np.rint(x / step) * step
        overflows = np.abs(rounded) >= 2.0 ** (greatest + 1)
        return np.where(overflows, np.copysign(np.inf, x), rounded).astype(x.dtype)


@lowering(Narrow)
def round_within_binade(b: Builder, op: Narrow, x: Value) -> Value:
    bits, least, greatest = _FORMATS[op.to]
    binade = b.bitcast(b.bitcast(x, INT32) & 0x7F800000, FLOAT32)
    binade = b.clamp(binade, 2.0**least, 2.0**greatest)
    rounded = b.round(x / binade * 2.0**bits, "even") * 2.0**-bits * binade
    return b.select(b.gt(b.abs(rounded), (2 - 2.0**-bits) * 2.0**greatest), x * np.inf, rounded)

"""The clamping activations."""

import math

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT32, Array
from qnn.ir import Op, QType, Tensor, Value, define_op
from qnn.op import nn
from qnn.op.builder import Builder, qtype_of
from qnn.op.lowering import lowering
from qnn.op.support.checks import quantized, require


@define_op("qnn.clip")
@attrs.frozen
class Clip(Op):
    """Any quantized x, held between the real numbers `low` and `high`.

    The bounds are quantized as `quantize` would quantize them from float32.
    """

    shares_parameters = True
    low: float = -math.inf
    high: float = math.inf

    def infer(self, x: Tensor) -> Tensor:
        quantized("x", x)
        bounds = (self.low, self.high)
        numbers = all(isinstance(bound, int | float | np.number) for bound in bounds)
        require(numbers and self.low <= self.high, "(low, high)", bounds, "numbers, in order")
        return x

    def reference(self, x: Array) -> Array:
        return np.asarray(np.clip(x, self.low, self.high))

    def bounds(self, qtype: QType, rank: int) -> tuple[Array, Array]:
        """The least and the greatest stored integer, shaped to broadcast against x."""
        scales, zeros = qtype.scales(rank), qtype.zero_points(rank)

        def stored(bound: float) -> Array:
            with np.errstate(all="ignore"):
                steps = bound / scales
                if qtype.dtype.itemsize < 4:
                    narrow = np.float32(bound) / scales.astype(FLOAT32)
                    steps = np.where(np.isfinite(narrow), narrow, steps)
            nearest = dtypes.round_away_from_zero(steps) + zeros
            return np.asarray(np.clip(nearest, *qtype.range)).astype(qtype.dtype)

        return stored(self.low), stored(self.high)

    def in_float(self) -> Op:
        return nn.Relu() if self == Clip(0.0) else nn.Clip(self.low, self.high)


@lowering(Clip)
def clamp_stored_integers(b: Builder, op: Clip, x: Value) -> Value:
    low, high = op.bounds(qtype_of(x), x.rank)
    x = b.max(x, low) if (low > dtypes.qmin(x.dtype)).any() else x
    return b.min(x, high) if (high < dtypes.qmax(x.dtype)).any() else x


def confine(x: Value, low: float, high: float) -> Value:
    """Like `clip`, but leave out a bound that the type of x keeps to by itself."""
    qtype = qtype_of(x)
    least, greatest = Clip(low, high).bounds(qtype, x.rank)
    low = low if (least > dtypes.qmin(x.dtype)).any() else -math.inf
    high = high if (greatest < dtypes.qmax(x.dtype)).any() else math.inf
    return x if (low, high) == (-math.inf, math.inf) else Clip(low, high)(x)


def clip(x: Value, low: float = -math.inf, high: float = math.inf) -> Value:
    """Hold quantized x between two real numbers."""
    return Clip(low, high)(x)


def relu(x: Value) -> Value:
    """Hold quantized x at or above 0."""
    return Clip(0.0)(x)


def relu6(x: Value) -> Value:
    """Hold quantized x between 0 and 6."""
    return Clip(0.0, 6.0)(x)

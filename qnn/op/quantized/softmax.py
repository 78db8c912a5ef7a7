"""Quantized softmax."""

import functools
import math
import operator

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT64, INT16, INT32, INT64, Array, DType
from qnn.ir import Op, QType, Tensor, Value, define_op, dims
from qnn.op import nn, runtimes
from qnn.op.builder import Builder, qtype_of
from qnn.op.lowering import lowering
from qnn.op.quantized.quantization import check_output, round_steps, working_float
from qnn.op.rounding import Rounding
from qnn.op.support.checks import per_tensor, require

#: The output of TFLite's softmax of int16.
INT16_PROBABILITIES = QType(INT16, 2.0**-15)


def probabilities(dtype: DType) -> QType:
    """The type that spreads [0, 1) over all of `dtype`."""
    return QType(dtype, 256.0**-dtype.itemsize, dtypes.qmin(dtype))


@define_op("qnn.softmax")
@attrs.frozen
class Softmax(Op):
    """The softmax of `beta` * x along `axis`, in the type `out`. x has one scale; beta is positive.

    `float32_tables` is for TFLite's int16 kernel, whose tables tflite-micro fills in float32.
    """

    free_output = True
    out: QType
    axis: int = -1
    beta: float = 1.0
    rounding: Rounding = Rounding.HALF_AWAY
    float32_tables: bool = False

    def infer(self, x: Tensor) -> Tensor:
        per_tensor("x", x)
        check_output(self.out, self.rounding)
        dims.normalize_axis(self.axis, x.rank)
        require(0 < self.beta < math.inf, "beta", self.beta, "a positive number")
        return Tensor(x.shape, self.out)

    def reference(self, x: Array) -> Array:
        powers = np.exp(self.beta * (x - x.max(self.axis, keepdims=True, initial=-np.inf)))
        return np.asarray(powers / powers.sum(self.axis, keepdims=True))

    def in_float(self) -> Op:
        return nn.Softmax(self.axis)

    @property
    def arithmetic(self) -> str | None:
        micro = self.float32_tables and self.rounding is Rounding.TFLITE_DOUBLE
        return runtimes.TFLITE_MICRO if micro else None


def below_maximum(b: Builder, x: Value, axis: int) -> Value:
    """How many steps each entry lies below the greatest of its row."""
    dtype = INT32 if x.dtype.itemsize < 4 else INT64
    return b.cast(b.reduce("max", x, [axis]), dtype) - b.cast(x, dtype)


@lowering(Softmax)
def softmax_by_tables(b: Builder, op: Softmax, x: Value) -> Value:
    """The exponential of a distance is the product of one table entry for each of its bytes."""
    scales = op.out.scales(x.rank)
    dtype = working_float(16 / scales, op.out)
    distance = below_maximum(b, x, op.axis)
    factors = []
    for byte in range(x.dtype.itemsize):
        table = np.exp(-op.beta * qtype_of(x).scale * 256.0**byte * np.arange(256))
        # Subnormal entries would be slow, and are too small to matter.
        table = np.where(table < 2.0**-60, 0, table).astype(dtype)
        index = distance if x.dtype.itemsize == 1 else (distance >> 8 * byte) & 255
        factors.append(b.lut(index, table))
    powers = functools.reduce(operator.mul, factors)
    # In float32, the order of the sum would show in a result of 16 bits.
    wide = FLOAT64 if op.out.dtype.itemsize > 1 else dtype
    total = b.cast(b.reduce("sum", powers, [op.axis], wide), dtype)
    return round_steps(b, powers / (total * scales), op.out, op.rounding)


def softmax(
    x: Value,
    out: QType,
    *,
    axis: int = -1,
    beta: float = 1.0,
    rounding: Rounding = Rounding.HALF_AWAY,
) -> Value:
    """The softmax of `beta` * x along `axis`, in the type `out`."""
    return Softmax(out, axis, beta, rounding)(x)

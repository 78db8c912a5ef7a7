"""Quantized softmax."""

import functools
import math
import operator

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT32, FLOAT64, INT16, INT32, INT64, Array, DType
from qnn.ir import Op, QType, Tensor, Value, define_op, dims
from qnn.op.builder import Builder, Declined, qtype_of
from qnn.op.compat.tflite import fixed_point, interpolation
from qnn.op.lowering import lowering
from qnn.op.quantized.quantization import check_output, round_steps, working_float
from qnn.op.rounding import Rounding, double_round, split_multiplier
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


def _below_maximum(b: Builder, x: Value, axis: int) -> Value:
    """How many steps each entry lies below the greatest of its row."""
    dtype = INT32 if x.dtype.itemsize < 4 else INT64
    return b.cast(b.reduce("max", x, [axis]), dtype) - b.cast(x, dtype)


@lowering(Softmax)
def softmax_by_tables(b: Builder, op: Softmax, x: Value) -> Value:
    """The exponential of a distance is the product of one table entry for each of its bytes."""
    scales = op.out.scales(x.rank)
    dtype = working_float(16 / scales, op.out)
    distance = _below_maximum(b, x, op.axis)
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


def _normalized(b: Builder, total: Value) -> tuple[Value, Value]:
    """Write a positive sum as 2^exponent * (1 + fraction). Return both as int32, the last as Q0."""
    bits = 8 * total.dtype.itemsize
    zeros = b.clz(total)
    fraction = b.cast((total << zeros) >> (bits - 32), INT32) & 0x7FFFFFFF
    return b.cast(bits - 1 - zeros, INT32), fraction


def _row_sums(b: Builder, terms: Value, axis: int, term_bits: int) -> Value:
    length = terms.shape[axis]
    fits = isinstance(length, int) and length << term_bits < 2**31
    return b.reduce("sum", terms, [axis], INT32 if fits else INT64)


@lowering(Softmax)
def softmax_as_tflite_8_bit(b: Builder, op: Softmax, x: Value) -> Value | Declined:
    """A Q5 polynomial for the exponential, a Q12 sum, and Newton's method for its reciprocal."""
    if op.rounding is not Rounding.TFLITE_DOUBLE or x.dtype.itemsize != 1:
        return b.decline("takes TFLITE_DOUBLE rounding and 8 bits")
    multiplier, shift = split_multiplier(min(op.beta * qtype_of(x).scale * 2**26, 2**31 - 1))
    if op.out != probabilities(op.out.dtype) or op.out.dtype.itemsize == 4 or shift < 0:
        return b.decline("TFLite has no kernel for these scales")
    # Entries further below the maximum count for nothing, and share the table's last entry.
    radius = min((31 << 26) >> int(shift), 255)
    scaled = double_round(b.const(-np.arange(radius + 1), INT32), multiplier, shift)
    table = b.pad(fixed_point.exp_of_negative(scaled, 5), [(0, 255 - radius)], 0)
    powers = b.lut(_below_maximum(b, x, op.axis), table)
    exponent, fraction = _normalized(b, _row_sums(b, b.shr_round(powers, 12), op.axis, 19))
    count = exponent + (12 - 8 * op.out.dtype.itemsize)
    # TFLite aborts on a longer shift, which leaves nothing.
    reciprocal = b.select(b.le(count, 31), fixed_point.one_over_one_plus(fraction), 0)
    steps = b.shr_round(b.mulh_round(reciprocal, powers), count)
    return b.narrow(steps, op.out)


@lowering(Softmax)
def softmax_as_tflite_16_bit(b: Builder, op: Softmax, x: Value) -> Value | Declined:
    """Interpolated tables of exp on [-10, 0], and of 1 / (1 + x) on [0, 1]."""
    if op.rounding is not Rounding.TFLITE_DOUBLE or x.dtype != INT16:
        return b.decline("takes TFLITE_DOUBLE rounding and int16")
    if op.out != INT16_PROBABILITIES:
        return b.decline("TFLite has no kernel for these scales")
    dtype, unit = FLOAT32 if op.float32_tables else FLOAT64, QType(INT16, 2 / 65535)
    # NumPy's float32 exp varies with the CPU, and is not correctly rounded.
    exps = interpolation.sample(
        lambda v: np.exp(v.astype(FLOAT64)), QType(INT16, 10 / 65535, 32767), unit, dtype
    )
    reciprocals = interpolation.sample(
        lambda v: 1 / (1 + v), QType(INT16, 1 / 65535, -32768), unit, dtype
    )
    ratio = float(np.float32(qtype_of(x).scale * op.beta)) / (10 / 65535)
    scaled = double_round(-_below_maximum(b, x, op.axis), *split_multiplier(ratio))
    powers = interpolation.look_up(b, b.max(scaled + 32767, -32768), exps)
    exponent, fraction = _normalized(b, _row_sums(b, powers, op.axis, 15))
    position = b.min((((fraction >> 14) + 1) >> 1) - 32768, 32767)
    product = powers * interpolation.look_up(b, position, reciprocals)
    return b.narrow(((product >> (exponent - 1)) + 1) >> 1, op.out)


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

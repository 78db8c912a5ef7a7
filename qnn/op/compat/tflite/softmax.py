"""TFLite's SOFTMAX."""

import numpy as np

from qnn.dtypes import FLOAT32, FLOAT64, INT16, INT32, INT64
from qnn.ir import QType, Value
from qnn.op.builder import Builder, Declined, qtype_of
from qnn.op.lowering import lowering
from qnn.op.quantized.softmax import INT16_PROBABILITIES, Softmax, below_maximum, probabilities
from qnn.op.rounding import double_round, split_multiplier
from qnn.op.runtimes import TFLITE, TFLITE_MICRO
from qnn.op.support import fixed_point, interpolation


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


@lowering(Softmax, arithmetic=TFLITE)
def softmax_in_fixed_point(b: Builder, op: Softmax, x: Value) -> Value | Declined:
    """A Q5 polynomial for the exponential, a Q12 sum, and Newton's method for its reciprocal."""
    if x.dtype.itemsize != 1:
        return b.decline("takes 8 bits")
    multiplier, shift = split_multiplier(min(op.beta * qtype_of(x).scale * 2**26, 2**31 - 1))
    if op.out != probabilities(op.out.dtype) or op.out.dtype.itemsize == 4 or shift < 0:
        return b.decline("TFLite has no kernel for these scales")
    # Entries further below the maximum count for nothing, and share the table's last entry.
    radius = min((31 << 26) >> int(shift), 255)
    scaled = double_round(b.const(-np.arange(radius + 1), INT32), multiplier, shift)
    table = b.pad(fixed_point.exp_of_negative(scaled, 5), [(0, 255 - radius)], 0)
    powers = b.lut(below_maximum(b, x, op.axis), table)
    exponent, fraction = _normalized(b, _row_sums(b, b.shr_round(powers, 12), op.axis, 19))
    count = exponent + (12 - 8 * op.out.dtype.itemsize)
    # TFLite aborts on a longer shift, which leaves nothing.
    reciprocal = b.select(b.le(count, 31), fixed_point.one_over_one_plus(fraction), 0)
    steps = b.shr_round(b.mulh_round(reciprocal, powers), count)
    return b.narrow(steps, op.out)


@lowering(Softmax, arithmetic=TFLITE)
def softmax_by_interpolation(b: Builder, op: Softmax, x: Value) -> Value | Declined:
    """Interpolated tables of exp on [-10, 0], and of 1 / (1 + x) on [0, 1]."""
    if x.dtype != INT16:
        return b.decline("takes int16")
    if op.out != INT16_PROBABILITIES:
        return b.decline("TFLite has no kernel for these scales")
    dtype, unit = FLOAT32 if op.arithmetic == TFLITE_MICRO else FLOAT64, QType(INT16, 2 / 65535)
    # NumPy's float32 exp varies with the CPU, and is not correctly rounded.
    exps = interpolation.sample(
        lambda v: np.exp(v.astype(FLOAT64)), QType(INT16, 10 / 65535, 32767), unit, dtype
    )
    reciprocals = interpolation.sample(
        lambda v: 1 / (1 + v), QType(INT16, 1 / 65535, -32768), unit, dtype
    )
    ratio = float(np.float32(qtype_of(x).scale * op.beta)) / (10 / 65535)
    scaled = double_round(-below_maximum(b, x, op.axis), *split_multiplier(ratio))
    powers = interpolation.look_up(b, b.max(scaled + 32767, -32768), exps)
    exponent, fraction = _normalized(b, _row_sums(b, powers, op.axis, 15))
    position = b.min((((fraction >> 14) + 1) >> 1) - 32768, 32767)
    product = powers * interpolation.look_up(b, position, reciprocals)
    return b.narrow(((product >> (exponent - 1)) + 1) >> 1, op.out)

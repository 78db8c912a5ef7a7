"""The fixed-point functions behind TFLite's softmax and gates, on int16 or int32 words.

A word of n bits with k integer bits ("Qk") stands for word / 2^(n - 1 - k). The steps and their
order are those of gemmlowp, since every rounding shows in the result.
"""

import math

from qnn import dtypes
from qnn.ir import Value
from qnn.op.prim.builder import PrimitiveBuilder

_b = PrimitiveBuilder()


def _constant(like: Value, real: float, integer_bits: int = 0) -> int:
    """The word for `real`. 16-bit constants are rounded from 32-bit ones."""
    word = dtypes.round_away_from_zero(real * 2.0 ** (31 - integer_bits))
    if like.dtype.itemsize == 2:
        word = dtypes.round_away_from_zero(word / 2**16)
    return min(int(word), dtypes.qmax(like.dtype))


def _shift_up(x: Value, count: int) -> Value:
    """x * 2^count, saturated."""
    low, high = dtypes.int_range(x.dtype)
    shifted = _b.max(x, low >> count) << count
    return _b.select(_b.gt(x, high >> count), high, shifted)


def _exp_of_quarter(x: Value) -> Value:
    """exp(x) for Q0 x in [-1/4, 0): a quartic around -1/8."""
    x = x + _constant(x, 1 / 8)
    square = _b.mulh_round(x, x)
    cube, fourth = _b.mulh_round(square, x), _b.mulh_round(square, square)
    higher = _b.mulh_round(_b.shr_round(fourth, 2) + cube, _constant(x, 1 / 3))
    series = x + _b.shr_round(higher + square, 1)
    centre = _constant(x, math.exp(-1 / 8))
    return _b.min(_b.mulh_round(series, centre), dtypes.qmax(x.dtype) - centre) + centre


def exp_of_negative(x: Value, integer_bits: int) -> Value:
    """exp(x) as Q0, for x <= 0."""
    point = 8 * x.dtype.itemsize - 1 - integer_bits
    quarter = 1 << (point - 2)
    fraction = (x & (quarter - 1)) - quarter
    result = _exp_of_quarter(fraction << integer_bits)
    quarters = fraction - x
    for power in range(-2, min(integer_bits, 5)):
        scaled = _b.mulh_round(result, _constant(x, math.exp(-(2.0**power))))
        result = _b.select(_b.ne(quarters & (1 << (point + power)), 0), scaled, result)
    if integer_bits > 5:
        result = _b.select(_b.lt(x, -32 << point), 0, result)
    return _b.select(_b.eq(x, 0), dtypes.qmax(x.dtype), result)


def _two_over_one_plus(x: Value) -> Value:
    """2 / (1 + x) as Q2, for Q0 x in [0, 1]: three Newton steps."""
    half = (x >> 1) + _constant(x, 1 / 2)
    estimate = _b.mulh_round(half, _constant(x, -32 / 17, 2)) + _constant(x, 48 / 17, 2)
    for _ in range(3):
        error = _constant(x, 1, 2) - _b.mulh_round(half, estimate)
        estimate = estimate + _shift_up(_b.mulh_round(estimate, error), 2)
    return estimate


def one_over_one_plus(x: Value) -> Value:
    """1 / (1 + x) as Q0, for Q0 x in [0, 1]."""
    return _shift_up(_two_over_one_plus(x), 1)


def logistic(x: Value, integer_bits: int) -> Value:
    """1 / (1 + exp(-x)) as Q0."""
    upper = one_over_one_plus(exp_of_negative(-_b.abs(x), integer_bits))
    mirrored = _b.select(_b.gt(x, 0), upper, dtypes.qmax(x.dtype) - upper)
    return _b.select(_b.eq(x, 0), _constant(x, 1 / 2), mirrored)


def tanh(x: Value, integer_bits: int) -> Value:
    """tanh(x) as Q0."""
    ratio = _two_over_one_plus(exp_of_negative(-_b.abs(x), integer_bits + 1))
    upper = _shift_up(ratio - _constant(x, 1, 2), 2)
    return _b.select(_b.eq(x, 0), 0, _b.select(_b.lt(x, 0), -upper, upper))


def inverse_sqrt(x: Value) -> tuple[Value, Value]:
    """Return (m, n) with 1 / sqrt(x) = m * 2^(-31 - n), for int32 x >= 1: five Newton steps."""
    pairs = ((_b.clz(x) - 1) >> 1) - 1
    scaled = (x << 2 * _b.max(pairs, 0)) >> 2 * _b.max(-pairs, 0)
    half = _b.shr_round(scaled >> 1, 1)
    estimate = _b.const(_constant(x, 1, 3), x.dtype)
    for _ in range(5):
        cube = _shift_up(_b.mulh_round(_b.mulh_round(estimate, estimate), estimate), 6)
        step = _b.mulh_round(estimate, _constant(x, 3 / 2, 3)) - _b.mulh_round(half, cube)
        estimate = _shift_up(step, 3)
    multiplier = _b.mulh_round(estimate, _constant(x, math.sqrt(1 / 2))) << _b.max(pairs - 11, 0)
    return _b.select(_b.le(x, 1), dtypes.qmax(x.dtype), multiplier), _b.max(11 - pairs, 0)


def log(x: Value, integer_bits: int) -> Value:
    """log(x) as Q5, for int32 x >= 1 with at most 31 integer bits.

    x is split into a power of sqrt(2) and a factor near 2^(-1/4), which a rational function takes.
    """
    root_half, centre, lift = _constant(x, 0.5**0.5), _constant(x, 0.5**0.25), 2**0.25
    room, lower_room = _b.clz(x) - 1, _b.clz(_b.mulh_round(x, root_half)) - 1
    factor = _shift_up(_b.mulh_round(x << room, root_half), 1)
    factor = _b.select(_b.eq(lower_room, room), _b.min(factor, x << room), factor)
    quarters = _b.max((integer_bits - room) * 4 - 3, (integer_bits - lower_room) * 4 - 1)

    mean, gap = (factor >> 1) + (centre + 1) // 2, (factor - centre) * 2
    square = _b.mulh_round(gap, gap)
    cubic = _b.mulh_round(_b.mulh_round(gap, square), _constant(x, 11 / 240 * lift))
    inner = gap + _constant(x, 2 / lift - lift) + _b.mulh_round(square, _constant(x, lift / 20))
    below = _b.mulh_round(mean, inner) + _b.mulh_round(gap, _constant(x, lift / 4))
    above = _b.shr_round(_b.mulh_round(gap, factor) + cubic, 6)
    whole = _b.mulh_round(quarters << 23, _constant(x, math.log(2)))
    return _shift_up(whole + _b.mulh_round(above, one_over_one_plus(below)), 1)


def scale(x: Value, multiplier: Value, shift: Value) -> Value:
    """`rounding.double_round` by m * 2^(-31 - shift), found at run time. A left shift wraps."""
    return _b.shr_round(_b.mulh_round(x << _b.max(-shift, 0), multiplier), shift)

"""Multiplying integers by a real ratio, under each rounding rule."""

import enum
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from qnn import dtypes
from qnn.dtypes import FLOAT32, FLOAT64, INT32, INT64, Array
from qnn.ir import Value
from qnn.op.prim.builder import PrimitiveBuilder

_b = PrimitiveBuilder()

#: Results beyond this saturate in every quantized dtype, whatever the zero point.
_SATURATED = 2**34
#: Its product with 27 bits leaves a bit of int64 to spare.
_WIDEST_SUM = 2**35


class Rounding(enum.Enum):
    """How a product with the ratio of two scales becomes an integer."""

    #: The exact product, ties away from zero.
    HALF_AWAY = "half_away"
    #: The exact product, ties to even.
    HALF_EVEN = "half_even"
    #: TVM's default: a 31-bit multiplier, one rounding, ties up.
    UPWARD = "upward"
    #: TVM: a 31-bit multiplier, one rounding, ties away from zero.
    TONEAREST = "tonearest"
    #: TFLite: a 31-bit multiplier, a high multiply with ties up, then a shift with ties away.
    TFLITE_DOUBLE = "tflite_double"
    #: TFLite's 64-bit accumulators: a 15-bit multiplier, one rounding, ties up.
    TFLITE_INT16 = "tflite_int16"
    #: LiteRT's fully connected layer: a float64 product, ties away from zero.
    FLOAT64_AWAY = "float64_away"
    #: ONNX Runtime: a float32 ratio and product, ties to even.
    FLOAT32_EVEN = "float32_even"


def split_multiplier(ratio: ArrayLike) -> tuple[Array, Array]:
    """Return (m, e) with ratio = m * 2^(e - 31) and m in [2^30, 2^31), or (0, 0) if tiny."""
    fraction, exponent = np.frexp(np.minimum(np.asarray(ratio, np.float64), 2.0**100))
    multiplier = dtypes.round_away_from_zero(fraction * 2.0**31).astype(np.int64)
    carried = multiplier == 2**31
    multiplier, exponent = np.where(carried, 2**30, multiplier), exponent + carried
    tiny = exponent < -31
    return np.where(tiny, 0, multiplier), np.where(tiny, 0, exponent).astype(np.int64)


def double_round(x: Value, multiplier: ArrayLike, exponent: ArrayLike) -> Value:
    """TFLite's product of int32 `x` and m * 2^(e - 31). The left shift saturates."""
    left = np.clip(exponent, 0, 31)
    if left.any():
        x = _b.saturate(_b.cast(x, INT64) << left, INT32)
    product = _b.mulh_round(x, np.asarray(multiplier))
    right = np.maximum(np.negative(exponent), 0)
    return _b.shr_round(product, right) if right.any() else product


def multiply(x: Value, numerator: ArrayLike, denominator: ArrayLike, rounding: Rounding) -> Value:
    """Round x * numerator / denominator, for int32 or int64 `x`.

    The result is int32 where that surely holds it, else int64, and is exact up to 2^34.
    """
    top, bottom = np.asarray(numerator, np.float64), np.asarray(denominator, np.float64)
    with np.errstate(over="ignore", under="ignore"):
        ratio = np.minimum(top / bottom, 2.0**100)
    match rounding:
        case Rounding.HALF_AWAY | Rounding.HALF_EVEN:
            return _exact(x, top, bottom, to_even=rounding is Rounding.HALF_EVEN)
        case Rounding.FLOAT32_EVEN:
            with np.errstate(all="ignore"):
                narrow = top.astype(FLOAT32) / bottom.astype(FLOAT32)
                narrow = np.where(np.isfinite(narrow), narrow, ratio.astype(FLOAT32))
            return _to_integer(_b.round(_b.cast(x, FLOAT32) * narrow, "even"), x, ratio)
        case Rounding.FLOAT64_AWAY:
            return _to_integer(_b.round(_b.cast(x, FLOAT64) * ratio, "away"), x, ratio)
    multiplier, exponent = split_multiplier(ratio)
    if rounding is Rounding.TFLITE_INT16:
        short = np.minimum((multiplier + 2**15) >> 16, 32767)
        return _round_once(x, short, 15 - exponent, bits=15, ties_away=False)
    if rounding is not Rounding.TFLITE_DOUBLE:
        away = rounding is Rounding.TONEAREST
        return _round_once(x, multiplier, 31 - exponent, bits=31, ties_away=away)
    if x.dtype == INT32 and (exponent <= 0).all():
        return double_round(x, multiplier, exponent)
    # In 64 bits, so that nothing wraps where TFLite's own left shift would.
    high = _round_once(x, multiplier, 31 - np.maximum(exponent, 0), bits=31, ties_away=False)
    return _b.shr_round(high, np.maximum(-exponent, 0))


def float64_in_integers(
    x: Value, numerator: ArrayLike, denominator: ArrayLike, most: int
) -> Value | None:
    """`FLOAT64_AWAY` without floats, exact up to `most`; or None if x may need too many bits.

    The product with the ratio's 53 bits is formed in two words. float64 would carry it up to a tie
    from half a unit in its last place below, so that much is added.
    """
    with np.errstate(all="ignore"):
        ratio = np.minimum(np.divide(numerator, denominator, dtype=np.float64), most)
    if x.dtype == INT64 and (ratio * _WIDEST_SUM < most).any():
        return None
    fraction, exponent = np.frexp(np.where(ratio < 2.0**-36, 0, ratio))
    mantissa, shift = np.ldexp(fraction, 53).astype(INT64), 27 - exponent.astype(INT64)
    size = _b.cast(x, INT64)
    size = _b.abs(size if x.dtype == INT32 else _b.clamp(size, -_WIDEST_SUM, _WIDEST_SUM))
    high, low = size * (mantissa >> 26), size * (mantissa & (2**26 - 1))
    half_unit = (1 << _b.max(37 - _b.clz(high + (low >> 26)), 0)) >> 1
    steps = (high + ((low + half_unit) >> 26) + (1 << (shift - 1))) >> shift
    steps = _b.cast(_b.min(steps, most), INT32)
    return _b.select(_b.lt(x, 0), -steps, steps)


def _to_integer(rounded: Value, x: Value, ratio: Array) -> Value:
    if x.dtype == INT32 and ratio.max() < 0.99:
        return _b.cast(rounded, INT32)
    return _b.cast(_b.clamp(rounded, -_SATURATED, _SATURATED), INT64)


def _round_once(x: Value, multiplier: Array, shift: Array, bits: int, ties_away: bool) -> Value:
    """Round x * multiplier / 2^shift, where the multiplier is under 2^bits."""
    wide = _b.cast(x, INT64)
    if x.dtype == INT64:
        # Wider operands would wrap; differences of 32-bit values never are.
        limit = 2 ** (63 - bits) - 1
        wide = _b.clamp(wide, -limit, limit)
    product = wide * multiplier
    if (shift < 0).any():
        left = np.clip(-shift, 0, 34)
        bound = np.where(left > 0, _SATURATED >> left, 2**63 - 1)
        product = _b.clamp(product, -bound, bound) << left
    right = np.maximum(shift, 0)
    if ties_away:
        return _b.shr_round(product, right)
    if x.dtype == INT32 or bits < 31:
        halves = np.where(right > 0, 1 << np.maximum(right - 1, 0), 0)
        return (product + halves) >> right
    # Adding a whole half first could wrap.
    last = np.minimum(right, 1)
    return ((product >> (right - last)) + last) >> last


def _stand_in(ratio: Fraction, limit: int) -> Fraction:
    """A fraction with a small denominator whose multiples up to `limit` floor as `ratio`'s do."""
    if ratio.denominator <= limit:
        return ratio
    # Walk the continued fraction to the two neighbours of `ratio` among the fractions with
    # denominators up to `limit`. Their mediant lies between them, as `ratio` does.
    p0, q0, p1, q1 = 0, 1, 1, 0
    top, bottom = ratio.numerator, ratio.denominator
    while q0 + (term := top // bottom) * q1 <= limit:
        p0, q0, p1, q1 = p1, q1, p0 + term * p1, q0 + term * q1
        top, bottom = bottom, top - term * bottom
    steps = (limit - q0) // q1 + 1
    return Fraction(p0 + steps * p1, q0 + steps * q1)


def _exact(x: Value, top: Array, bottom: Array, to_even: bool) -> Value:
    """Count whole half steps in float64, then mend the count with an exact remainder."""
    top, bottom = np.broadcast_arrays(top, bottom)
    limit = 2**58
    ratios = [
        _stand_in(min(2 * Fraction(a) / Fraction(b), Fraction(2 * _SATURATED)), limit)
        for a, b in zip(top.ravel().tolist(), bottom.ravel().tolist(), strict=True)
    ]

    def spread(values: list[int] | list[float]) -> Array:
        return np.array(values).reshape(top.shape)

    # The true remainder is small, so products that wrap still give it.
    numerator = spread([(r.numerator + 2**63) % 2**64 - 2**63 for r in ratios])
    denominator = spread([r.denominator for r in ratios])
    wide = _b.cast(x, INT64)
    magnitude = _b.min(_b.abs(wide), spread([min(4 * _SATURATED // r + 1, limit) for r in ratios]))
    halves = _b.cast(_b.cast(magnitude, FLOAT64) * spread([float(r) for r in ratios]), INT64)
    rest = magnitude * numerator - halves * denominator
    halves = halves + _b.cast(_b.ge(rest, denominator), INT64) + (rest >> 63)
    rounded = (halves + 1) >> 1
    if to_even:
        whole = _b.cast(_b.eq(rest, 0) | _b.eq(rest, denominator), INT64)
        rounded = rounded - (whole & halves & rounded & 1)
    return _b.select(_b.lt(wide, 0), -rounded, rounded)

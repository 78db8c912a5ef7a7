"""Transcendental functions as polynomials over primitives, so that they vectorize and fuse.

They take float32, unless a docstring says otherwise, and are within a few ulp. The coefficients
are minimax fits, lowest degree first.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from qnn.dtypes import FLOAT32, FLOAT64, INT32, INT64, Array
from qnn.ir import Operand, Value
from qnn.op.builder import Builder

#: (expm1(r) - r) / r^2 for |r| <= ln(2) / 2.
_EXPM1 = (0.5, 0.166665435, 0.0416662805, 0.00836660154, 0.00139464787)
#: erf(x) / x - 1 as a function of x^2, for |x| <= 1.
_ERF = (
    *(0.128379166, -0.37612626, 0.112836003, -0.0268544443),
    *(0.00518953521, -0.000802084105, 7.8891193e-05),
)
#: log(erfc(t / sqrt(2))) / t for 0 <= t <= TAIL_END.
_LOG_TAILS = (
    *(-0.797887444, -0.318275422, -0.0364692695, 0.00502177794, -0.000190360268),
    *(-9.36814031e-05, 2.2176775e-05, -2.14123247e-06, 8.03918923e-08),
)
TAIL_END = 6.5
#: ln(2) in two parts. The first is short enough that its multiples are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
#: Adding this rounds a small float32 to a whole number, which the sum's low bits then hold.
_ROUNDER = 1.5 * 2**23 + 127
#: exp() of this is the least normal float32, nearly.
_LEAST_EXPONENT = -87.33


def _multiply_add(b: Builder, x: Value, y: Operand, z: Operand) -> Value:
    return b.fma(x, y, z) if x.dtype == FLOAT32 else x * y + z


def polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, in float32 or float64."""
    total = _multiply_add(b, x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = _multiply_add(b, total, x, coefficient)
    return total


def with_sign_of(b: Builder, x: Value, magnitude: Value) -> Value:
    """`magnitude`, whose sign bit is clear, with the sign of x."""
    return b.bitcast(b.bitcast(magnitude, INT32) | (b.bitcast(x, INT32) & -(2**31)), FLOAT32)


def _split_exponent(b: Builder, x: Value) -> tuple[Value, Value]:
    """Write x as n * ln(2) + r. Return r, and an int32 whose low bits are n + 127."""
    rounded = b.fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    return b.fma(n, -_LN2_LOW, b.fma(n, -_LN2_HIGH, x)), b.bitcast(rounded, INT32)


def _power_of_two(b: Builder, biased: Value) -> Value:
    return b.bitcast(biased << 23, FLOAT32)


def _wide_exp(b: Builder, x: Value, terms: int) -> Value:
    """exp in float64 for |x| <= 700, from this many terms of the series."""
    n = b.round(x * (1 / math.log(2)), "even")
    series = polynomial(b, x - n * math.log(2), [1 / math.factorial(k) for k in range(terms)])
    return series * b.bitcast(b.cast(b.cast(n, INT32) + 1023, INT64) << 52, FLOAT64)


def exp(b: Builder, x: Value) -> Value:
    """The exponential in float32, or in float64 with 12 digits."""
    if x.dtype == FLOAT64:
        root = _wide_exp(b, b.clamp(x * 0.5, -400.0, 400.0), 13)
        return root * root
    r, bits = _split_exponent(b, b.clamp(x, -104.0, 89.0))
    # 2^n may be no float32, so it is applied in halves.
    n = bits - int(np.float32(_ROUNDER).view(INT32))
    half = n >> 1
    scaled = polynomial(b, r, (1, 1, *_EXPM1)) * _power_of_two(b, half + 127)
    return scaled * _power_of_two(b, n - half + 127)


def exp_of_negative(b: Builder, x: Value) -> Value:
    """A cheaper exp for x <= 0, which gives 0 in place of subnormal numbers."""
    r, bits = _split_exponent(b, b.max(x, _LEAST_EXPONENT))
    scaled = polynomial(b, r, (1, 1, *_EXPM1)) * _power_of_two(b, bits)
    return b.select(b.lt(x, _LEAST_EXPONENT), 0.0, scaled)


def expm1_of_negative(b: Builder, x: Value) -> Value:
    """exp(x) - 1 for x <= 0."""
    r, bits = _split_exponent(b, b.max(x, -30.0))
    power = _power_of_two(b, bits)
    return b.fma(power, b.fma(r * r, polynomial(b, r, _EXPM1), r), power - 1)


def log(b: Builder, x: Value) -> Value:
    """The logarithm in float32, or in float64 with 12 digits."""
    limits, word = np.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    point = limits.nmant
    subnormal = b.lt(x, limits.tiny)
    bits = b.bitcast(b.select(subnormal, x * 2.0**point, x), word)
    # x = 2^n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    n = (bits - np.array(math.sqrt(0.5), x.dtype).view(word)) >> point
    f = b.bitcast(bits - (n << point), x.dtype) - 1
    exponent = b.cast(b.cast(b.select(subnormal, n - point, n), INT32), x.dtype)
    s = f / (f + 2)
    series = [2 / (2 * k + 3) for k in range(4 if x.dtype == FLOAT32 else 7)]
    square = s * s
    fraction = f - s * (f - square * polynomial(b, square, series))
    result = _multiply_add(b, exponent, _LN2_HIGH, _multiply_add(b, exponent, _LN2_LOW, fraction))
    special = b.select(b.eq(x, 0.0), -np.inf, b.select(b.lt(x, 0.0), np.nan, x))
    return b.select(b.gt(x, 0.0) & b.lt(x, np.inf), result, special)


def log1p(b: Builder, x: Value) -> Value:
    """log(1 + x) for finite x > -1."""
    rounded = x + 1
    return log(b, rounded) + (x - (rounded - 1)) / rounded


def power(b: Builder, x: Value, y: Value) -> Value:
    """x to the y, with the special cases of C's `pow`."""
    size = b.abs(x)
    # In float32, y would magnify the error of the logarithm.
    exponent = b.clamp(log(b, b.cast(size, FLOAT64)) * b.cast(y, FLOAT64), -200.0, 200.0)
    result = b.cast(_wide_exp(b, exponent, 9), FLOAT32)
    result = b.select(b.eq(y, 0.0) | b.eq(x, 1.0), 1.0, result)
    whole = b.eq(b.round(y, "floor"), y)
    result = b.select(whole & b.eq(size, 1.0), 1.0, result)
    odd = whole & b.ne(b.round(y * 0.5, "floor"), y * 0.5)
    undefined = b.lt(x, 0.0) & b.gt(x, -np.inf) & (whole ^ True)
    return b.select(undefined, np.nan, b.select(odd, with_sign_of(b, x, result), result))


def arc_tangent(b: Builder, x: Value) -> Value:
    size = b.abs(x)
    # Bring the argument within tan(pi / 8) of zero, where the Taylor series is short.
    steep, middle = b.gt(size, math.tan(3 * math.pi / 8)), b.gt(size, math.tan(math.pi / 8))
    t = b.select(steep, -1 / size, b.select(middle, (size - 1) / (size + 1), size))
    start = b.select(steep, math.pi / 2, b.cast(middle, FLOAT32) * (math.pi / 4))
    series = polynomial(b, t * t, [(-1) ** k / (2 * k + 1) for k in range(1, 10)])
    return with_sign_of(b, x, start + b.fma(t * t * t, series, t))


def sigmoid(b: Builder, x: Value) -> Value:
    small = exp_of_negative(b, -b.abs(x))
    return b.select(b.lt(x, 0.0), small, 1.0) / (small + 1)


def tanh(b: Builder, x: Value) -> Value:
    less_one = expm1_of_negative(b, b.abs(x) * -2)
    return with_sign_of(b, x, b.abs(less_one / (less_one + 2)))


def normal_tails(b: Builder, t: Value) -> Value:
    """erfc(t / sqrt(2)) for 0 <= t <= TAIL_END, to about 1e-7."""
    r, bits = _split_exponent(b, t * polynomial(b, t, _LOG_TAILS))
    return polynomial(b, r, (1, 1, *_EXPM1)) * _power_of_two(b, bits)


def erf(b: Builder, x: Value) -> Value:
    size = b.abs(x)
    near = b.fma(size, polynomial(b, size * size, _ERF), size)
    far = 1 - normal_tails(b, b.min(size * math.sqrt(2), TAIL_END))
    return with_sign_of(b, x, b.select(b.lt(size, 1.0), near, far))


@functools.cache
def _turn_tables() -> tuple[Array, Array]:
    """By float32 exponent field: the part of a turn that one ulp is, as 64 and 32 more bits."""
    one = 1 << 400

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // (n ** (2 * k + 1) * (2 * k + 1))) for k in range(100))

    two_pi = 32 * arccot(5) - 8 * arccot(239)
    turns = [((one << field + 96) // two_pi >> 150) % (1 << 96) for field in range(256)]
    high = np.array([turn >> 32 for turn in turns], np.uint64).view(INT64)
    return high, np.array([turn & 0xFFFFFFFF for turn in turns], INT64)


def _quarter_turns(b: Builder, size: Value) -> tuple[Value, Value]:
    """Write `size` >= 0 as n * pi/2 + r, in integers wide enough for any float32."""
    bits = b.bitcast(size, INT32)
    significand = b.cast(bits & 0x7FFFFF | 0x800000, INT64)
    high, low = (b.lut(bits >> 23, table) for table in _turn_tables())
    turn = significand * high + (significand * low >> 32)
    n = b.cast((turn + 2**61) >> 62, INT32)
    r = b.cast(b.cast(turn << 2, FLOAT64) * (math.pi / 2**65), FLOAT32)
    small = b.lt(size, math.pi / 4)
    return b.select(small, 0, n), b.select(small, size, r)


def _sine_of_size(b: Builder, x: Value, quarters: int) -> Value:
    """sin(|x| + quarters * pi/2)."""
    size = b.abs(x)
    n, r = _quarter_turns(b, size)
    n, square = n + quarters, r * r
    odd, even = (
        [(-1) ** (k // 2) / math.factorial(k) for k in range(first, 11, 2)] for first in (3, 0)
    )
    sine = b.fma(r * square, polynomial(b, square, odd), r)
    result = b.select(b.eq(n & 1, 0), sine, polynomial(b, square, even))
    return b.select(b.lt(size, np.inf), b.select(b.eq(n & 2, 0), result, -result), np.nan)


def sin(b: Builder, x: Value) -> Value:
    result = _sine_of_size(b, x, 0)
    return b.select(b.lt(b.bitcast(x, INT32), 0), -result, result)


def cos(b: Builder, x: Value) -> Value:
    return _sine_of_size(b, x, 1)

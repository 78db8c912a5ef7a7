"""The bits of a float, by arithmetic: ONNX Runtime has no operator for them."""

import numpy as np

from qnn.dtypes import FLOAT64, INT64, Array, DType
from qnn.export.onnx.emission import b
from qnn.ir import Value


def _units(dtype: DType) -> Array:
    """The value of the last bit, for each exponent field of a finite number."""
    limits = np.finfo(dtype)
    fields = np.maximum(np.arange(2**limits.nexp - 1), 1)
    return np.asarray(np.ldexp(1.0, fields - 1 + limits.minexp - limits.nmant))


def float_from_bits(bits: Value, dtype: DType) -> Value:
    limits, word = np.finfo(dtype), b.cast(b.cast(bits, f"i{dtype.itemsize}"), INT64)
    point, top = limits.nmant, 2**limits.nexp - 1
    field, fraction = (word >> point) & top, word & (2**point - 1)
    digits = b.cast(fraction + b.min(field, 1) * 2**point, FLOAT64)
    special = b.select(b.eq(fraction, 0), b.const(np.inf, FLOAT64), np.nan)
    magnitude = b.select(b.eq(field, top), special, digits * b.lut(field, _units(dtype)))
    return b.cast(magnitude * b.select(b.lt(word, 0), b.const(-1, FLOAT64), 1), dtype)


def bits_of_float(x: Value, dtype: DType) -> Value:
    """Every NaN gives the bits of the positive quiet one."""
    limits, units, wide = np.finfo(x.dtype), _units(x.dtype), b.cast(x, FLOAT64)
    point, top = limits.nmant, 2**limits.nexp - 1
    magnitude, field = b.min(b.abs(wide), float(limits.max)), b.const(0, INT64)
    for place in reversed(range(limits.nexp)):
        trial = b.min(field + 2**place, top - 1)
        field = b.select(b.ge(magnitude, b.lut(trial, units * 2.0**point)), trial, field)
    digits = b.cast(magnitude / b.lut(field, units), INT64)
    bits = digits + b.max(field - 1, 0) * 2**point + b.cast(b.eq(b.abs(wide), np.inf), INT64)
    negative = b.lt(wide, 0) | b.lt(1 / wide, 0)
    bits = b.select(negative, bits | -(2 ** (limits.bits - 1)), bits)
    return b.cast(b.select(b.eq(wide, wide), bits, (2 * top + 1) << (point - 1)), dtype)

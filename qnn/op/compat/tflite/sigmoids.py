"""TFLite's LOGISTIC and TANH."""

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT32, FLOAT64, INT8, INT16, INT32
from qnn.ir import QType, Value, const
from qnn.op.builder import Builder, Declined, qtype_of
from qnn.op.lowering import lowering
from qnn.op.quantized.sigmoids import (
    Logistic,
    Sigmoid,
    Tanh,
    exponent_of,
    table_logistic,
    table_tanh,
)
from qnn.op.quantized.table import every_integer, lookup
from qnn.op.rounding import double_round, split_multiplier
from qnn.op.runtimes import TFLITE, TFLITE_MICRO
from qnn.op.support import fixed_point


@lowering(Logistic, arithmetic=TFLITE)
@lowering(Tanh, arithmetic=TFLITE)
def float32_table(b: Builder, op: Sigmoid, x: Value) -> Value | Declined:
    if x.dtype.itemsize != 1 or op.out.dtype != x.dtype:
        return b.decline("takes 8 bits")
    with np.errstate(all="ignore"):
        reals = qtype_of(x).to_real(every_integer(x.dtype)).astype(FLOAT32).astype(FLOAT64)
        # Through float64, since NumPy's float32 functions vary with the CPU.
        if isinstance(op, Tanh):
            results = np.tanh(reals).astype(FLOAT32)
        else:
            results = 1 / (1 + np.exp(-reals).astype(FLOAT32))
        steps = results * (1 / np.float32(op.out.scale))
    table = attrs.evolve(op.out, scale=1.0).from_real(steps)
    return lookup(x, const(table, op.out))


@lowering(Logistic, arithmetic=TFLITE_MICRO)
@lowering(Tanh, arithmetic=TFLITE_MICRO)
def fixed_point_table(b: Builder, op: Sigmoid, x: Value) -> Value | Declined:
    """tflite-micro's Q4 polynomials, on every int8 at once."""
    is_tanh = isinstance(op, Tanh)
    out = QType(INT8, 2.0**-7) if is_tanh else QType(INT8, 2.0**-8, -128)
    multiplier, shift = split_multiplier(qtype_of(x).scale * 2**27)
    if x.dtype != INT8 or op.out != out or shift < 0:
        return b.decline("takes tflite-micro's int8 types")
    centered = every_integer(INT8).astype(INT32) - qtype_of(x).zero_point
    radius = min((15 << 27) >> int(shift), 256)
    q4 = double_round(b.const(centered, INT32), multiplier, shift)
    q0 = fixed_point.tanh(q4, 4) if is_tanh else fixed_point.logistic(q4, 4)
    inside = b.narrow(b.shr_round(q0, 24 if is_tanh else 23), out)
    ends = np.where(centered <= -radius, *dtypes.int_range(INT8))
    return lookup(x, b.select(const(np.abs(centered) < radius), inside, ends))


@lowering(Logistic, arithmetic=TFLITE)
@lowering(Tanh, arithmetic=TFLITE)
def interpolated_table(b: Builder, op: Sigmoid, x: Value) -> Value | Declined:
    qtype = qtype_of(x)
    symmetric = x.dtype == INT16 and qtype.zero_point == 0
    if not symmetric or op.out != QType(INT16, 2.0**-15):
        return b.decline("takes TFLite's int16 types")
    exponent = exponent_of(qtype.scale)
    if exponent == -12 or (exponent == -11 and isinstance(op, Tanh)):
        scaled = b.centered(x) * (3 << (exponent + 12))
    else:
        multiplier, shift = qtype.scale * 4096 * 3, 0
        while multiplier <= 32767 / 2 and shift <= 30:
            multiplier, shift = 2 * multiplier, shift + 1
        # Any greater multiplier could wrap, and nearly every x is past the table's end anyway.
        scaled = (b.centered(x) * min(int(multiplier), 65535) + ((1 << shift) >> 1)) >> shift
    return b.cast((table_tanh if isinstance(op, Tanh) else table_logistic)(b, scaled), INT16)

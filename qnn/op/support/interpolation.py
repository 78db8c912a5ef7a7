"""TFLite's functions of int16: 513 samples, with straight lines between them."""

from collections.abc import Callable

import numpy as np

from qnn.dtypes import INT16, INT32, Array, DType, round_away_from_zero
from qnn.ir import QType, Value
from qnn.op.builder import Builder


def sample(function: Callable[[Array], Array], x: QType, out: QType, dtype: DType) -> Array:
    """Sample a real function every 128 steps of `x`, computing in the float `dtype`.

    Each sample moves by half of the error at the middle of its segment. Like TFLite, this ignores
    the zero point of `out`.
    """

    def span(qtype: QType) -> Array:
        ends = np.array([-32768, 32767]) - qtype.zero_point
        return np.asarray(ends.astype(dtype) * dtype.type(qtype.scale))

    def evaluate(points: Array) -> Array:
        return np.asarray(function(points).astype(dtype) * (65536 / (top - bottom)))

    (first, last), (bottom, top) = span(x), span(out)
    step = (last - first) / 512
    with np.errstate(all="ignore"):
        points = first + np.arange(513, dtype=dtype) * step
        values, middles = evaluate(points), evaluate(points[:-1] + step / 2)
        samples = round_away_from_zero(values[:-1])
        errors = round_away_from_zero((values[1:] + samples) / 2) - round_away_from_zero(middles)
        end = round_away_from_zero(evaluate(np.array([last])))
        table = np.append(samples - round_away_from_zero(errors / 2), end)
    return np.asarray(np.fmin(np.fmax(table, -32768), 32767)).astype(INT16)


def look_up(b: Builder, x: Value, table: Array) -> Value:
    """Interpolate at int32 `x`, which lies in the range of int16. The result is int32."""
    index = (x >> 7) + 256
    slopes = b.lut(index, np.diff(table).astype(INT32))
    return b.lut(index, table[:-1].astype(INT32)) + ((slopes * (x & 127) + 64) >> 7)

"""QLinearSoftmax."""

import math

import numpy as np

from qnn.dtypes import FLOAT32, FLOAT64, INT32, INT64, Array
from qnn.ir import Dim, Value, dims
from qnn.op.builder import Builder, Declined, qtype_of
from qnn.op.compat.onnxruntime import steps
from qnn.op.lowering import lowering
from qnn.op.quantized.quantization import round_steps
from qnn.op.quantized.softmax import Softmax
from qnn.op.runtimes import ONNXRUNTIME


def _exponentials(scale: float, length: int) -> Array:
    """By distance from a row's maximum, scaled up until a row's sum nearly fills float32."""
    headroom = float(np.float32(math.log(np.finfo(FLOAT32).max / np.float32(length)))) - 5
    return np.asarray(np.exp((headroom / scale - np.arange(256)) * scale), FLOAT32)


def _open_exponentials(b: Builder, scale: float, length: Dim) -> Value:
    """The same as primitives. The headroom's exponential is the quotient, moved by its rounding."""
    quotient = b.cast(np.finfo(FLOAT32).max / b.size(dims.maximum(length, 1), FLOAT32), FLOAT64)
    exact = _logarithm(b, quotient)
    moved = b.cast(b.cast(exact, FLOAT32), FLOAT64) - exact
    top = quotient * (1 + moved * (1 + moved / 2))
    return b.cast(top * np.exp(-5 - np.arange(256) * scale), FLOAT32)


def _logarithm(b: Builder, x: Value) -> Value:
    """Of a positive float64, to its last digits, which `nn.log` does not keep."""
    bits = b.bitcast(x, INT64)
    fraction = b.bitcast((bits & (2**52 - 1)) | (1023 << 52), FLOAT64)
    z = (fraction - 1) / (fraction + 1)
    series = b.const(0, FLOAT64)
    for odd in range(33, 0, -2):
        series = series * (z * z) + 2 / odd
    return b.cast((bits >> 52) - 1023, FLOAT64) * math.log(2) + series * z


@lowering(Softmax, arithmetic=ONNXRUNTIME)
def softmax_by_float_table(b: Builder, op: Softmax, x: Value) -> Value | Declined:
    axis = op.axis % x.rank
    if not steps.has_kernel(op.out, x) or x.shape[axis] == 0:
        return b.decline(steps.NO_KERNEL)
    if steps.overflows(1 / op.out.scale):
        return b.decline(steps.OVERFLOW)
    levels = np.floor(np.float32(1) / steps.scale_of(op.out))
    scale = float(np.float32(qtype_of(x).scale * op.beta))
    length = x.shape[axis]
    table = (
        _exponentials(scale, length)
        if isinstance(length, int)
        else _open_exponentials(b, scale, length)
    )
    powers = b.lut(b.cast(b.reduce("max", x, [axis]), INT32) - b.cast(x, INT32), table)
    total = steps.ordered_sum(b, powers, axis)
    share = b.cast(powers, FLOAT64) * levels / b.cast(total, FLOAT64)
    return round_steps(b, share, op.out, steps.EVEN)

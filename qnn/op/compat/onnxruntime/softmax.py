"""QLinearSoftmax."""

import math

import numpy as np

from qnn.dtypes import FLOAT32, FLOAT64, INT32, Array
from qnn.ir import Value, dims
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


@lowering(Softmax, arithmetic=ONNXRUNTIME)
def softmax_by_float_table(b: Builder, op: Softmax, x: Value) -> Value | Declined:
    axis = op.axis % x.rank
    if not steps.has_kernel(op.out, x) or x.shape[axis] == 0:
        return b.decline(steps.NO_KERNEL)
    if steps.overflows(1 / op.out.scale):
        return b.decline(steps.OVERFLOW)
    levels = np.floor(np.float32(1) / steps.scale_of(op.out))
    scale = float(np.float32(qtype_of(x).scale * op.beta))
    table = _exponentials(scale, *dims.static([x.shape[axis]]))
    powers = b.lut(b.cast(b.reduce("max", x, [axis]), INT32) - b.cast(x, INT32), table)
    total = steps.ordered_sum(b, powers, axis)
    share = b.cast(powers, FLOAT64) * levels / b.cast(total, FLOAT64)
    return round_steps(b, share, op.out, steps.EVEN)

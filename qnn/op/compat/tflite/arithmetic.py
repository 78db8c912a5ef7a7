"""TFLite's ADD, SUB and CONCATENATION."""

import numpy as np

from qnn.dtypes import FLOAT32, INT32
from qnn.ir import Value
from qnn.op.builder import Builder, Declined, qtype_of
from qnn.op.lowering import lowering
from qnn.op.quantized.arithmetic import Add, Sub, Sum
from qnn.op.quantized.movement import Concatenate
from qnn.op.runtimes import TFLITE


@lowering(Add, arithmetic=TFLITE)
@lowering(Sub, arithmetic=TFLITE)
def sum_with_headroom(b: Builder, op: Sum, x: Value, y: Value) -> Value | Declined:
    """Shift both operands up, bring them to twice the larger scale, and rescale their sum."""
    width = max(x.dtype.itemsize, y.dtype.itemsize)
    if width == 4:
        return b.decline("takes operands of 8 or 16 bits")
    headroom = 20 if width == 1 else 15
    common = 2 * np.maximum(qtype_of(x).scales(x.rank), qtype_of(y).scales(y.rank))
    left, right = (
        b.multiply(b.centered(t) << headroom, qtype_of(t).scales(t.rank) / common, op.rounding)
        for t in (x, y)
    )
    total = left - right if op.subtracts else left + right
    return b.rescale(total, common / 2**headroom, op.out, op.rounding)


@lowering(Concatenate, arithmetic=TFLITE)
def join_through_floats(b: Builder, op: Concatenate, *parts: Value) -> Value | Declined:
    """Rescale in float32, through the reciprocal of the output's scale."""
    qtypes = [op.out, *map(qtype_of, parts)]
    plain = all(qtype.dtype.itemsize == 1 and not qtype.channels for qtype in qtypes)
    if not plain:
        return b.decline("takes 8 bits and per-tensor parameters")

    def rescaled(x: Value) -> Value:
        with np.errstate(all="ignore"):
            ratio = np.float32(qtype_of(x).scale) * (np.float32(1) / np.float32(op.out.scale))
            offset = np.float32(-qtype_of(x).zero_point) * ratio
        steps = b.round(b.cast(x, FLOAT32) * ratio + offset, "away")
        return b.narrow(b.cast(steps, INT32), op.out)

    return b.concat([x if x.qtype == op.out else rescaled(x) for x in parts], op.axis)

"""TFLite's AVERAGE_POOL_2D and MEAN."""

import math

from qnn.dtypes import INT32, INT64
from qnn.ir import QType, Value, retype
from qnn.op.builder import Builder, Declined, qtype_of
from qnn.op.lowering import lowering
from qnn.op.quantized.pooling import AvgPool2d, Mean, axis_sums, window_sums
from qnn.op.rounding import double_round, split_multiplier
from qnn.op.runtimes import TFLITE


@lowering(AvgPool2d, arithmetic=TFLITE)
def average_stored_integers(b: Builder, op: AvgPool2d, x: Value) -> Value | Declined:
    """Average the stored integers, so that ties go away from 0 and not from the zero point."""
    if op.out != x.qtype or op.count_padding:
        return b.decline("takes equal types and uncounted padding")
    total = window_sums(b, op, retype(x, QType(x.dtype, 1.0)))
    counts, most = b.cast(op.divisors(b, x.shape), INT64), math.prod(op.size)
    if most * most * 256**x.dtype.itemsize < 2**30:
        # The reciprocal, rounded up, then errs by less than any quotient lies from a tie.
        reciprocal = b.min((counts + (2**31 - 1)) / counts, 2**31 - 1)
        nearest = b.mulh_round(b.abs(total), b.cast(reciprocal, INT32))
    else:
        counts = b.cast(counts, total.dtype)
        nearest = (b.abs(total) + (counts >> 1)) / counts
    return b.cast(b.select(b.lt(total, 0), -nearest, nearest), x.dtype)


@lowering(Mean, arithmetic=TFLITE)
def divide_the_multiplier(b: Builder, op: Mean, x: Value) -> Value | Declined:
    """Fold the division into the multiplier, truncating it."""
    qtype, count = qtype_of(x), op.count(x)
    if qtype.channels or op.out.channels:
        return b.decline("takes per-tensor parameters")
    if x.dtype.itemsize == 4 or op.out.dtype.itemsize == 4:
        return b.decline("takes 8 or 16 bits")
    multiplier, exponent = map(int, split_multiplier(qtype.scale / op.out.scale))
    total, most = axis_sums(b, op, x), min(32, 31 + exponent)
    if isinstance(count, int) and total.dtype == INT32:
        shift = min(count.bit_length() - 1, most)
        steps = double_round(total, (multiplier << shift) // count, exponent - shift)
    else:
        counts = b.size(count, INT64)
        shifts = b.min(63 - b.clz(counts), most)
        product = b.cast(total, INT64) * ((multiplier << shifts) / counts)
        high = ((product >> 30 - b.clamp(exponent - shifts, 0, 30)) + 1) >> 1
        steps = b.shr_round(high, b.max(shifts - exponent, 0))
    return b.reshape(b.narrow(steps, op.out), op.infer(x.type).shape)

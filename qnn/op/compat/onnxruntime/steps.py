"""The steps that ONNX Runtime's kernels share."""

import functools
import operator

import numpy as np
from numpy.typing import ArrayLike

from qnn import dtypes
from qnn.dtypes import FLOAT32, INT8, Array
from qnn.ir import QType, Value
from qnn.op.builder import Builder, qtype_of
from qnn.op.quantized.quantization import round_steps
from qnn.op.rounding import Rounding

EVEN = Rounding.FLOAT32_EVEN
NO_KERNEL = "takes 8 bits and per-tensor parameters"
OVERFLOW = "takes scales whose ratios are finite in float32"
_LEAST, _MOST = 2.0**-149, float(np.finfo(FLOAT32).max)

#: A longer ordered sum is a loop.
UNROLLED_TERMS = 64


def is_byte(qtype: QType) -> bool:
    """Whether the fused kernels take this type: 8 bits, and one scale that float32 can hold."""
    return qtype.dtype.itemsize == 1 and not qtype.channels and _LEAST <= qtype.scale <= _MOST


def overflows(*ratios: ArrayLike) -> bool:
    """Whether a kernel's sums of 8-bit multiples of these could be infinite, and then NaN."""
    return not np.all(np.asarray(ratios) < _MOST / 1024)


def has_kernel(out: QType, *operands: Value) -> bool:
    return is_byte(out) and all(is_byte(qtype_of(x)) for x in operands)


def scale_of(qtype: QType) -> np.float32:
    return np.float32(qtype.scale)


def nearest(reals: ArrayLike, out: QType) -> Array:
    """What QuantizeLinear makes of `reals`, for a type with one scale."""
    with np.errstate(all="ignore"):
        steps = np.rint(np.asarray(reals, FLOAT32) / scale_of(out)) + out.zero_point
    low, high = dtypes.int_range(out.dtype)
    return np.asarray(np.fmin(np.fmax(steps, low), high), out.dtype)


def offset_of(qtype: QType, signed: bool) -> int:
    """What is added to stored integers. ONNX Runtime turns int8 into uint8 before it fuses."""
    return 128 if qtype.dtype == INT8 and not signed else 0


def zero_of(qtype: QType, signed: bool) -> np.float32:
    return np.float32(qtype.zero_point + offset_of(qtype, signed))


def store(b: Builder, shifted: Value, out: QType, signed: bool) -> Value:
    """Round floats that already include `zero_of(out)`, which decides where ties go."""
    return round_steps(b, shifted, QType(out.dtype, 1.0, -offset_of(out, signed)), EVEN)


def ordered_sum(b: Builder, terms: Value, axis: int) -> Value:
    """Add float32 entries from first to last. `axis` stays, with size 1."""
    count = terms.shape[axis]
    if isinstance(count, int) and count <= UNROLLED_TERMS:
        return functools.reduce(operator.add, (b.slice(terms, axis, at, 1) for at in range(count)))
    others = [at for at in range(terms.rank) if at != axis]
    sequence = b.transpose(terms, [axis, *others])
    start = b.broadcast(b.const(0, FLOAT32), sequence.shape[1:])
    (total,), _ = b.scan(lambda sums, entry, _: ([sums[0] + entry[0]], []), [start], [sequence])
    return b.reshape(total, [1 if at == axis else size for at, size in enumerate(terms.shape)])

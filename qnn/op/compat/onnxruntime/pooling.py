"""QLinearAveragePool and QLinearGlobalAveragePool."""

import functools
import math
import operator

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, INT32
from qnn.ir import Value, define_op, dims
from qnn.op import prim
from qnn.op.builder import Builder, Declined, qtype_of
from qnn.op.compat.onnxruntime import steps
from qnn.op.compat.onnxruntime.steps import EVEN, scale_of
from qnn.op.lowering import lowering
from qnn.op.quantized.pooling import AvgPool2d, Mean, axis_sums
from qnn.op.quantized.quantization import dequantize, round_steps
from qnn.op.runtimes import ONNXRUNTIME
from qnn.op.support import window


@define_op("qnn.signed_avg_pool2d")
@attrs.frozen
class SignedAvgPool2d(AvgPool2d):
    """QLinearAveragePool on int8. Its ties can differ from `avg_pool2d`'s, which works on uint8."""


@lowering(Mean, arithmetic=ONNXRUNTIME)
def scale_sums(b: Builder, op: Mean, x: Value) -> Value | Declined:
    if not steps.has_kernel(op.out, x):
        return b.decline(steps.NO_KERNEL)
    count, scale = op.count(x), scale_of(qtype_of(x))
    with np.errstate(all="ignore"):
        greatest = scale / (scale_of(op.out) * np.float32(max(dims.bounds(count)[0], 1)))
    if steps.overflows(greatest):
        dims.static([count])  # since it decides
        return b.decline(steps.OVERFLOW)
    ratio = scale / (b.size(count, FLOAT32) * scale_of(op.out))
    mean = round_steps(b, b.cast(axis_sums(b, op, x), FLOAT32) * ratio, op.out, EVEN)
    return b.reshape(mean, op.infer(x.type).shape)


@lowering(SignedAvgPool2d)
def pool_as_unsigned(b: Builder, op: SignedAvgPool2d, x: Value) -> Value:
    return AvgPool2d(**attrs.asdict(op, recurse=False))(x)


@lowering(AvgPool2d, arithmetic=ONNXRUNTIME)
@lowering(SignedAvgPool2d, arithmetic=ONNXRUNTIME)
def average_real_values(b: Builder, op: AvgPool2d, x: Value) -> Value | Declined:
    if not steps.has_kernel(op.out, x):
        return b.decline(steps.NO_KERNEL)
    # A window that is the whole image goes to another kernel.
    whole = Mean((1, 2), op.out, keepdims=True, rounding=EVEN)
    is_plain = not any(op.padding) and op.dilation == (1, 1)
    if is_plain and op.size == x.shape[1:3]:
        return whole(x)
    signed = isinstance(op, SignedAvgPool2d)
    mean = _window_sums(b, op, x) / b.cast(op.divisors(b, x.shape), FLOAT32)
    y = steps.store(b, mean / scale_of(op.out) + steps.zero_of(op.out, signed), op.out, signed)
    pairs = list(zip(x.shape[1:3], op.size, strict=True))
    if not is_plain or any(isinstance(size, int) and size != taps for size, taps in pairs):
        return y
    first = whole(b.slice(b.slice(x, 1, 0, op.size[0]), 2, 0, op.size[1]))
    spare = b.size(sum(size - taps for size, taps in pairs), INT32)
    return b.select(b.eq(spare, 0), b.raw(first), b.raw(y))


def _window_sums(b: Builder, op: AvgPool2d, x: Value) -> Value:
    """Add the real values of each window in float32, row by row."""
    shape = op.pooled_shape(x.type)
    padded = b.pad(x, window.pad_widths(op.padding), qtype_of(x).zero_point)
    count = math.prod(op.size)
    if count <= steps.UNROLLED_TERMS:
        starts = (np.multiply(tap, op.dilation) for tap in np.ndindex(op.size))
        taps = (prim.Slice((0, *at, 0), shape, (1, *op.strides, 1))(padded) for at in starts)
        return functools.reduce(operator.add, map(dequantize, taps))
    for axis in (1, 0):
        origins = b.iota(shape[axis + 1]) * op.strides[axis]
        reach = np.arange(op.size[axis])[:, None] * op.dilation[axis]
        padded = b.gather(padded, origins + reach, axis + 1)
    stacked = b.reshape(b.transpose(padded, (1, 3, 0, 2, 4, 5)), (count, *shape))
    return b.reshape(steps.ordered_sum(b, dequantize(stacked), 0), shape)

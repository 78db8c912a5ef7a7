"""QLinearAdd, QLinearMul and QLinearConcat, and what ONNX Runtime leaves in float."""

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, Array
from qnn.ir import Shape, Value, define_op
from qnn.op import prim
from qnn.op.builder import Builder, Declined, qtype_of
from qnn.op.compat.onnxruntime import steps
from qnn.op.compat.onnxruntime.steps import EVEN, scale_of, zero_of
from qnn.op.lowering import lowering
from qnn.op.quantized.arithmetic import Add, Arithmetic, Mul, Sub
from qnn.op.quantized.movement import Concatenate
from qnn.op.quantized.quantization import Quantize, dequantize
from qnn.op.runtimes import ONNXRUNTIME


@define_op("qnn.signed_add")
@attrs.frozen
class SignedAdd(Add):
    """QLinearAdd on int8. Its ties can differ from those of `add`, which works on uint8."""


@define_op("qnn.signed_mul")
@attrs.frozen
class SignedMul(Mul):
    """QLinearMul on int8. Its ties can differ from those of `mul`, which works on uint8."""


@lowering(Add, arithmetic=ONNXRUNTIME)
@lowering(Sub, arithmetic=ONNXRUNTIME)
@lowering(Mul, arithmetic=ONNXRUNTIME)
@lowering(SignedAdd, arithmetic=ONNXRUNTIME)
@lowering(SignedMul, arithmetic=ONNXRUNTIME)
def compute_as_written(b: Builder, op: Arithmetic, x: Value, y: Value) -> Value | Declined:
    widest = max(dtype.itemsize for dtype in (x.dtype, y.dtype, op.out.dtype))
    if widest == 4:
        return b.decline("takes 8 or 16 bits")
    combine = (
        prim.Mul() if isinstance(op, Mul) else prim.Sub() if isinstance(op, Sub) else prim.Add()
    )
    return Quantize(op.out, EVEN)(combine(dequantize(x), dequantize(y)))


def swaps_operands(x: Shape, y: Shape) -> bool:
    """Whether x is the one that repeats along the innermost run, which the kernel takes second."""
    rank = max(len(x), len(y))
    for at in range(1, rank + 1):
        left, right = (shape[-at] if at <= len(shape) else 1 for shape in (x, y))
        if (left, right) != (1, 1):
            return left == 1
    return True


@lowering(Add, arithmetic=ONNXRUNTIME)
@lowering(SignedAdd, arithmetic=ONNXRUNTIME)
def add_by_fma(b: Builder, op: Add, x: Value, y: Value) -> Value | Declined:
    if not steps.has_kernel(op.out, x, y):
        return b.decline(steps.NO_KERNEL)
    if steps.overflows(*(qtype_of(each).scale / op.out.scale for each in (x, y))):
        return b.decline(steps.OVERFLOW)
    signed = isinstance(op, SignedAdd)
    if swaps_operands(x.shape, y.shape):
        x, y = y, x

    def term(value: Value) -> tuple[Value, Array, Array]:
        qtype, stored = qtype_of(value), b.cast(value, FLOAT32)
        offset = steps.offset_of(qtype, signed)
        ratio = scale_of(qtype) / scale_of(op.out)
        return (
            stored + offset if offset else stored,
            np.array(ratio),
            np.array(zero_of(qtype, signed)),
        )

    (left, left_ratio, left_zero), (right, right_ratio, right_zero) = term(x), term(y)
    zeros = prim.Fma().evaluate(left_ratio, left_zero, right_ratio * right_zero)
    total = b.fma(left, left_ratio, b.fma(right, right_ratio, zero_of(op.out, signed) - zeros))
    return steps.store(b, total, op.out, signed)


@lowering(Mul, arithmetic=ONNXRUNTIME)
@lowering(SignedMul, arithmetic=ONNXRUNTIME)
def scale_product(b: Builder, op: Mul, x: Value, y: Value) -> Value | Declined:
    if not steps.has_kernel(op.out, x, y):
        return b.decline(steps.NO_KERNEL)
    signed = isinstance(op, SignedMul)
    with np.errstate(all="ignore"):
        ratio = scale_of(qtype_of(x)) * scale_of(qtype_of(y)) / scale_of(op.out)
    if steps.overflows(ratio):
        return b.decline(steps.OVERFLOW)
    product = b.cast(b.centered(x) * b.centered(y), FLOAT32)
    return steps.store(b, product * ratio + zero_of(op.out, signed), op.out, signed)


@lowering(Concatenate, arithmetic=ONNXRUNTIME)
def join_through_floats(b: Builder, op: Concatenate, *parts: Value) -> Value | Declined:
    if any(x.dtype.itemsize == 4 for x in parts):
        return b.decline("takes 8 or 16 bits")
    quantize = Quantize(op.out, EVEN)
    return b.concat([x if x.qtype == op.out else quantize(dequantize(x)) for x in parts], op.axis)

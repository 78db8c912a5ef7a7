"""Arithmetic, activation functions, reductions and changes of type."""

import math
from typing import Any

import tflite

from qnn import dtypes
from qnn.dtypes import FLOAT32, INT8, INT16, INT32, INT64, UINT8
from qnn.export.tflite.builtin import builtin, ints, need, writes
from qnn.export.tflite.checks import KERNEL_DTYPES, follows_tflite, of_one_dtype
from qnn.export.tflite.layers import NO_ACTIVATION
from qnn.ir import Op, QType, Tensor, Value, const, dims
from qnn.op import nn, prim
from qnn.op.builder import Builder, qtype_of
from qnn.op.compat.tflite import nonlinear, normalization
from qnn.op.compat.tflite.forms import with_axis_last
from qnn.op.compat.tflite.functions import Tabulated
from qnn.op.nn.reduction import sorted_axes
from qnn.op.quantized import arithmetic, leaky, pooling, reduction, sigmoids
from qnn.op.quantized.clipping import Clip
from qnn.op.quantized.quantization import Dequantize, Quantize, Requantize
from qnn.op.quantized.softmax import INT16_PROBABILITIES, Softmax, probabilities
from qnn.op.quantized.table import Lookup
from qnn.op.rounding import Rounding

#: The real range of each clip that has a name, as an operator and as a fused activation.
CLIPS = {"RELU": (0.0, math.inf), "RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0)}

#: The ops that are one operator without options. A quantized op goes by its float op.
_OPERATORS: dict[type[Op], str] = {
    nn.Abs: "ABS", nn.Add: "ADD", nn.Cos: "COS", nn.Div: "DIV", nn.Exp: "EXP",
    nn.HardSwish: "HARD_SWISH", nn.Log: "LOG", nn.Maximum: "MAXIMUM", nn.Minimum: "MINIMUM",
    nn.Mul: "MUL", nn.Neg: "NEG", nn.Pow: "POW", nn.PRelu: "PRELU", nn.Rsqrt: "RSQRT",
    nn.Sigmoid: "LOGISTIC", nn.Sin: "SIN", nn.Sqrt: "SQRT", nn.Square: "SQUARE",
    nn.SquaredDifference: "SQUARED_DIFFERENCE", nn.Sub: "SUB", nn.Tanh: "TANH",
}  # fmt: skip
_PRIMITIVES: dict[type[Op], Op] = {
    prim.Add: nn.Add(), prim.Div: nn.Div(), prim.Max: nn.Maximum(), prim.Min: nn.Minimum(),
    prim.Mul: nn.Mul(), prim.Sqrt: nn.Sqrt(), prim.Sub: nn.Sub(),
}  # fmt: skip
_COMPARISONS = {"eq": "EQUAL", "ne": "NOT_EQUAL", "lt": "LESS", "le": "LESS_EQUAL"}


@writes(*_OPERATORS, nn.Elu, nn.Gelu, nn.LeakyRelu)
@writes(arithmetic.Add, arithmetic.Sub, arithmetic.Mul, nonlinear.Div, nonlinear.SquaredDifference)
@writes(leaky.LeakyRelu, leaky.PRelu, sigmoids.Logistic, sigmoids.Tanh, Tabulated)
def function(b: Builder, op: Op, y: Tensor, *operands: Value) -> Value:
    follows_tflite(op)
    of_one_dtype(y, *operands)
    need(y.rank <= 6 or len(operands) == 1, "at most 6 axes")
    if isinstance(op, sigmoids.Sigmoid):
        tanh = QType(y.dtype, 2.0**-7, dtypes.qmin(y.dtype) + 128)
        narrow = tanh if isinstance(op, sigmoids.Tanh) else probabilities(y.dtype)
        fixed = INT16_PROBABILITIES if y.dtype == INT16 else narrow
        need(y.qtype == fixed, f"{fixed} for its result")
    if isinstance(op, arithmetic.Sum):
        headroom = 2**14 if y.dtype == INT16 else 2**19
        widest = max(qtype_of(x).scale for x in operands)
        need(widest < headroom * op.out.scale, f"a result at most {headroom} times as fine")
    kind = op.in_float() or op
    if isinstance(kind, nn.LeakyRelu):
        if kind.alpha == -1:
            return builtin("ABS", y, *operands)
        return builtin("LEAKY_RELU", y, *operands, alpha=kind.alpha)
    if isinstance(kind, nn.Gelu):
        return builtin("GELU", y, *operands, approximate=kind.approximate)
    if isinstance(kind, nn.Elu):
        need(kind == nn.Elu(), "alpha and gamma of 1")
        return builtin("ELU", y, *operands)
    operator = _OPERATORS[type(kind)]
    options: dict[str, Any] = {**NO_ACTIVATION} if operator in ("ADD", "SUB", "MUL") else {}
    if operator in ("ADD", "SUB"):
        options["pot_scale_int16"] = False
    return builtin(operator, y, *operands, **options)


@writes(*_PRIMITIVES)
def primitive(b: Builder, op: Op, y: Tensor, *operands: Value) -> Value:
    if y.dtype == FLOAT32:
        return _PRIMITIVES[type(op)](*operands)
    operator, qtypes = _OPERATORS[type(_PRIMITIVES[type(op)])], {x.qtype for x in operands}
    if y.dtype in (INT32, INT64) and qtypes == {None} and operator in ("ADD", "SUB", "MUL"):
        return builtin(operator, y, *operands, **NO_ACTIVATION)
    need(isinstance(op, prim.Max | prim.Min) and len(qtypes) == 1, "floats")
    need(y.dtype in (*KERNEL_DTYPES, INT32, INT64), "floats, bytes or signed integers")
    return builtin(operator, Tensor(y.shape, operands[0].type.element), *operands)


@writes(prim.Compare)
def compare(b: Builder, op: prim.Compare, y: Tensor, x: Value, other: Value) -> Value:
    need(x.dtype in (FLOAT32, INT32, INT64) and y.rank <= 4, "plain numbers, with at most 4 axes")
    return builtin(_COMPARISONS[op.relation], y, b.raw(x), b.raw(other))


@writes(prim.And, prim.Or)
def logic(b: Builder, op: Op, y: Tensor, *operands: Value) -> Value:
    need(y.dtype.kind == "b" and y.rank <= 4, "bools, with at most 4 axes")
    return builtin("LOGICAL_AND" if isinstance(op, prim.And) else "LOGICAL_OR", y, *operands)


def _stored_bounds(x: Value, low: float, high: float) -> list[float]:
    return list(map(int, Clip(low, high).bounds(x.qtype, 0))) if x.qtype else [low, high]


def between_bounds(x: Value, low: float, high: float) -> Value:
    own, widest = _stored_bounds(x, low, high), _stored_bounds(x, -math.inf, math.inf)
    for operator, bound, end in zip(("MAXIMUM", "MINIMUM"), own, widest, strict=True):
        x = x if bound == end else builtin(operator, x, x, const(bound, x.type.element))
    return x


@writes(nn.Relu, nn.Clip, Clip)
def clip(b: Builder, op: Any, y: Tensor, x: Value) -> Value:
    of_one_dtype(x)
    low, high = (0.0, math.inf) if isinstance(op, nn.Relu) else (op.low, op.high)
    # A clip that a type's saturation has made idle keeps its name, as in the source.
    for name, named in sorted(CLIPS.items(), key=lambda each: each[1] != (low, high)):
        if _stored_bounds(x, *named) == _stored_bounds(x, low, high):
            return builtin(name, y, x)
    return between_bounds(x, low, high)


@writes(Lookup)
def table(b: Builder, op: Lookup, y: Tensor, x: Value, entries: Value) -> Value:
    need(entries.shape == (256**x.dtype.itemsize,), "a table with every entry")
    index = b.cast(x, INT32) + -dtypes.qmin(x.dtype)
    return b.reshape(b.gather(entries, b.reshape(index, (-1,)), 0), y.shape)


@writes(prim.Cast)
def cast(b: Builder, op: Op, y: Tensor, x: Value) -> Value:
    need(x.dtype.kind != "f" or y.dtype.kind in "fb", "only casts that cannot saturate")
    return x if x.type == y else builtin("CAST", y, x)


@writes(Quantize, Requantize, Dequantize)
def convert(b: Builder, op: Op, y: Tensor, x: Value) -> Value:
    for side in (x, y):
        of_one_dtype(side)
    if isinstance(op, Dequantize):
        return builtin("DEQUANTIZE", y, x)
    if isinstance(op, Quantize) and op.rounding is not Rounding.HALF_AWAY:
        follows_tflite(op)
    if isinstance(op, Requantize) and qtype_of(x).scale != op.out.scale:
        follows_tflite(op)
    if {x.dtype, y.dtype} == {UINT8, INT16}:
        # No kernel joins these two, and int8 holds the same numbers as uint8.
        byte = qtype_of(x if x.dtype == UINT8 else Value(y))
        signed = QType(INT8, byte.scale, byte.zero_point - 128)
        x = builtin("QUANTIZE", Tensor(y.shape, signed), x)
    return x if x.type == y else builtin("QUANTIZE", y, x)


def _along(axis: int, operator: str, y: Tensor, x: Value, **options: Any) -> Value:
    rows = with_axis_last(x, axis)
    return with_axis_last(builtin(operator, Tensor(rows.shape, y.element), rows, **options), axis)


@writes(nn.Softmax, Softmax)
def softmax(b: Builder, op: Any, y: Tensor, x: Value) -> Value:
    follows_tflite(op)
    of_one_dtype(x, y)
    if x.qtype:
        fixed = INT16_PROBABILITIES if x.dtype == INT16 else probabilities(x.dtype)
        need(y.qtype == fixed, f"{fixed} for its result")
    return _along(op.axis, "SOFTMAX", y, x, beta=getattr(op, "beta", 1.0))


@writes(nn.LogSoftmax, normalization.LogSoftmax)
def log_softmax(b: Builder, op: Op, y: Tensor, x: Value) -> Value:
    return _along(getattr(op, "axis", -1), "LOG_SOFTMAX", y, x)


@writes(normalization.L2Normalize)
def unit_vectors(b: Builder, op: Op, y: Tensor, x: Value) -> Value:
    return builtin("L2_NORMALIZATION", y, x)


@writes(nn.Mean, pooling.Mean, nn.Sum, reduction.Sum, nn.ReduceMax, nn.ReduceMin)
def reduce(b: Builder, op: Any, y: Tensor, x: Value) -> Value:
    follows_tflite(op)
    of_one_dtype(x, y)
    operator = op.name.partition(".")[2].upper()
    return builtin(operator, y, x, ints(sorted_axes(op.axes, x.rank)), keep_dims=op.keepdims)


@writes(prim.Reduce)
def reduce_stored(b: Builder, op: prim.Reduce, y: Tensor, x: Value) -> Value:
    operator = {"max": "REDUCE_MAX", "min": "REDUCE_MIN"}.get(op.kind, "SUM")
    need(op.kind != "prod" and x.dtype == y.dtype, "no product, and one dtype")
    need(x.dtype == FLOAT32 or op.kind != "sum", "floats")
    of_one_dtype(x)
    return builtin(operator, Tensor(y.shape, x.type.element), x, ints(op.axes), keep_dims=True)


@writes(nn.ArgMax, nn.ArgMin)
def find_extreme(b: Builder, op: Any, y: Tensor, x: Value) -> Value:
    x = b.cast(x, INT32) if x.dtype == INT16 else x
    need(x.dtype in (FLOAT32, INT8, UINT8, INT32), "float32, or integers of at most 32 bits")
    need(y.dtype in (INT32, INT64) and not op.last, "the first extreme, as int32 or int64")
    axis = dims.normalize_axis(op.axis, x.rank)
    found = Tensor([size for at, size in enumerate(x.shape) if at != axis], y.dtype)
    code = getattr(tflite.TensorType, y.dtype.name.upper())
    operator = "ARG_MAX" if isinstance(op, nn.ArgMax) else "ARG_MIN"
    return b.reshape(builtin(operator, found, x, ints(axis), output_type=code), y.shape)

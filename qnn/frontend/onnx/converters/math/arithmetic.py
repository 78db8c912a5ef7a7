"""Elementwise arithmetic and logic. Floats become `nn.` ops, and other types primitives."""

import functools
import math
from collections.abc import Callable

import numpy as np

from qnn.dtypes import BOOL, FLOAT32, FLOAT64
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.math import integers
from qnn.frontend.onnx.file import constants
from qnn.frontend.onnx.file.protos import TensorProto
from qnn.frontend.onnx.layout import Permuted, aligned, b
from qnn.frontend.onnx.registry import converter
from qnn.ir import Op, Value, const
from qnn.op import nn, prim
from qnn.transform.canonicalization import constant_value

_ARITHMETIC: dict[str, tuple[Op, Op]] = {
    "Add": (nn.Add(), prim.Add()),
    "Sum": (nn.Add(), prim.Add()),
    "Sub": (nn.Sub(), prim.Sub()),
    "Mul": (nn.Mul(), prim.Mul()),
    "Div": (nn.Div(), prim.Div()),
    "Min": (nn.Minimum(), prim.Min()),
    "Max": (nn.Maximum(), prim.Max()),
}
_LOGIC: dict[str, Callable[[Value, Value], Value]] = {
    "Equal": b.eq,
    "Less": b.lt,
    "LessOrEqual": b.le,
    "Greater": b.gt,
    "GreaterOrEqual": b.ge,
    "And": prim.And(),
    "Or": prim.Or(),
    "Xor": prim.Xor(),
    "BitwiseAnd": prim.And(),
    "BitwiseOr": prim.Or(),
    "BitwiseXor": prim.Xor(),
}


def arithmetic(name: str, x: Value, y: Value) -> Value:
    return _ARITHMETIC[name][x.dtype.kind != "f"](x, y)


def elementwise(function: Callable[..., Value], *operands: Permuted) -> Permuted:
    """Apply a function to operands that broadcast, without moving the largest."""
    values, order = aligned(operands)
    return Permuted(function(*values), order)


def in_float32(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """Let a function that is approximated in float32 take float64 too."""

    def narrowed(x: Value) -> Value:
        if x.dtype.kind != "f":
            raise ModelError(f"the data is {x.type}; expected floats")
        return b.cast(function(b.cast(x, FLOAT32)), x.dtype)

    return narrowed


@converter("Add", "Sub", "Mul", "Div", ignores=("broadcast", "consumed_inputs"))
def binary(call: OnnxNode) -> Permuted:
    return elementwise(functools.partial(arithmetic, call.op_type), call.laid(0), call.laid(1))


@converter("Sum", "Min", "Max", ignores=("consumed_inputs",))
def variadic(call: OnnxNode) -> Permuted:
    values, order = aligned(call.all_laid())
    return Permuted(functools.reduce(functools.partial(arithmetic, call.op_type), values), order)


@converter("Mean")
def mean(call: OnnxNode) -> Permuted:
    values, order = aligned(call.all_laid())
    total = functools.reduce(nn.Add(), values)
    return Permuted(nn.Div()(total, const(len(values), total.dtype)), order)


@converter(*_LOGIC, ignores=("broadcast",))
def logic(call: OnnxNode) -> Permuted:
    return elementwise(_LOGIC[call.op_type], call.laid(0), call.laid(1))


@converter("Not", "BitwiseNot")
def invert(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    dtype = x.stored.dtype
    return x.like(b.raw(x.stored) ^ (True if dtype == BOOL else np.array(-1).astype(dtype)))


@converter("BitShift")
def shift(call: OnnxNode) -> Permuted:
    op = prim.Shl() if call.choice("direction", "LEFT", "RIGHT") == "LEFT" else prim.Shr()
    return elementwise(op, call.laid(0), call.laid(1))


@converter("Where")
def where(call: OnnxNode) -> Permuted:
    return elementwise(b.select, call.laid(0), call.laid(1), call.laid(2))


@converter("Mod")
def modulo(call: OnnxNode) -> Permuted:
    def remainder(x: Value, y: Value) -> Value:
        x, y = b.raw(x), b.raw(y)
        rest = _float_remainder(x, y) if x.dtype.kind == "f" else x - x / y * y
        if call.flag("fmod"):
            return rest
        return b.select(b.ne(rest, 0) & (b.lt(rest, 0) ^ b.lt(y, 0)), rest + y, rest)

    return elementwise(remainder, call.laid(0), call.laid(1))


def _float_remainder(x: Value, y: Value) -> Value:
    """C's fmod. Each round takes 24 bits off the quotient, and is exact in float64."""
    if x.dtype != FLOAT32 or y.dtype != FLOAT32:
        raise UnsupportedError(f"operands of {x.dtype} and {y.dtype} are not supported")
    rest, divisor = b.cast(x, FLOAT64), b.cast(y, FLOAT64)
    for bits in range(264, -1, -24):
        step = divisor * 2.0**bits
        rest = rest - b.round(rest / step, "trunc") * step
    return b.select(b.lt(b.abs(x), b.abs(y)), x, b.cast(rest, FLOAT32))


@converter("Pow", ignores=("broadcast",))
def power(call: OnnxNode) -> Permuted:
    def raised(x: Value, y: Value) -> Value:
        if x.dtype.kind != "f":
            return integers.power(b.raw(x), y)
        exponent = b.cast(y, FLOAT32) if y.data is None else const(y.data, FLOAT32)
        if x.dtype == FLOAT64 and exponent.data is not None and exponent.data.tolist() == 2:
            return nn.Square()(x)
        result = b.cast(nn.Pow()(b.cast(x, FLOAT32), exponent), x.dtype)
        if y.dtype.kind == "f" or (y.data is not None and (y.data == exponent.data).all()):
            return result
        # float32 makes a large odd exponent even.
        return b.select(b.lt(x, 0.0) & b.ne(y & 1, 0), b.abs(result) * -1.0, result)

    return elementwise(raised, call.laid(0), call.laid(1))


@converter("Neg", "Abs", "Sign", ignores=("consumed_inputs",))
def signed(call: OnnxNode) -> Permuted:
    laid = call.laid(0)
    x = b.raw(laid.stored)
    if x.dtype.kind == "f":
        return laid.like({"Neg": nn.Neg(), "Abs": nn.Abs(), "Sign": nn.Sign()}[call.op_type](x))
    if call.op_type == "Sign":
        return laid.like(b.cast(b.gt(x, 0), x.dtype) - b.cast(b.lt(x, 0), x.dtype))
    return laid.like(-x if call.op_type == "Neg" else b.abs(x))


@converter("IsNaN")
def is_nan(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    return x.like(b.ne(x.stored, x.stored))


@converter("IsInf")
def is_infinite(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    low = -math.inf if call.flag("detect_negative", True) else math.nan
    high = math.inf if call.flag("detect_positive", True) else math.nan
    return x.like(b.eq(x.stored, low) | b.eq(x.stored, high))


def _narrowed(x: Value, code: int) -> Value:
    """Round as a 16-bit float type does. As in ONNX Runtime, x has become a float32 first."""
    if code not in constants.HALF_FLOATS:
        return x
    return nn.Narrow("float16" if code == TensorProto.FLOAT16 else "bfloat16")(x)


@converter("Cast", ignores=("saturate", "round_mode"))
def cast(call: OnnxNode) -> Permuted:
    x, code = call.laid(0), call.integer("to")
    result = b.cast(x.stored, constants.element_type(code))
    return x.like(result if x.stored.dtype.itemsize == 1 else _narrowed(result, code))


@converter("CastLike", ignores=("saturate", "round_mode"))
def cast_like(call: OnnxNode) -> Permuted:
    x, dtype = call.laid(0), call.laid(1).stored.dtype
    result = b.cast(x.stored, dtype)
    result = _narrowed(result, call.scope.float_type(call.node.input[1]))
    known = constant_value(result) if x.stored.data is not None and result.node else None
    return x.like(result if known is None else const(known))


@converter("BitCast")
def bit_cast(call: OnnxNode) -> Permuted:
    x, code = call.laid(0), call.integer("to")
    if code in constants.HALF_FLOATS:
        raise UnsupportedError(f"the element type {constants.type_name(code)} is not supported")
    dtype = constants.element_type(code)
    if BOOL in (dtype, x.stored.dtype) and dtype.itemsize == x.stored.dtype.itemsize:
        return x.like(b.cast(x.stored, dtype))
    return x.like(b.bitcast(x.stored, dtype))

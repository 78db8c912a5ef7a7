"""Functions of two or more operands, other than ADD, SUB and MUL."""

import math

from qnn.dtypes import FLOAT32, FLOAT64, INT32
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value
from qnn.op import nn
from qnn.op.compat.tflite.nonlinear import Div, SquaredDifference
from qnn.op.quantized.leaky import PRelu
from qnn.op.rounding import Rounding
from qnn.op.support.checks import require_dtype


def _is_quantized(x: Value) -> bool:
    """Kernels ignore the scale of a 32-bit tensor."""
    return x.qtype is not None and x.dtype.itemsize < 4


def _stored(call: TfliteOperator) -> tuple[Value, Value]:
    return b.raw(call.input(0)), b.raw(call.input(1))


@converter("MAXIMUM", "MINIMUM")
def extreme(call: TfliteOperator) -> Value:
    """The kernels compare stored integers, whatever their scales."""
    (x, y), greatest = _stored(call), call.name == "MAXIMUM"
    if x.dtype == FLOAT32:
        return (nn.Maximum() if greatest else nn.Minimum())(x, y)
    return b.max(x, y) if greatest else b.min(x, y)


@converter("PRELU")
def prelu(call: TfliteOperator) -> Value:
    x, slope = call.input(0), call.input(1)
    if x.dtype == FLOAT32:
        return nn.PRelu()(x, slope)
    return PRelu(call.out_qtype(), Rounding.TFLITE_DOUBLE)(x, slope)


@converter("SQUARED_DIFFERENCE")
def squared_difference(call: TfliteOperator) -> Value:
    if _is_quantized(call.input()):
        return SquaredDifference(call.out_qtype())(call.input(0), call.input(1))
    x, y = _stored(call)
    return nn.SquaredDifference()(x, y) if x.dtype == FLOAT32 else (x - y) * (x - y)


@converter("DIV")
def divide(call: TfliteOperator) -> Value:
    if _is_quantized(call.input()):
        return call.activate(Div(call.out_qtype())(call.input(0), call.input(1)))
    x, y = _stored(call)
    return call.activate(nn.Div()(x, y) if x.dtype == FLOAT32 else x / y)


def _wraps(rest: Value, y: Value) -> Value:
    """Where flooring takes one from a truncated quotient, whose remainder is `rest`."""
    return b.ne(rest, 0) & (b.lt(rest, 0) ^ b.lt(y, 0))


@converter("FLOOR_DIV")
def floor_div(call: TfliteOperator) -> Value:
    x, y = _stored(call)
    if x.dtype == FLOAT32:
        return b.cast(b.round(b.cast(x, FLOAT64) / b.cast(y, FLOAT64), "floor"), FLOAT32)
    quotient = x / y
    return quotient - b.cast(_wraps(x - quotient * y, y), x.dtype)


@converter("FLOOR_MOD")
def floor_mod(call: TfliteOperator) -> Value:
    x, y = _stored(call)
    if x.dtype == FLOAT32:
        # This is exact for quotients up to 2^29.
        top, bottom = b.cast(x, FLOAT64), b.cast(y, FLOAT64)
        rest = b.cast(top - b.round(top / bottom, "trunc") * bottom, FLOAT32)
        rest = b.select(b.lt(b.abs(x), b.abs(y)), x, rest)
    else:
        rest = x - x / y * y
    return b.select(_wraps(rest, y), rest + y, rest)


@converter("POW")
def power(call: TfliteOperator) -> Value:
    x, y = _stored(call)
    if x.dtype == FLOAT32:
        return nn.Pow()(x, y)
    require_dtype("the base", x.type, INT32)
    bits = 31 if y.data is None else int(y.data.max(initial=1)).bit_length()
    result = b.const(1, INT32)
    for bit in range(bits):
        result, x = b.select(b.ne(y & (1 << bit), 0), result * x, result), x * x
    return b.select(b.lt(y, 0), 0, result)


@converter("ATAN2")
def atan2(call: TfliteOperator) -> Value:
    y, x = _stored(call)
    require_dtype("the input", y.type, FLOAT32)
    steep = b.gt(b.abs(y), b.abs(x))
    short, long = b.min(b.abs(x), b.abs(y)), b.max(b.abs(x), b.abs(y))
    tangent = b.select(b.eq(short, long), b.cast(b.gt(long, 0), FLOAT32), short / long)
    # Halving the angle twice leaves a tangent under 0.2, where five terms of the series do.
    for _ in range(2):
        tangent = tangent / (b.sqrt(tangent * tangent + 1) + 1)
    series = b.const(0, FLOAT32)
    for power in (9, 7, 5, 3, 1):
        series = 4 / power - series * tangent * tangent
    angle = b.select(steep, math.pi / 2 - series * tangent, series * tangent)
    angle = b.select(b.lt(b.bitcast(x, INT32), 0), math.pi - angle, angle)
    return b.select(b.lt(b.bitcast(y, INT32), 0), -angle, angle)

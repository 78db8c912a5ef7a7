"""Functions of one operand. Most of the quantized ones become tables."""

import math

import numpy as np
from numpy.typing import ArrayLike

from qnn import dtypes
from qnn.dtypes import FLOAT32, INT16, INT32, Array
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.converters.quantized import tables
from qnn.frontend.tflite.converters.quantized.tables import c_function
from qnn.frontend.tflite.registry import converter
from qnn.ir import Op, QType, Value
from qnn.op import nn
from qnn.op.quantized.leaky import LeakyRelu
from qnn.op.quantized.table import every_integer
from qnn.op.rounding import Rounding, double_round, split_multiplier
from qnn.op.support import fixed_point
from qnn.transform.canonicalization import constant_value

_FLOAT_ONLY: dict[str, Op] = {
    "CEIL": nn.Round("ceil"),
    "COS": nn.Cos(),
    "FLOOR": nn.Round("floor"),
    "ROUND": nn.Round("even"),
    "SIN": nn.Sin(),
    "SQUARE": nn.Square(),
}


@converter(*_FLOAT_ONLY)
def float_function(call: TfliteOperator) -> Value:
    return _FLOAT_ONLY[call.name](call.input())


@converter("NEG")
def negate(call: TfliteOperator) -> Value:
    """The kernel negates stored integers, whatever their zero point."""
    x = call.input()
    return nn.Neg()(x) if x.dtype == FLOAT32 else -b.raw(x)


@converter("SIGN")
def sign(call: TfliteOperator) -> Value:
    x = call.input()
    return nn.Sign()(x) if x.dtype.kind == "f" else b.clamp(x, -1, 1)


@converter("ABS")
def absolute(call: TfliteOperator) -> Value:
    x = call.input()
    if x.qtype is None or x.dtype == INT32:
        return nn.Abs()(x) if x.dtype == FLOAT32 else b.abs(x)
    return LeakyRelu(-1, call.out_qtype(), Rounding.TFLITE_DOUBLE)(x)


@converter("LEAKY_RELU")
def leaky_relu(call: TfliteOperator) -> Value:
    x, alpha = call.input(), call.option("alpha")
    if x.dtype == FLOAT32:
        return nn.LeakyRelu(alpha)(x)
    return LeakyRelu(alpha, call.out_qtype(), Rounding.TFLITE_DOUBLE)(x)


def _apply(call: TfliteOperator, op: Op, function: tables.Function) -> Value:
    x = call.input()
    return op(x) if x.dtype == FLOAT32 else tables.tabulated(x, function, call.out_qtype())


def _limit(call: TfliteOperator, end: int) -> Array:
    """The least (0) or the greatest (1) number of the output's type."""
    out = call.out_qtype()
    return np.asarray((dtypes.int_range(out.dtype)[end] - out.zero_point) * np.float32(out.scale))


@converter("EXP")
def exp(call: TfliteOperator) -> Value:
    return _apply(call, nn.Exp(), c_function("exp"))


@converter("LOG")
def log(call: TfliteOperator) -> Value:
    return _apply(call, nn.Log(), lambda x: np.where(x > 0, c_function("log")(x), _limit(call, 0)))


@converter("ELU")
def elu(call: TfliteOperator) -> Value:
    def function(x: Array) -> Array:
        below = c_function("exp")(x) - 1 if call.micro else c_function("expm1")(x)
        return np.where(x < 0, below, x)

    return _apply(call, nn.Elu(), function)


def _gelu(x: Array) -> Array:
    return np.asarray(0.5 * x * c_function("erfc")(x * -math.sqrt(0.5)))


def _gelu_by_tanh(x: Array) -> Array:
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
    return np.asarray(0.5 * x * (1 + c_function("tanh")(inner)))


@converter("GELU")
def gelu(call: TfliteOperator) -> Value:
    approximate = bool(call.option("approximate"))
    return _apply(call, nn.Gelu(approximate), _gelu_by_tanh if approximate else _gelu)


@converter("SQRT")
def sqrt(call: TfliteOperator) -> Value:
    x = call.input()
    if x.dtype == FLOAT32:
        return nn.Sqrt()(x)
    out = call.out_qtype()
    with np.errstate(all="ignore"):
        roots = np.sqrt(np.maximum(tables.real_inputs(tables.domain(x, out)), 0))
        return tables.look_up_steps(x, np.trunc(roots / np.float32(out.scale)), out)


def _centered_inputs(qtype: QType) -> Value:
    return b.const(every_integer(qtype.dtype).astype(INT32) - qtype.zero_point, INT32)


def _look_up(x: Value, steps: Value, out: QType) -> Value:
    """Map x through a table that primitives compute from constants."""
    return tables.look_up_steps(x, np.asarray(constant_value(steps), np.int64), out)


@converter("RSQRT")
def rsqrt(call: TfliteOperator) -> Value:
    x = call.input()
    if x.dtype == FLOAT32 or (x.dtype == INT16 and not call.micro):
        return _apply(call, nn.Rsqrt(), lambda x: np.where(x > 0, 1 / np.sqrt(x), _limit(call, 1)))
    out = call.out_qtype()
    qtype = tables.domain(x, out)
    ratio = 1 / (math.sqrt(qtype.scale) * out.scale)
    steps = _centered_inputs(qtype)
    multiplier, shift = fixed_point.inverse_sqrt(steps)
    roots = fixed_point.scale(b.const(1, INT32), multiplier, shift - 20)
    scaled = double_round(roots, *split_multiplier(ratio / 2**20))
    return _look_up(x, b.select(b.gt(steps, 0), scaled, 1 << 16), out)


def _short_multiplier(ratio: ArrayLike) -> tuple[int, int]:
    multiplier, exponent = split_multiplier(ratio)
    return min((int(multiplier) + 2**15) >> 16, 32767), int(exponent)


@converter("HARD_SWISH")
def hard_swish(call: TfliteOperator) -> Value:
    """The kernel multiplies x by a gate in [0, 1], both in 16-bit fixed point."""
    x = call.input()
    if x.dtype == FLOAT32:
        return nn.HardSwish()(x)
    out = call.out_qtype()
    qtype = tables.domain(x, out)
    call.require(x.dtype != INT16, "the input is int16; expected float32 or 8 bits")
    with np.errstate(all="ignore"):
        fine_scale = (np.float64 if call.micro else np.float32)(qtype.scale) / 128
        multiplier, exponent = _short_multiplier(fine_scale / np.float32(out.scale))
        gate_multiplier, gate_exponent = _short_multiplier(fine_scale / (3 / 32768))
    call.require(exponent <= 0, "the input's scale is 128 times the output's, or more")

    def shift_up(word: Value, count: int) -> Value:
        return b.saturate(b.cast(word, INT32) << min(count, 16), INT16) if count > 0 else word

    fine = b.cast(_centered_inputs(qtype) << 7, INT16)
    gate = b.mulh_round(shift_up(fine, gate_exponent - 1), gate_multiplier)
    gate = b.shr_round(b.cast(shift_up(gate, min(gate_exponent, 1)), INT32), -gate_exponent)
    product = ((gate + 2**15) >> 1) * b.cast(b.mulh_round(fine, multiplier), INT32) / 2**15
    return _look_up(x, b.shr_round(product, -exponent), out)

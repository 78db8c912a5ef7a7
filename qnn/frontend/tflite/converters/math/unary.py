"""Functions of one operand. Most of the quantized ones become tables."""

from qnn.dtypes import FLOAT32, INT32
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Op, Value
from qnn.op import nn
from qnn.op.compat.tflite.functions import Tabulated
from qnn.op.quantized.leaky import LeakyRelu
from qnn.op.quantized.table import FLOAT_OPS
from qnn.op.rounding import Rounding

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


@converter("ELU", "EXP", "GELU", "HARD_SWISH", "LOG", "RSQRT", "SQRT")
def tabulated(call: TfliteOperator) -> Value:
    x, function = call.input(), call.name.lower()
    if function == "gelu" and call.option("approximate"):
        function = "gelu_tanh"
    if x.dtype == FLOAT32:
        return FLOAT_OPS[function](x)
    return Tabulated(function, call.out_qtype(), call.kernel)(x)

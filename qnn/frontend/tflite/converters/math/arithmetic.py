"""ADD, SUB and MUL."""

import operator

from qnn.dtypes import INT16
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import QType, Value, retype
from qnn.op import nn
from qnn.op.quantized.arithmetic import Add, Mul, Sub
from qnn.op.quantized.quantization import Requantize
from qnn.op.quantized.sigmoids import exponent_of
from qnn.op.rounding import Rounding

_QUANTIZED = {"ADD": Add, "SUB": Sub, "MUL": Mul}
_FLOAT = {"ADD": nn.Add, "SUB": nn.Sub, "MUL": nn.Mul}
_PLAIN = {"ADD": operator.add, "SUB": operator.sub, "MUL": operator.mul}


def _power_of_two(qtype: QType | None) -> QType | None:
    """An int16 type, if LiteRT finds its scale close enough to a power of two, with that scale."""
    if qtype is None or qtype.dtype != INT16 or qtype.channels or qtype.zero_point:
        return None
    exponent = exponent_of(qtype.scale)
    return None if exponent is None else QType(INT16, 2.0**exponent)


def _shifted_sum(call: TfliteOperator, x: Value, y: Value) -> Value | None:
    """LiteRT's sum of int16 with power-of-two scales: a rounding shift, then a plain sum."""
    if call.name == "MUL" or call.micro or not call.option("pot_scale_int16", False):
        return None
    left, right, out = map(_power_of_two, (x.qtype, y.qtype, call.out_qtype()))
    if left is None or right is None or out is None:
        return None
    terms = [retype(x, left), retype(y, right)]
    shift = Requantize(out, Rounding.TONEAREST)
    shifted = [term if term.qtype == out else shift(term) for term in terms]
    return retype(_QUANTIZED[call.name](out, Rounding.TFLITE_DOUBLE)(*shifted), call.out_qtype())


@converter("ADD", "SUB", "MUL")
def arithmetic(call: TfliteOperator) -> Value:
    x, y = call.input(0), call.input(1)
    if x.dtype.kind == "f":
        return call.activate(_FLOAT[call.name]()(x, y))
    if x.dtype.itemsize > 2 or (x.qtype is None and y.qtype is None):
        return call.activate(_PLAIN[call.name](b.raw(x), b.raw(y)))
    result = _shifted_sum(call, x, y)
    if result is None:
        result = _QUANTIZED[call.name](call.out_qtype(), Rounding.TFLITE_DOUBLE)(x, y)
    return call.activate(result)

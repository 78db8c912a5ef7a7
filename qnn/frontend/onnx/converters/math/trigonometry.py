"""The circular and hyperbolic functions that have no op of their own."""

import math
from collections.abc import Callable

from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.math.arithmetic import elementwise, in_float32
from qnn.frontend.onnx.layout import Permuted, b
from qnn.frontend.onnx.registry import converter
from qnn.ir import Value
from qnn.op import nn
from qnn.op.nn.elementwise.approximation import with_sign_of

#: Beyond this, x * x may overflow, and x * x + 1 is x * x.
_LARGE = 2.0**30


def _growth(x: Value) -> Value:
    """exp(|x|) / 2, also where exp(|x|) overflows."""
    root = nn.Exp()(b.abs(x) * 0.5)
    return root * 0.5 * root


def _cosh(x: Value) -> Value:
    growth = _growth(x)
    return growth + 0.25 / growth


def _log_of_sum(x: Value, less_one: Value) -> Value:
    """log(1 + less_one), where that sum is twice x for large x."""
    return b.select(b.gt(x, _LARGE), nn.Log()(x) + math.log(2), nn.Log1p()(less_one))


def _asinh(x: Value) -> Value:
    size = b.abs(x)
    return with_sign_of(b, x, _log_of_sum(size, size + x * x / (b.sqrt(x * x + 1) + 1)))


_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "Tan": lambda x: nn.Div()(nn.Sin()(x), nn.Cos()(x)),
    "Asin": lambda x: nn.Atan()(x / b.sqrt((1 - x) * (1 + x))),
    "Acos": lambda x: nn.Atan()(b.sqrt((1 - x) / (1 + x))) * 2,
    "Sinh": lambda x: with_sign_of(b, x, _growth(x) * b.abs(nn.Expm1()(b.abs(x) * -2))),
    "Cosh": _cosh,
    "Asinh": _asinh,
    "Acosh": lambda x: _log_of_sum(x, x - 1 + b.sqrt(x - 1) * b.sqrt(x + 1)),
    "Atanh": lambda x: (nn.Log1p()(x) - nn.Log1p()(-x)) * 0.5,
}


@converter(*_FUNCTIONS)
def function(call: OnnxNode) -> Permuted:
    return elementwise(in_float32(_FUNCTIONS[call.op_type]), call.laid(0))

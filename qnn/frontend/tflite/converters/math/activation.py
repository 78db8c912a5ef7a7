"""The clamps, SOFTMAX, LOGISTIC and TANH."""

import math

from qnn.dtypes import INT8, INT16
from qnn.frontend.tflite.call import TfliteOperator, clamp
from qnn.frontend.tflite.registry import converter
from qnn.ir import QType, Value, const
from qnn.op import nn
from qnn.op.quantized.quantization import Requantize
from qnn.op.quantized.sigmoids import Logistic, Tanh
from qnn.op.quantized.softmax import INT16_PROBABILITIES, Softmax, probabilities
from qnn.op.rounding import Rounding

_RANGES = {
    "RELU": (0.0, math.inf),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU_0_TO_1": (0.0, 1.0),
}


@converter(*_RANGES)
def relu(call: TfliteOperator) -> Value:
    x = call.input()
    rescales = not (call.micro and call.name == "RELU6")
    if x.qtype is not None and rescales and x.qtype != call.out_qtype():
        x = Requantize(call.out_qtype(), Rounding.TFLITE_DOUBLE)(x)
    return clamp(x, *_RANGES[call.name])


@converter("SOFTMAX")
def softmax(call: TfliteOperator) -> Value:
    x, beta = call.input(), call.option("beta")
    if x.dtype.kind == "f":
        return nn.Softmax()(x if beta == 1 else nn.Mul()(x, const(beta, x.dtype)))
    # The kernels have one output type each, whatever the file declares.
    out = INT16_PROBABILITIES if x.dtype == INT16 else probabilities(call.out_dtype())
    return Softmax(out, -1, beta, Rounding.TFLITE_DOUBLE, call.micro and x.dtype == INT16)(x)


@converter("LOGISTIC", "TANH")
def sigmoid(call: TfliteOperator) -> Value:
    x, is_tanh = call.input(), call.name == "TANH"
    if x.dtype.kind == "f":
        return (nn.Tanh() if is_tanh else nn.Sigmoid())(x)
    out = call.out_qtype()
    # The fixed-point kernels have one output type each, whatever the file declares.
    if x.dtype == INT16:
        out = QType(INT16, 2.0**-15)
    elif call.micro and x.dtype == INT8:
        out = QType(INT8, 2.0**-7) if is_tanh else probabilities(INT8)
    return (Tanh if is_tanh else Logistic)(out, call.kernel)(x)

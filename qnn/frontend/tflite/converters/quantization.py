"""QUANTIZE and DEQUANTIZE."""

from qnn.dtypes import FLOAT32
from qnn.frontend.tflite.call import Call
from qnn.frontend.tflite.registry import converts
from qnn.ir import Value
from qnn.op.quantization import Dequantize, Quantize, Requantize
from qnn.op.rounding import Rounding


@converts("QUANTIZE")
def quantize(call: Call) -> Value:
    x = call.input()
    if x.dtype == FLOAT32:
        return Quantize(call.out_qtype())(x)
    return Requantize(call.out_qtype(), Rounding.TFLITE_DOUBLE)(x)


@converts("DEQUANTIZE")
def dequantize(call: Call) -> Value:
    x = call.input()
    if x.data is not None and x.dtype == FLOAT32:
        # float16 weights, which the reader has widened.
        return x
    return Dequantize()(x)

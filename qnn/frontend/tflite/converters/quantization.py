"""QUANTIZE and DEQUANTIZE."""

from qnn.dtypes import FLOAT32
from qnn.frontend.tflite.call import Call
from qnn.frontend.tflite.registry import converts
from qnn.ir import Value, const
from qnn.op.quantization import Dequantize, Quantize, Requantize
from qnn.op.rounding import Rounding
from qnn.transform.canonicalization import constant_value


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
        # Weights in float16 or in scaled blocks, which the reader has widened.
        return x
    y = Dequantize()(x)
    # Weights stored as integers make a float layer.
    data = None if x.data is None else constant_value(y)
    return y if data is None else const(data)


@converts("DENSIFY")
def densify(call: Call) -> Value:
    """The reader has filled in the zeros."""
    return call.input()

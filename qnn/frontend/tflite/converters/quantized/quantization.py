"""Operators that change how numbers are stored."""

import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT32
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value, const
from qnn.op.builder import qtype_of
from qnn.op.quantized.quantization import Dequantize, Quantize, Requantize
from qnn.op.rounding import Rounding
from qnn.op.support.checks import require_dtype
from qnn.transform.canonicalization import constant_value


@converter("QUANTIZE")
def quantize(call: TfliteOperator) -> Value:
    x = call.input()
    if x.dtype == FLOAT32:
        return Quantize(call.out_qtype())(x)
    return Requantize(call.out_qtype(), Rounding.TFLITE_DOUBLE)(x)


@converter("DEQUANTIZE")
def dequantize(call: TfliteOperator) -> Value:
    x = call.input()
    if x.dtype == FLOAT32 and (x.data is not None or call.tensor(0).type_name != "FLOAT32"):
        # 16-bit floats and weights in scaled blocks arrive as float32.
        return x
    y = Dequantize()(x)
    # Weights stored as bytes make a float layer. Narrower ones may stay packed.
    data = None if x.data is None or qtype_of(x).bits < 8 else constant_value(y)
    return y if data is None else const(data)


@converter("DENSIFY")
def densify(call: TfliteOperator) -> Value:
    """The reader has filled in the zeros."""
    return call.input()


@converter("FAKE_QUANT")
def fake_quant(call: TfliteOperator) -> Value:
    """Round floats to a grid that is nudged so as to hold zero."""
    low, high, bits = np.float32(call.option("min")), call.option("max"), call.option("num_bits")
    usable = -np.inf < low < high < np.inf and 1 < bits <= 16 and not call.option("narrow_range")
    call.require(usable, f"the grid has {bits} bits from {low} to {high}, or is narrow")
    with np.errstate(all="ignore"):
        steps = np.float32(2**bits - 1)
        scale = (high - low) / steps
        zero = np.float32(dtypes.round_away_from_zero(np.clip(-low / scale, 0, steps)))
        low, high, inverse = -zero * scale, (steps - zero) * scale, 1 / scale
    require_dtype("the input", call.input().type, FLOAT32)
    places = b.round((b.clamp(call.input(), low, high) - low) * inverse, "away")
    return places * float(scale) + float(low)

"""ONNX Runtime's quantized arithmetic.

Under `Rounding.FLOAT32_EVEN`, an op gives what ONNX Runtime gives for it between DequantizeLinear
and QuantizeLinear: a fused 8-bit kernel where there is one, and else the float op as written.
"""

from qnn.op.compat.onnxruntime import (
    activation,
    arithmetic,
    bilinear,
    dynamic,
    forms,
    pooling,
    recurrent,
    softmax,
)

__all__ = [
    "activation",
    "arithmetic",
    "bilinear",
    "dynamic",
    "forms",
    "pooling",
    "recurrent",
    "softmax",
]

"""The ops. Each function adds one node to a graph and returns its result."""

from qnn.op.linear import conv2d, dense
from qnn.op.quantization import dequantize, quantize, requantize

__all__ = [
    "conv2d",
    "dense",
    "dequantize",
    "quantize",
    "requantize",
]

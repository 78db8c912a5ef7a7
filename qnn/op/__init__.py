"""The ops. Each function adds one node to a graph and returns its result."""

from qnn.op import nn
from qnn.op.conv_transpose import conv2d_transpose
from qnn.op.linear import conv2d, dense
from qnn.op.matmul import batch_matmul
from qnn.op.quantization import dequantize, quantize, requantize
from qnn.op.simulation import simulated_dequantize, simulated_quantize
from qnn.op.table import lookup, unary

__all__ = [
    "batch_matmul",
    "conv2d",
    "conv2d_transpose",
    "dense",
    "dequantize",
    "lookup",
    "nn",
    "quantize",
    "requantize",
    "simulated_dequantize",
    "simulated_quantize",
    "unary",
]

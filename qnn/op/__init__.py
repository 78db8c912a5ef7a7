"""The ops. Each function adds one node to a graph and returns its result."""

from qnn.op import hybrid, lstm, nn, ort, svdf  # noqa: F401 (registers their ops and lowerings)
from qnn.op.arithmetic import add, mul, sub
from qnn.op.arrangement import concatenate, pad, reshape, transpose
from qnn.op.clipping import clip, relu, relu6
from qnn.op.conv_transpose import conv2d_transpose
from qnn.op.leaky import leaky_relu, prelu
from qnn.op.linear import conv2d, dense
from qnn.op.matmul import batch_matmul
from qnn.op.pooling import avg_pool2d, max_pool2d, mean
from qnn.op.probability import softmax
from qnn.op.quantization import dequantize, quantize, requantize
from qnn.op.resizing import resize
from qnn.op.sigmoids import logistic, tanh
from qnn.op.simulation import simulated_dequantize, simulated_quantize
from qnn.op.table import lookup, unary

__all__ = [
    "add",
    "avg_pool2d",
    "batch_matmul",
    "clip",
    "concatenate",
    "conv2d",
    "conv2d_transpose",
    "dense",
    "dequantize",
    "leaky_relu",
    "logistic",
    "lookup",
    "max_pool2d",
    "mean",
    "mul",
    "nn",
    "pad",
    "prelu",
    "quantize",
    "relu",
    "relu6",
    "requantize",
    "resize",
    "reshape",
    "simulated_dequantize",
    "simulated_quantize",
    "softmax",
    "sub",
    "tanh",
    "transpose",
    "unary",
]

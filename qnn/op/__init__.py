"""The ops. Each function adds one node to a graph and returns its result."""

from qnn.op import aliases, nn
from qnn.op.quantized.arithmetic import add, mul, sub
from qnn.op.quantized.clipping import clip, relu, relu6
from qnn.op.quantized.layers.blocked import blocked_dense, blocked_gather
from qnn.op.quantized.layers.conv_transpose import conv2d_transpose
from qnn.op.quantized.layers.linear import conv2d, dense
from qnn.op.quantized.layers.lstm import lstm_layer
from qnn.op.quantized.layers.matmul import batch_matmul
from qnn.op.quantized.leaky import leaky_relu, prelu
from qnn.op.quantized.movement import concatenate, gather, pad, reshape, slice, transpose
from qnn.op.quantized.pooling import avg_pool2d, max_pool2d, mean
from qnn.op.quantized.quantization import dequantize, quantize, requantize
from qnn.op.quantized.resizing import resize
from qnn.op.quantized.sigmoids import logistic, tanh
from qnn.op.quantized.simulation import simulated_dequantize, simulated_quantize
from qnn.op.quantized.softmax import softmax
from qnn.op.quantized.table import lookup, unary

aliases.install()

__all__ = [
    "add",
    "avg_pool2d",
    "batch_matmul",
    "blocked_dense",
    "blocked_gather",
    "clip",
    "concatenate",
    "conv2d",
    "conv2d_transpose",
    "dense",
    "dequantize",
    "gather",
    "leaky_relu",
    "logistic",
    "lookup",
    "lstm_layer",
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
    "slice",
    "softmax",
    "sub",
    "tanh",
    "transpose",
    "unary",
]

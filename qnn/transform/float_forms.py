"""For each quantized op, the float op that it approximates."""

from collections.abc import Callable
from typing import Any

from qnn.errors import UnsupportedError
from qnn.ir import Op
from qnn.op import nn, prim
from qnn.op.compat.onnxruntime.activation import Squash
from qnn.op.compat.onnxruntime.bilinear import Interpolation
from qnn.op.quantized import arithmetic, leaky, linear, lstm, pooling, sigmoids, table
from qnn.op.quantized.clipping import Clip
from qnn.op.quantized.conv_transpose import Conv2dTranspose
from qnn.op.quantized.matmul import BatchMatmul
from qnn.op.quantized.movement import Concatenate, Pad
from qnn.op.quantized.softmax import Softmax
from qnn.transform.integer_forms import TABLE_FUNCTIONS

_FUNCTIONS = {name: op for op, name in TABLE_FUNCTIONS.items()}
_FUNCTIONS |= {"sigmoid": nn.Sigmoid(), "tanh": nn.Tanh()}


def _upsampling(op: Conv2dTranspose) -> Op:
    ends = (cut - extra for cut, extra in zip(op.padding[2:], op.output_padding, strict=True))
    return nn.Conv2dTranspose(op.strides, (*op.padding[:2], *ends), op.dilation, op.groups)


def _average(op: pooling.AvgPool2d) -> Op:
    counted = op.padding if op.count_padding else (0, 0, 0, 0)
    return nn.AveragePool2d(op.size, op.strides, op.padding, op.dilation, counted)


#: A subclass takes the entry of its base.
_FLOAT_OPS: dict[type[Op], Callable[[Any], Op]] = {
    linear.Dense: lambda op: nn.Dense(),
    linear.Conv2d: lambda op: nn.Conv2d(op.strides, op.padding, op.dilation, op.groups),
    Conv2dTranspose: _upsampling,
    BatchMatmul: lambda op: nn.MatMul(),
    arithmetic.Add: lambda op: nn.Add(),
    arithmetic.Sub: lambda op: nn.Sub(),
    arithmetic.Mul: lambda op: nn.Mul(),
    pooling.MaxPool2d: lambda op: nn.MaxPool2d(op.size, op.strides, op.padding, op.dilation),
    pooling.AvgPool2d: _average,
    pooling.Mean: lambda op: nn.Mean(op.axes, op.keepdims),
    Clip: lambda op: nn.Relu() if op == Clip(0.0) else nn.Clip(op.low, op.high),
    Concatenate: lambda op: prim.Concat(op.axis),
    Pad: lambda op: nn.Pad(op.widths, value=op.value),
    Softmax: lambda op: nn.Softmax(op.axis),
    Interpolation: Interpolation.in_float,
    Squash: lambda op: _FUNCTIONS[op.function],
    table.Unary: lambda op: _FUNCTIONS[op.function],
    sigmoids.Logistic: lambda op: nn.Sigmoid(),
    sigmoids.Tanh: lambda op: nn.Tanh(),
    leaky.LeakyRelu: lambda op: nn.LeakyRelu(op.alpha),
    leaky.PRelu: lambda op: nn.PRelu(),
    lstm.Lstm: lstm.Lstm.in_float,
}


def float_form(op: Op) -> Op:
    for kind in type(op).__mro__:
        if kind in _FLOAT_OPS:
            return _FLOAT_OPS[kind](op)
    raise UnsupportedError(f"{op.name} has no float form")


def has_float_form(op: Op) -> bool:
    return isinstance(op, tuple(_FLOAT_OPS))

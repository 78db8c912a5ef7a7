"""Pools."""

from collections.abc import Callable

from qnn.errors import ModelError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.layers import conv3d
from qnn.frontend.onnx.converters.layers.geometry import read_window
from qnn.frontend.onnx.layout import Permuted, b, channels_last
from qnn.frontend.onnx.registry import converter
from qnn.ir import Value, const
from qnn.op import nn
from qnn.op.prim.anchor import neutral
from qnn.op.quantized import pooling
from qnn.op.support.window import pad_widths


def _max_pool(call: OnnxNode, x: Permuted) -> Permuted:
    window, data = read_window(call, x), x.nhwc
    if data.dtype.kind == "f":
        result = nn.MaxPool2d(window.size, window.strides, window.padding, window.dilation)(data)
    elif data.qtype:
        pool = pooling.MaxPool2d(window.size, window.strides, window.padding, window.dilation)
        result = pool(data)
    else:
        padded = b.pad(data, pad_widths(window.padding), neutral("max", data.dtype))
        result = b.reduce_window("max", padded, window.size, window.strides, window.dilation)
    return Permuted(result, channels_last(x.rank))


def _average_pool(call: OnnxNode, x: Permuted) -> Permuted:
    window = read_window(call, x)
    counted = window.declared if call.flag("count_include_pad") else (0, 0, 0, 0)
    op = nn.AveragePool2d(window.size, window.strides, window.padding, window.dilation, counted)
    return Permuted(op(x.nhwc), channels_last(x.rank))


def spatial_positions(x: Permuted) -> list[int]:
    """Where the axes after batch and channel are stored."""
    if x.rank < 3:
        raise ModelError(f"the data has the shape {x.shape}; expected spatial axes")
    return [at for at, axis in enumerate(x.order) if axis not in (0, 1)]


@converter("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    reduce = nn.Mean if call.op_type == "GlobalAveragePool" else nn.ReduceMax
    return x.like(reduce(spatial_positions(x), keepdims=True)(x.stored))


def norm(x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    """The p-norm, over the elements that `total` sums."""
    if p < 1:
        raise ModelError(f"p is {p}; expected 1 or more")
    if p == 2:
        return nn.Sqrt()(total(nn.Square()(x)))
    if p == 1:
        return total(nn.Abs()(x))
    return nn.Pow()(total(nn.Pow()(nn.Abs()(x), const(p, x.dtype))), const(1 / p, x.dtype))


def _norm_pool(call: OnnxNode, x: Permuted) -> Permuted:
    window = read_window(call, x)

    def total(powers: Value) -> Value:
        padded = b.pad(powers, pad_widths(window.padding), 0)
        return b.reduce_window("sum", padded, window.size, window.strides, window.dilation)

    return Permuted(norm(x.nhwc, call.integer("p", 2), total), channels_last(x.rank))


_POOLS = {"MaxPool": _max_pool, "AveragePool": _average_pool, "LpPool": _norm_pool}


@converter(*_POOLS, ignores=("storage_order",))
def pool(call: OnnxNode) -> Permuted:
    x, function = call.laid(0), _POOLS[call.op_type]
    return conv3d.pool(call, x, function) if x.rank == 5 else function(call, x)


@converter("GlobalLpPool")
def global_norm_pool(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    return x.like(norm(x.stored, call.integer("p", 2), nn.Sum(spatial_positions(x), keepdims=True)))

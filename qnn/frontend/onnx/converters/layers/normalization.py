"""Softmax and the normalizations."""

from collections.abc import Callable

from qnn.dtypes import INT32
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.layers.pool import norm, spatial_positions
from qnn.frontend.onnx.converters.math.arithmetic import in_float32
from qnn.frontend.onnx.layout import Permuted, b, reshaped, spread
from qnn.frontend.onnx.registry import converter
from qnn.ir import Value, const, dims
from qnn.op import nn


def along_rows(
    x: Permuted, axis: int, flatten: bool, function: Callable[[Value], Value]
) -> Permuted:
    """Apply a function of the last axis along `axis`, or along all from there with `flatten`."""
    axis = dims.normalize_axis(axis, x.rank)
    if flatten and any(size != 1 for size in x.shape[axis + 1 :]):
        rows = b.reshape(x.plain, (*x.shape[:axis], dims.product(x.shape[axis:])))
        return Permuted.of(b.reshape(function(rows), x.shape))
    order = (*(each for each in x.order if each != axis), axis)
    return Permuted(function(x.arranged(order)), order)


def _hardmax(x: Value) -> Value:
    first = nn.ArgMax(-1, keepdims=True, dtype=INT32)(x)
    return b.cast(b.eq(first, b.iota(x.shape[-1])), x.dtype)


_ROW_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "Softmax": in_float32(nn.Softmax()),
    "LogSoftmax": in_float32(nn.LogSoftmax()),
    "Hardmax": _hardmax,
}


@converter(*_ROW_FUNCTIONS)
def softmax(call: OnnxNode) -> Permuted:
    old = call.opset < 13
    axis = call.integer("axis", 1 if old else -1)
    return along_rows(call.laid(0), axis, old, _ROW_FUNCTIONS[call.op_type])


def _channels_at_end(x: Permuted) -> Permuted:
    if x.rank < 2:
        return x
    order = (*(axis for axis in x.order if axis != 1), 1)
    return Permuted(x.arranged(order), order)


@converter("BatchNormalization", ignores=("momentum", "is_test", "consumed_inputs"))
def batch_norm(call: OnnxNode) -> Permuted:
    if any(call.node.output[1:]) or call.flag("training_mode"):
        raise UnsupportedError("training mode is not supported")
    x = _channels_at_end(call.laid(0))
    op = nn.BatchNorm(call.number("epsilon", 1e-5))
    return x.like(op(x.stored, *map(call.value, range(1, 5))))


@converter("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_norm(call: OnnxNode) -> list[Permuted]:
    x, epsilon = call.laid(0), call.number("epsilon", 1e-5)
    call.integer("stash_type", 1)
    first = dims.normalize_axis(call.integer("axis", -1), x.rank)
    order = (*(axis for axis in x.order if axis is None or axis < first), *range(first, x.rank))
    data, axes = x.arranged(order), range(first - x.rank, 0)
    affine = [spread(call.laid(at), order) for at in (1, 2) if at == 1 or call.has(at)]
    center = call.op_type == "LayerNormalization"
    results = [nn.LayerNorm(axes, epsilon, center)(data, *affine)]
    if center and len(call.node.output) > 1:
        mean = nn.Mean(axes, keepdims=True)
        variance = mean(nn.Square()(nn.Sub()(data, mean(data))))
        results += [mean(data), nn.Rsqrt()(nn.Add()(variance, const(epsilon, data.dtype)))]
    return [Permuted(result, order) for result in results]


@converter("InstanceNormalization", ignores=("consumed_inputs",))
def instance_norm(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    op = nn.LayerNorm(spatial_positions(x), call.number("epsilon", 1e-5))
    shape = x.by_position([size if at == 1 else 1 for at, size in enumerate(x.shape)], 1)
    return x.like(op(x.stored, *(reshaped(call.value(at), shape) for at in (1, 2))))


@converter("GroupNormalization", ignores=("stash_type",))
def group_norm(call: OnnxNode) -> Permuted:
    x, groups = _channels_at_end(call.laid(0)), call.integer("num_groups")
    if x.rank < 2 or groups < 1 or not dims.may_equal(x.shape[1] % groups, 0):
        raise ModelError(f"the channels of the shape {x.shape} do not make {groups} groups")
    split = b.reshape(x.stored, (*x.stored.shape[:-1], groups, x.shape[1] // groups))
    axes = [at for at in range(split.rank) if at not in (x.position(0), split.rank - 2)]
    affine = [reshaped(call.value(at), (groups, -1)) for at in (1, 2)]
    result = nn.LayerNorm(axes, call.number("epsilon", 1e-5))(split, *affine)
    return x.like(b.reshape(result, x.stored.shape))


@converter("LpNormalization")
def unit_norm(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    total = nn.Sum([x.position(call.integer("axis", -1))], keepdims=True)
    length = norm(x.stored, call.integer("p", 2), total)
    return x.like(nn.Div()(x.stored, b.select(b.eq(length, 0), 1, length)))


@converter("LRN")
def local_response_norm(call: OnnxNode) -> Permuted:
    x, size = _channels_at_end(call.laid(0)), call.integer("size")
    if x.rank < 2 or size < 1:
        raise ModelError(f"cannot normalize the shape {x.shape} over {size} channels")
    shape, dtype = x.stored.shape, x.stored.dtype
    squares = b.reshape(nn.Square()(x.stored), (1, dims.product(shape[:-1]), shape[-1], 1))
    padding = (0, (size - 1) // 2, 0, size // 2)
    means = b.reshape(nn.AveragePool2d((1, size), padding=padding, counted=padding)(squares), shape)
    base = nn.Mul()(means, const(call.number("alpha", 1e-4), dtype))
    base = nn.Add()(base, const(call.number("bias", 1.0), dtype))
    return x.like(nn.Mul()(x.stored, nn.Pow()(base, const(-call.number("beta", 0.75), dtype))))

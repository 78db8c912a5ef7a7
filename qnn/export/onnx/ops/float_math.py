"""Float ops on elements, rows and axes."""

import math
from typing import Any

import attrs

from qnn.dtypes import FLOAT32, INT64
from qnn.export.onnx.emission import Answer, b, emits
from qnn.export.onnx.ops.elementwise import working_type
from qnn.export.onnx.writer import CHANNELS_FIRST, FileTensor, Writer, plain, without
from qnn.ir import Node, Op, Value, const, dims
from qnn.op import nn
from qnn.op.nn.reduction import ArgReduce, Reduce, sorted_axes

#: Ops whose attrs are the operator's attributes.
_OPERATORS: dict[type[Op], str] = {
    **{
        op: op.__name__
        for op in (
            *(nn.Abs, nn.Add, nn.Cos, nn.Div, nn.Erf, nn.Exp, nn.HardSigmoid, nn.HardSwish),
            *(nn.LeakyRelu, nn.Log, nn.Mish, nn.Mul, nn.Neg, nn.Pow, nn.PRelu, nn.Reciprocal),
            *(nn.Relu, nn.Sigmoid, nn.Sign, nn.Sin, nn.Softplus, nn.Softsign, nn.Sqrt, nn.Sub),
            nn.Tanh,
        )
    },
    nn.Maximum: "Max",
    nn.Minimum: "Min",
}
#: Those that ONNX Runtime has for float64 too.
_ANY_FLOAT = (nn.Abs, nn.Add, nn.Div, nn.Maximum, nn.Minimum, nn.Mul, nn.Neg, nn.Sqrt, nn.Sub)
_REDUCTIONS: dict[type[Op], str] = {
    nn.Mean: "ReduceMean",
    nn.Prod: "ReduceProd",
    nn.ReduceMax: "ReduceMax",
    nn.ReduceMin: "ReduceMin",
    nn.Sum: "ReduceSum",
}


def _apply(w: Writer, op_type: str, node: Node, *extra: str, **attributes: Any) -> FileTensor:
    names, order = w.aligned(*node.inputs)
    return FileTensor(w.add(op_type, *names, *extra, name=node.name, **attributes), order)


@emits(*_OPERATORS)
def elementwise(w: Writer, op: Any, node: Node) -> Answer:
    x, result = node.inputs[0], node.outputs[0]
    if x.dtype != FLOAT32 and not isinstance(op, _ANY_FLOAT):
        return None
    if isinstance(op, nn.PRelu) and x.shape != result.shape:
        return None
    numbers = {name: float(number) for name, number in attrs.asdict(op).items()}
    return _apply(w, _OPERATORS[type(op)], node, **numbers)


@emits(nn.Elu)
def elu(w: Writer, op: nn.Elu, node: Node) -> Answer:
    if op.gamma == 1:
        return _apply(w, "Elu", node, alpha=float(op.alpha))
    return _apply(w, "Selu", node, alpha=float(op.alpha), gamma=float(op.gamma))


@emits(nn.Clip)
def clip(w: Writer, op: nn.Clip, node: Node) -> Answer:
    bounds = (w.add.constant(bound, node.inputs[0].dtype) for bound in (op.low, op.high))
    return _apply(w, "Clip", node, *bounds)


@emits(nn.Silu)
def silu(w: Writer, op: Op, node: Node) -> Answer:
    return nn.Mul()(node.inputs[0], nn.Sigmoid()(node.inputs[0]))


@emits(nn.Gelu)
def gelu(w: Writer, op: nn.Gelu, node: Node) -> Answer:
    """Spelled out as PyTorch does it, which runtimes recognise."""
    (x,), add, times = node.inputs, nn.Add(), nn.Mul()

    def number(value: float) -> Value:
        return const(value, x.dtype)

    if op.approximate:
        cubic = add(x, times(nn.Pow()(x, number(3)), number(0.044715)))
        curve = nn.Tanh()(times(cubic, number(math.sqrt(2 / math.pi))))
    else:
        curve = nn.Erf()(nn.Div()(x, number(math.sqrt(2))))
    return times(times(x, add(curve, number(1))), number(0.5))


@emits(nn.Softmax, nn.LogSoftmax)
def softmax(w: Writer, op: nn.Softmax | nn.LogSoftmax, node: Node) -> Answer:
    (x,) = node.inputs
    return _apply(w, type(op).__name__, node, axis=w.order(x).index(op.axis % x.rank))


@emits(*_REDUCTIONS)
def reduce(w: Writer, op: Reduce, node: Node) -> Answer:
    (x,) = node.inputs
    order, axes = w.order(x), sorted_axes(op.axes, x.rank)
    if not axes:
        return x
    if op == nn.Mean((1, 2), keepdims=True) and x.rank == 4 and x.dtype == FLOAT32:
        pooled = w.add("GlobalAveragePool", w.get(x, CHANNELS_FIRST), name=node.name)
        return FileTensor(pooled, CHANNELS_FIRST)
    inputs = w.get(x, order), w.add.sizes(list(map(order.index, axes)))
    name = w.add(_REDUCTIONS[type(op)], *inputs, name=node.name, keepdims=op.keepdims)
    return FileTensor(name, order if op.keepdims else without(order, axes))


@emits(nn.ArgMax, nn.ArgMin)
def arg_reduce(w: Writer, op: ArgReduce, node: Node) -> Answer:
    (x,) = node.inputs
    order, axis = w.order(x), op.axis % x.rank
    data = w.add.cast(w.get(x, order), x.dtype, working_type(x.dtype))
    options = {"axis": order.index(axis), "keepdims": op.keepdims, "select_last_index": op.last}
    found = w.add.cast(w.add(type(op).__name__, data, name="", **options), INT64, op.dtype)
    return FileTensor(found, order if op.keepdims else without(order, [axis]))


@emits(nn.LayerNorm)
def layer_norm(w: Writer, op: nn.LayerNorm, node: Node) -> Answer:
    x, *affine = node.inputs
    axes = sorted_axes(op.axes, x.rank)
    first = x.rank - len(axes)
    row = x.shape[first:]
    trailing = list(axes) == list(range(first, x.rank)) and row and dims.is_static(row)
    if not (op.center and trailing and all(each.shape == row for each in affine)):
        return None
    if not affine:
        return op(x, b.broadcast(const(1, x.dtype), row))
    inputs, epsilon = map(w.get, node.inputs), float(op.epsilon)
    name = w.add("LayerNormalization", *inputs, name=node.name, axis=-len(axes), epsilon=epsilon)
    return FileTensor(name, plain(x.rank))

"""Reductions, running sums and the top k."""

from collections.abc import Callable, Sequence
from typing import Literal

from qnn.dtypes import BOOL, INT64, UINT8
from qnn.errors import ModelError
from qnn.frontend.common import operands
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.math import integers
from qnn.frontend.onnx.layout import Permuted, b
from qnn.frontend.onnx.registry import converter
from qnn.ir import Value, dims
from qnn.op import nn
from qnn.op.nn.reduction import Reduce, reduced_shape

_PLAIN: dict[str, type[Reduce]] = {
    "ReduceSum": nn.Sum,
    "ReduceProd": nn.Prod,
    "ReduceMax": nn.ReduceMax,
    "ReduceMin": nn.ReduceMin,
    "ReduceMean": nn.Mean,
}


def reduced(op: Reduce, x: Value) -> Value:
    """Apply a float reduction, or its like for other types."""
    if x.dtype.kind == "f":
        return op(x)
    total = b.cast(b.reduce(op.kind, b.cast(x, UINT8) if x.dtype == BOOL else x, op.axes), x.dtype)
    if isinstance(op, nn.Mean):
        total = total / b.size(dims.product(x.shape[axis] for axis in op.axes), x.dtype)
    return b.reshape(total, reduced_shape(x.shape, op.axes, op.keepdims))


def _log_sum_exp(total: Reduce, x: Value) -> Value:
    peak = nn.ReduceMax(total.axes, keepdims=True)(x)
    shift = b.select(b.lt(b.abs(peak), float("inf")), peak, 0)
    logarithm = nn.Log()(total(nn.Exp()(nn.Sub()(x, shift))))
    return nn.Add()(logarithm, b.reshape(shift, logarithm.shape))


_OVER_SUM: dict[str, Callable[[Reduce, Value], Value]] = {
    "ReduceL1": lambda total, x: total(nn.Abs()(x)),
    "ReduceL2": lambda total, x: nn.Sqrt()(total(nn.Square()(x))),
    "ReduceSumSquare": lambda total, x: total(nn.Mul()(x, x)),
    "ReduceLogSum": lambda total, x: nn.Log()(total(x)),
    "ReduceLogSumExp": _log_sum_exp,
}


@converter(*_PLAIN, *_OVER_SUM)
def reduce(call: OnnxNode) -> Permuted:
    x, keep = call.laid(0), call.flag("keepdims", True)
    default = () if call.flag("noop_with_empty_axes") else range(x.rank)
    axes: Sequence[int] = call.listed("axes", 1) or default
    op = _PLAIN.get(call.op_type, nn.Sum)(sorted(set(map(x.position, axes))), keep)
    # Sums and products of sizes stay plain, so that they can be followed while importing.
    of_sizes = (
        x.stored.data is None and call.scope.folder.knows(x.stored) and call.op_type in _PLAIN
    )
    if x.stored.dtype.kind in "iu" and op.kind in ("sum", "prod") and not of_sizes:
        result = integers.reduced(call.op_type, op, x.stored)
    else:
        result = _OVER_SUM.get(call.op_type, reduced)(op, x.stored)
    return Permuted(result, x.order if keep else x.without(axes))


@converter("ArgMax", "ArgMin")
def arg_reduce(call: OnnxNode) -> Permuted:
    x, axis, keep = call.laid(0), call.integer("axis", 0), call.flag("keepdims", True)
    find = nn.ArgMax if call.op_type == "ArgMax" else nn.ArgMin
    op = find(x.position(axis), keep, call.flag("select_last_index"))
    return Permuted(op(x.stored), x.order if keep else x.without([axis]))


def axis_first(x: Permuted, axis: int) -> Permuted:
    axis = dims.normalize_axis(axis, x.rank)
    order = (axis, *(each for each in x.order if each != axis))
    return Permuted(x.arranged(order), order)


@converter("CumSum", "CumProd")
def accumulate(call: OnnxNode) -> Permuted:
    if call.value(1).dtype.kind != "i":
        raise ModelError("the axis is not an integer")
    x = call.laid(0)
    kind: Literal["sum", "prod"] = "sum" if call.op_type == "CumSum" else "prod"
    options = call.flag("exclusive"), call.flag("reverse")
    return x.like(nn.Cumulative(x.position(int(call.scalar(1))), kind, *options)(x.stored))


@converter("TopK", ignores=("sorted",))
def top_k(call: OnnxNode) -> list[Permuted]:
    x = call.laid(0)
    axis = dims.normalize_axis(call.integer("axis", -1), x.rank)
    order = (*(each for each in x.order if each != axis), axis)
    given = call.entry(1) if call.has(1) else call.integer("k")
    (k,) = operands.counts(call.scope.sizes, [given], x.shape[axis])
    values, indices = nn.TopK(k, call.flag("largest", True)).apply(x.arranged(order))
    return [Permuted(values, order), Permuted(b.cast(indices, INT64), order)]

"""Reductions other than MEAN, running sums, and the search for extremes."""

from qnn.dtypes import BOOL, FLOAT32, UINT8
from qnn.frontend.tflite.call import Call, b
from qnn.frontend.tflite.registry import converts
from qnn.ir import Value, dims
from qnn.op import nn
from qnn.op.nn.reduction import Reduce, reduced_shape
from qnn.op.reduction import Prod, Sum
from qnn.op.rounding import Rounding

_REDUCTIONS: dict[str, type[Reduce]] = {
    "SUM": nn.Sum,
    "REDUCE_PROD": nn.Prod,
    "REDUCE_MAX": nn.ReduceMax,
    "REDUCE_MIN": nn.ReduceMin,
    "REDUCE_ANY": nn.ReduceMax,
    "REDUCE_ALL": nn.ReduceMin,
}


@converts(*_REDUCTIONS)
def reduce(call: Call) -> Value:
    x, keepdims = call.input(), bool(call.option("keep_dims"))
    axes = call.ints(1) if x.rank else ()
    op = _REDUCTIONS[call.name](axes, keepdims)
    if x.dtype == FLOAT32:
        return op(x)
    if x.qtype is not None and x.dtype.itemsize < 4:
        if op.kind == "sum":
            return Sum(axes, call.out_qtype(), keepdims, Rounding.TFLITE_DOUBLE)(x)
        if op.kind == "prod":
            return Prod(axes, call.out_qtype(), keepdims, Rounding.TFLITE_INT16)(x)
    reduced = b.reduce(op.kind, b.cast(x, UINT8) if x.dtype == BOOL else x, axes)
    return b.reshape(b.cast(reduced, x.dtype), reduced_shape(x.shape, axes, keepdims))


@converts("ARG_MAX", "ARG_MIN")
def arg_extreme(call: Call) -> Value:
    x, search = call.input(), nn.ArgMax if call.name == "ARG_MAX" else nn.ArgMin
    x = b.cast(x, UINT8) if x.dtype == BOOL else x
    return search(call.integer(1), dtype=call.out_dtype())(x)


@converts("TOPK_V2")
def top_k(call: Call) -> list[Value]:
    values, indices = nn.TopK(call.integer(1)).apply(call.input())
    return [values, b.cast(indices, call.out_dtype(1))]


@converts("CUMSUM")
def cumsum(call: Call) -> Value:
    x = call.input()
    axis = dims.normalize_axis(call.integer(1), x.rank)
    order = [axis, *(at for at in range(x.rank) if at != axis)]

    def step(
        carries: list[Value], entries: list[Value], _: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        total = [carries[0] + entries[0]]
        return total, carries if call.option("exclusive") else total

    terms = b.transpose(b.raw(x), order)
    zeros = b.broadcast(b.const(0, x.dtype), terms.shape[1:])
    _, (sums,) = b.scan(step, [zeros], [terms], reverse=bool(call.option("reverse")))
    return b.transpose(sums, [order.index(at) for at in range(x.rank)])

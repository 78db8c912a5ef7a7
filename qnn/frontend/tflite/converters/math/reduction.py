"""Reductions other than MEAN, sums of many terms, and the search for extremes."""

import functools
import operator

import numpy as np

from qnn.dtypes import BOOL, FLOAT32, INT8, INT32, INT64, UINT8
from qnn.frontend.common import operands
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value, dims
from qnn.op import nn
from qnn.op.nn.reduction import Reduce, reduced_shape
from qnn.op.prim.anchor import Reduction
from qnn.op.quantized.reduction import Prod, Sum
from qnn.op.rounding import Rounding
from qnn.op.support.checks import per_tensor, require_dtype
from qnn.transform.canonicalization import constant_value

_REDUCTIONS: dict[str, type[Reduce]] = {
    "SUM": nn.Sum,
    "REDUCE_PROD": nn.Prod,
    "REDUCE_MAX": nn.ReduceMax,
    "REDUCE_MIN": nn.ReduceMin,
    "REDUCE_ANY": nn.ReduceMax,
    "REDUCE_ALL": nn.ReduceMin,
}


@converter(*_REDUCTIONS)
def reduce(call: TfliteOperator) -> Value:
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


@converter("ARG_MAX", "ARG_MIN")
def arg_extreme(call: TfliteOperator) -> Value:
    x, search = call.input(), nn.ArgMax if call.name == "ARG_MAX" else nn.ArgMin
    x = b.cast(x, UINT8) if x.dtype == BOOL else x
    return search(call.integer(1), dtype=call.out_dtype())(x)


@converter("TOPK_V2")
def top_k(call: TfliteOperator) -> list[Value]:
    x = call.input()
    counts = operands.counts(call.data_sizes, call.entries(1), dims.product(x.shape[-1:]))
    call.require(len(counts) == 1, f"k has {len(counts)} numbers; expected one")
    values, indices = nn.TopK(counts[0]).apply(x)
    return [values, b.cast(indices, call.out_dtype(1))]


def _summands(x: Value) -> Value:
    return b.centered(x) if x.qtype is not None and x.dtype == INT8 else b.raw(x)


def _from_sums(call: TfliteOperator, sums: Value) -> Value:
    """The result of sums of `_summands`. Only tflite-micro has kernels that rescale them."""
    x = call.input()
    if sums.dtype == x.dtype:
        return sums
    qtype = per_tensor("input 0", x.type)
    # Its sums start from the stored integer 0, not from the real one.
    sums = b.cast(sums - qtype.zero_point * call.micro, INT64)
    return b.rescale(sums << 19, qtype.scale / 2**19, call.out_qtype(), Rounding.TFLITE_DOUBLE)


@converter("ADD_N")
def add_n(call: TfliteOperator) -> Value:
    first, terms = call.input(), call.inputs()
    call.require(all(term.type == first.type for term in terms), "the inputs differ in type")
    add = nn.Add() if first.dtype == FLOAT32 else operator.add
    return _from_sums(call, functools.reduce(add, map(_summands, terms)))


@converter("CUMSUM")
def cumsum(call: TfliteOperator) -> Value:
    exclusive, reverse = (bool(call.option(name)) for name in ("exclusive", "reverse"))
    op = nn.Cumulative(call.integer(1), "sum", exclusive, reverse)
    return _from_sums(call, op(_summands(call.input())))


_SEGMENT_KINDS: dict[str, Reduction] = {"SUM": "sum", "PROD": "prod", "MAX": "max", "MIN": "min"}


@converter("SEGMENT_SUM", *(f"UNSORTED_SEGMENT_{kind}" for kind in _SEGMENT_KINDS))
def reduce_segments(call: TfliteOperator) -> Value:
    x, ids, kind = b.raw(call.input(0)), call.input(1), _SEGMENT_KINDS[call.name.split("_")[-1]]
    require_dtype("the data", x.type, FLOAT32, INT32)
    require_dtype("the ids", ids.type, INT32)
    call.require(x.shape[: ids.rank] == ids.shape, f"{ids.type} has no id for each row of {x.type}")
    if call.name != "SEGMENT_SUM":
        count = dims.product(call.sizes(2))
    elif (known := constant_value(ids)) is not None:
        count = int(known.max(initial=-1)) + 1
    else:
        count = call.data_sizes.define(b.max(b.reduce("max", ids, range(ids.rank)), -1) + 1)
    limits = np.finfo(FLOAT32) if x.dtype == FLOAT32 else np.iinfo(INT32)
    neutral = {"sum": 0, "prod": 1, "max": float(limits.min), "min": float(limits.max)}[kind]
    # Rows with a negative id go to a spare segment.
    start = b.broadcast(b.const(neutral, x.dtype), (count + 1, *x.shape[ids.rank :]))
    places = b.reshape(b.max(ids, -1) + 1, (*ids.shape, 1))
    return b.slice(nn.ScatterND(kind)(start, places, x), 0, 1, count)

"""Operators that describe a shape, or make a tensor from one."""

import math
from fractions import Fraction

import numpy as np

from qnn.dtypes import INT32
from qnn.frontend.common import operands
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Shape, Size, Value, dims
from qnn.op import prim
from qnn.transform.canonicalization import constant_value


def _as_tensor(call: TfliteOperator, sizes: Shape) -> Value:
    if dims.is_static(sizes):
        return b.const(np.array(sizes, np.int64), call.out_dtype())
    return b.cast(prim.Sizes(sizes)(), call.out_dtype())


@converter("SHAPE")
def shape(call: TfliteOperator) -> Value:
    return _as_tensor(call, call.input().shape)


@converter("RANK")
def rank(call: TfliteOperator) -> Value:
    return b.const(call.input().rank, INT32)


@converter("BROADCAST_ARGS")
def broadcast_args(call: TfliteOperator) -> Value:
    return _as_tensor(call, dims.broadcast(call.sizes(0), call.sizes(1)))


@converter("FILL")
def fill(call: TfliteOperator) -> Value:
    return prim.Broadcast(call.sizes(0))(b.reshape(call.input(1), ()))


@converter("ZEROS_LIKE")
def zeros_like(call: TfliteOperator) -> Value:
    return b.broadcast(b.const(0, call.out_dtype()), call.input().shape)


@converter("RANGE")
def range_(call: TfliteOperator) -> Value:
    bounds, dtype = [call.input(index) for index in range(3)], call.out_dtype()
    single = all(dims.product(each.shape) == 1 for each in bounds)
    call.require(single, "expected a start, a limit and a step")
    start, _, step = (b.cast(b.reshape(each, ()), dtype) for each in bounds)
    return b.iota(_length(call, bounds), dtype) * step + start


def _length(call: TfliteOperator, given: list[Value]) -> Size:
    bounds = [data for data in map(constant_value, given) if data is not None]
    if len(bounds) < 3:
        if given[0].dtype.kind == "i":
            first, last, stride = (call.entries(index)[0] for index in range(3))
            if stride == 1 and not isinstance(first, Value) and not isinstance(last, Value):
                return dims.maximum(last - first, 0)
        return operands.range_length(call.data_sizes, given, given[0].dtype)
    start, limit, step = (each.item() for each in bounds)
    steps: float | Fraction
    if step and all(each.dtype.kind == "i" for each in bounds):
        steps = Fraction(limit - start, step)
    else:
        # A float range has the length that float32 arithmetic gives it.
        with np.errstate(all="ignore"):
            steps = float((bounds[1] - bounds[0]).item() / bounds[2].reshape(())[()])
    call.require(0 <= steps < 2**31, f"steps of {step} do not lead from {start} to {limit}")
    return math.ceil(steps)

"""Operators that describe a shape, or make a tensor from one. They fold to constants."""

import math
from fractions import Fraction

import numpy as np

from qnn.dtypes import INT32
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Shape, Value, dims
from qnn.op import prim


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
    bounds = [call.constant(index) for index in range(3)]
    call.require(all(each.size == 1 for each in bounds), "expected a start, a limit and a step")
    start, limit, step = (each.item() for each in bounds)
    dtype = call.out_dtype()
    steps: float | Fraction
    if step and all(each.dtype.kind == "i" for each in bounds):
        steps = Fraction(limit - start, step)
    else:
        # A float range has the length that float32 arithmetic gives it.
        with np.errstate(all="ignore"):
            steps = float((bounds[1] - bounds[0]).item() / bounds[2].reshape(())[()])
    call.require(0 <= steps < 2**31, f"steps of {step} do not lead from {start} to {limit}")
    return b.iota(math.ceil(steps), dtype) * b.const(step, dtype) + b.const(start, dtype)

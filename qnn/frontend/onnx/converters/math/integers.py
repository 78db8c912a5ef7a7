"""Sums, norms and powers of integers, which lose no digit to float32 or to a narrow sum."""

from collections.abc import Callable

import numpy as np

from qnn.dtypes import FLOAT64, INT64
from qnn.frontend.onnx.layout import b
from qnn.ir import Value, const, dims
from qnn.op import nn
from qnn.op.nn.reduction import Reduce, reduced_shape

_TERMS: dict[str, Callable[[Value], Value]] = {
    "ReduceL1": b.abs,
    "ReduceL2": lambda x: x * x,
    "ReduceSumSquare": lambda x: x * x,
}


def reduced(name: str, op: Reduce, x: Value) -> Value:
    """The ONNX reduction of this name, which `op` sums or multiplies for.

    As in ONNX Runtime, it is computed in float64, truncated and saturated.
    """
    shape, dtype = reduced_shape(x.shape, op.axes, op.keepdims), x.dtype
    count = dims.product(x.shape[axis] for axis in op.axes)

    def combined(terms: Value) -> Value:
        return b.reduce(op.kind, _TERMS[name](terms) if name in _TERMS else terms, op.axes)

    def finished(total: Value) -> Value:
        return total / b.size(count, total.dtype) if name == "ReduceMean" else total

    if name == "ReduceLogSumExp":
        peak = b.reduce("max", x, op.axes)
        gaps = b.cast(x, FLOAT64) - b.cast(peak, FLOAT64)
        rest = nn.Log()(combined(nn.Exp()(gaps)))
        return b.reshape(b.cast(b.cast(peak, FLOAT64) + rest, dtype), shape)
    estimate = combined(b.cast(x, FLOAT64))
    if name == "ReduceL2":
        result = b.cast(b.sqrt(estimate), dtype)
    elif name == "ReduceLogSum":
        result = b.cast(nn.Log()(b.max(estimate, 0.0)), dtype)
    elif dtype.itemsize < 8:
        result = b.cast(finished(estimate), dtype)
    else:
        # float64 drops digits of these, so it only stands in where the exact result has wrapped.
        exact = combined(x)
        wrapped = b.gt(b.abs(estimate - b.cast(exact, FLOAT64)), 2.0**63)
        result = b.select(wrapped, b.cast(finished(estimate), dtype), finished(exact))
    return b.reshape(result, shape)


def power(x: Value, y: Value) -> Value:
    """Integers to the power y, truncated. A whole exponent gives the exact result, if that fits."""
    if y.dtype.kind != "f":
        return _whole_power(x, b.cast(y, INT64))
    y = b.cast(y, FLOAT64) if y.data is None else const(y.data, FLOAT64)
    exact = _whole_power(x, b.cast(b.clamp(y, -(2.0**62), 2.0**62), INT64))
    if y.data is not None and (np.trunc(y.data) == y.data).all():
        return exact
    whole = b.round(y, "floor")
    base = root = b.cast(x, FLOAT64)
    result, rest = _whole_power(base, b.cast(whole, INT64)), y - whole
    # Square roots are exact for perfect powers, where exp and log would give 4^0.5 as 1.999.
    for bit in range(1, 7):
        root, has_bit = b.sqrt(root), b.ge(rest, 0.5**bit)
        result = b.select(has_bit, result * root, result)
        rest = b.select(has_bit, rest - 0.5**bit, rest)
    result = b.select(b.gt(rest, 0.0), result * nn.Exp()(rest * nn.Log()(base)), result)
    return b.select(b.eq(whole, y), exact, b.cast(result, x.dtype))


def _whole_power(x: Value, y: Value) -> Value:
    """Square and multiply. Past an exponent of 63 only 0, 1 and -1 have powers that fit."""
    result, square = const(1, x.dtype), x
    exponent = b.select(b.gt(y, 63) | b.lt(y, 0), y & 1 | 62, y)
    for bit in range(6):
        result = b.select(b.ne(exponent & 1 << bit, 0), result * square, result)
        square = square * square
    return b.select(b.lt(y, 0) & b.gt(b.abs(x), 1), 0, result)

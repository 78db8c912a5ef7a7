"""Float arithmetic on two tensors."""

import math

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, Array
from qnn.ir import Tensor, Value, define_op
from qnn.op.builder import Builder, Declined
from qnn.op.lowering import lowering
from qnn.op.nn.base import Binary
from qnn.op.nn.elementwise import approximation
from qnn.op.support.checks import require_dtype


@define_op("nn.add")
@attrs.frozen
class Add(Binary):
    """x + y."""

    def reference(self, x: Array, y: Array) -> Array:
        return np.asarray(x + y)


@lowering(Add)
def add_elements(b: Builder, op: Add, x: Value, y: Value) -> Value:
    return x + y


@define_op("nn.sub")
@attrs.frozen
class Sub(Binary):
    """x - y."""

    def reference(self, x: Array, y: Array) -> Array:
        return np.asarray(x - y)


@lowering(Sub)
def sub_elements(b: Builder, op: Sub, x: Value, y: Value) -> Value:
    return x - y


@define_op("nn.mul")
@attrs.frozen
class Mul(Binary):
    """x * y."""

    def reference(self, x: Array, y: Array) -> Array:
        return np.asarray(x * y)


@lowering(Mul)
def mul_elements(b: Builder, op: Mul, x: Value, y: Value) -> Value:
    return x * y


@define_op("nn.div")
@attrs.frozen
class Div(Binary):
    """x / y."""

    def reference(self, x: Array, y: Array) -> Array:
        return np.asarray(x / y)


@lowering(Div)
def div_elements(b: Builder, op: Div, x: Value, y: Value) -> Value:
    return x / y


def _passing_nan(b: Builder, y: Value, result: Value) -> Value:
    """prim.min and prim.max pass on a NaN in x, but not one in y."""
    if y.data is not None and not np.isnan(y.data).any():
        return result
    return b.select(b.ne(y, y), y, result)


@define_op("nn.minimum")
@attrs.frozen
class Minimum(Binary):
    """The lesser of x and y, or NaN if either is."""

    def reference(self, x: Array, y: Array) -> Array:
        return np.asarray(np.minimum(x, y))


@lowering(Minimum)
def pick_lesser(b: Builder, op: Minimum, x: Value, y: Value) -> Value:
    return _passing_nan(b, y, b.min(x, y))


@define_op("nn.maximum")
@attrs.frozen
class Maximum(Binary):
    """The greater of x and y, or NaN if either is."""

    def reference(self, x: Array, y: Array) -> Array:
        return np.asarray(np.maximum(x, y))


@lowering(Maximum)
def pick_greater(b: Builder, op: Maximum, x: Value, y: Value) -> Value:
    return _passing_nan(b, y, b.max(x, y))


@define_op("nn.squared_difference")
@attrs.frozen
class SquaredDifference(Binary):
    """(x - y) squared."""

    def reference(self, x: Array, y: Array) -> Array:
        return np.asarray((x - y) ** 2)


@lowering(SquaredDifference)
def subtract_and_square(b: Builder, op: SquaredDifference, x: Value, y: Value) -> Value:
    difference = x - y
    return difference * difference


@define_op("nn.prelu")
@attrs.frozen
class PRelu(Binary):
    """x, times the slope y where x is negative."""

    def reference(self, x: Array, y: Array) -> Array:
        return np.where(x < 0, x * y, x)


@lowering(PRelu)
def scale_negatives(b: Builder, op: PRelu, x: Value, y: Value) -> Value:
    return b.select(b.lt(x, 0.0), x * y, x)


@define_op("nn.pow")
@attrs.frozen
class Pow(Binary):
    """x to the power y, in float32."""

    def infer(self, x: Tensor, y: Tensor) -> Tensor:
        require_dtype("x", x, FLOAT32)
        return super().infer(x, y)

    def reference(self, x: Array, y: Array) -> Array:
        return np.asarray(np.power(x, y))


@lowering(Pow)
def power_by_logarithm(b: Builder, op: Pow, x: Value, y: Value) -> Value:
    return approximation.power(b, x, y)


@lowering(Pow)
def power_by_multiplying(b: Builder, op: Pow, x: Value, y: Value) -> Value | Declined:
    exponent = float(y.data.item()) if y.data is not None and y.data.size == 1 else math.nan
    if y.rank > x.rank or abs(exponent) not in (0.5, 1, 2, 3, 4):
        return b.decline("the exponent is not a small whole constant or one half")
    if abs(exponent) == 0.5:
        # Unlike the square root, pow gives +0 for -0 and +inf for -inf.
        root = b.select(b.eq(x, -np.inf), np.inf, b.abs(b.sqrt(x)))
        return root if exponent > 0 else 1 / root
    result = factor = x if exponent > 0 else 1 / x
    for _ in range(int(abs(exponent)) - 1):
        result = result * factor
    return result

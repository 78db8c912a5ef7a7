"""Mathematical functions of one float tensor."""

import math

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.ir import Tensor, Value, define_op
from qnn.op import prim
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.base import Transcendental, Unary
from qnn.op.nn.elementwise import approximation
from qnn.op.prim.elementwise import RoundMode


@define_op("nn.neg")
@attrs.frozen
class Neg(Unary):
    """-x."""

    def reference(self, x: Array) -> Array:
        return -x


@lowering(Neg)
def negate(b: Builder, op: Neg, x: Value) -> Value:
    return -x


@define_op("nn.abs")
@attrs.frozen
class Abs(Unary):
    """|x|."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.abs(x))


@lowering(Abs)
def clear_sign(b: Builder, op: Abs, x: Value) -> Value:
    return b.abs(x)


@define_op("nn.sign")
@attrs.frozen
class Sign(Unary):
    """-1, 0 or 1, with the sign of x."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.sign(x))


@lowering(Sign)
def compare_with_zero(b: Builder, op: Sign, x: Value) -> Value:
    return b.select(b.gt(x, 0.0), 1.0, b.select(b.lt(x, 0.0), -1.0, x))


@define_op("nn.square")
@attrs.frozen
class Square(Unary):
    """x * x."""

    def reference(self, x: Array) -> Array:
        return np.asarray(x * x)


@lowering(Square)
def multiply_by_itself(b: Builder, op: Square, x: Value) -> Value:
    return x * x


@define_op("nn.reciprocal")
@attrs.frozen
class Reciprocal(Unary):
    """1 / x."""

    def reference(self, x: Array) -> Array:
        return np.asarray(1 / x)


@lowering(Reciprocal)
def divide_one(b: Builder, op: Reciprocal, x: Value) -> Value:
    return 1 / x


@define_op("nn.sqrt")
@attrs.frozen
class Sqrt(Unary):
    """The square root."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.sqrt(x))


@lowering(Sqrt)
def take_root(b: Builder, op: Sqrt, x: Value) -> Value:
    return b.sqrt(x)


@define_op("nn.rsqrt")
@attrs.frozen
class Rsqrt(Unary):
    """1 / sqrt(x)."""

    def reference(self, x: Array) -> Array:
        return np.asarray(1 / np.sqrt(x))


@lowering(Rsqrt)
def divide_by_root(b: Builder, op: Rsqrt, x: Value) -> Value:
    return 1 / b.sqrt(x)


@define_op("nn.round")
@attrs.frozen
class Round(Unary):
    """A whole number. `even` and `away` say where ties go."""

    mode: RoundMode = "even"

    def infer(self, x: Tensor) -> Tensor:
        return prim.Round(self.mode).infer(x)

    def reference(self, x: Array) -> Array:
        return prim.Round(self.mode).evaluate(x)


@lowering(Round)
def round_elements(b: Builder, op: Round, x: Value) -> Value:
    return b.round(x, op.mode)


@define_op("nn.exp")
@attrs.frozen
class Exp(Unary):
    """e to the power x."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.exp(x))


@lowering(Exp)
def approximate_exp(b: Builder, op: Exp, x: Value) -> Value:
    return approximation.exp(b, x)


@define_op("nn.log")
@attrs.frozen
class Log(Unary):
    """The natural logarithm."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.log(x))


@lowering(Log)
def approximate_log(b: Builder, op: Log, x: Value) -> Value:
    return approximation.log(b, x)


@define_op("nn.erf")
@attrs.frozen
class Erf(Transcendental):
    """The error function."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.vectorize(math.erf, otypes=[x.dtype])(x))


@lowering(Erf)
def approximate_erf(b: Builder, op: Erf, x: Value) -> Value:
    return approximation.erf(b, x)


@define_op("nn.sin")
@attrs.frozen
class Sin(Transcendental):
    """The sine."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.sin(x))


@lowering(Sin)
def approximate_sin(b: Builder, op: Sin, x: Value) -> Value:
    return approximation.sin(b, x)


@define_op("nn.cos")
@attrs.frozen
class Cos(Transcendental):
    """The cosine."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.cos(x))


@lowering(Cos)
def approximate_cos(b: Builder, op: Cos, x: Value) -> Value:
    return approximation.cos(b, x)


@define_op("nn.atan")
@attrs.frozen
class Atan(Transcendental):
    """The arc tangent."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.arctan(x))


@lowering(Atan)
def approximate_atan(b: Builder, op: Atan, x: Value) -> Value:
    return approximation.arc_tangent(b, x)


@define_op("nn.expm1")
@attrs.frozen
class Expm1(Transcendental):
    """exp(x) - 1, accurate near 0 too."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.expm1(x))


@lowering(Expm1)
def approximate_expm1(b: Builder, op: Expm1, x: Value) -> Value:
    below = approximation.expm1_of_negative(b, -b.abs(x))
    result = b.select(b.lt(x, 0.0), below, -below * approximation.exp(b, x))
    return b.select(b.eq(x, 0.0), x, result)


@define_op("nn.log1p")
@attrs.frozen
class Log1p(Unary):
    """log(1 + x), accurate near 0 too."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.log1p(x))


@lowering(Log1p)
def approximate_log1p(b: Builder, op: Log1p, x: Value) -> Value:
    limit = b.select(b.eq(x, -1.0), -np.inf, x)
    at_limit = b.eq(x, -1.0) | b.eq(x, np.inf) | b.eq(x, 0.0)
    return b.select(at_limit, limit, approximation.log1p(b, x))

"""Float activation functions."""

import math

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.ir import Value, define_op
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.base import Transcendental, Unary
from qnn.op.nn.elementwise import approximation
from qnn.op.nn.elementwise.arithmetic import Mul
from qnn.op.nn.elementwise.functions import Erf


@define_op("nn.clip")
@attrs.frozen
class Clip(Unary):
    """min(max(x, low), high)."""

    low: float = attrs.field(default=-math.inf, converter=float)
    high: float = attrs.field(default=math.inf, converter=float)

    def reference(self, x: Array) -> Array:
        return np.asarray(np.minimum(np.maximum(x, self.low), self.high))


@lowering(Clip)
def clamp_elements(b: Builder, op: Clip, x: Value) -> Value:
    x = x if op.low == -math.inf else b.max(x, op.low)
    return x if op.high == math.inf else b.min(x, op.high)


@define_op("nn.relu")
@attrs.frozen
class Relu(Unary):
    """max(x, 0)."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.maximum(x, 0))


@lowering(Relu)
def drop_negatives(b: Builder, op: Relu, x: Value) -> Value:
    return b.max(x, 0.0)


@define_op("nn.leaky_relu")
@attrs.frozen
class LeakyRelu(Unary):
    """x, times `alpha` where x is negative."""

    alpha: float = 0.01

    def reference(self, x: Array) -> Array:
        return np.where(x < 0, x * self.alpha, x)


@lowering(LeakyRelu)
def leak_negatives(b: Builder, op: LeakyRelu, x: Value) -> Value:
    return b.select(b.lt(x, 0.0), x * op.alpha, x)


@define_op("nn.hard_sigmoid")
@attrs.frozen
class HardSigmoid(Unary):
    """alpha * x + beta, clipped to [0, 1]."""

    alpha: float = 0.2
    beta: float = 0.5

    def reference(self, x: Array) -> Array:
        return np.asarray(np.clip(self.alpha * x + self.beta, 0, 1))


@lowering(HardSigmoid)
def clamp_line(b: Builder, op: HardSigmoid, x: Value) -> Value:
    return b.clamp(x * op.alpha + op.beta, 0.0, 1.0)


@define_op("nn.hard_swish")
@attrs.frozen
class HardSwish(Unary):
    """x * relu6(x + 3) / 6."""

    def reference(self, x: Array) -> Array:
        return np.asarray(x * np.clip(x + 3, 0, 6) / 6)


@lowering(HardSwish)
def gate_by_line(b: Builder, op: HardSwish, x: Value) -> Value:
    return x * (b.clamp(x + 3, 0.0, 6.0) * (1 / 6))


@define_op("nn.softsign")
@attrs.frozen
class Softsign(Unary):
    """x / (1 + |x|)."""

    def reference(self, x: Array) -> Array:
        return np.asarray(x / (1 + np.abs(x)))


@lowering(Softsign)
def divide_by_size(b: Builder, op: Softsign, x: Value) -> Value:
    return x / (b.abs(x) + 1)


@define_op("nn.sigmoid")
@attrs.frozen
class Sigmoid(Transcendental):
    """1 / (1 + exp(-x))."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.exp(-np.logaddexp(0, -x)))


@lowering(Sigmoid)
def approximate_sigmoid(b: Builder, op: Sigmoid, x: Value) -> Value:
    return approximation.sigmoid(b, x)


@define_op("nn.tanh")
@attrs.frozen
class Tanh(Transcendental):
    """The hyperbolic tangent."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.tanh(x))


@lowering(Tanh)
def approximate_tanh(b: Builder, op: Tanh, x: Value) -> Value:
    return approximation.tanh(b, x)


@define_op("nn.silu")
@attrs.frozen
class Silu(Transcendental):
    """x * sigmoid(x), also known as swish."""

    def reference(self, x: Array) -> Array:
        return np.asarray(x * Sigmoid().reference(x))


@lowering(Silu)
def gate_by_sigmoid(b: Builder, op: Silu, x: Value) -> Value:
    return Mul()(x, Sigmoid()(x))


@define_op("nn.elu")
@attrs.frozen
class Elu(Transcendental):
    """gamma * x, or gamma * alpha * (exp(x) - 1) where x is negative. With `gamma`, SELU."""

    alpha: float = 1.0
    gamma: float = 1.0

    def reference(self, x: Array) -> Array:
        return np.asarray(self.gamma * np.where(x < 0, self.alpha * np.expm1(np.minimum(x, 0)), x))


@lowering(Elu)
def saturate_negatives(b: Builder, op: Elu, x: Value) -> Value:
    result = b.select(b.lt(x, 0.0), approximation.expm1_of_negative(b, x) * op.alpha, x)
    return result if op.gamma == 1 else result * op.gamma


@define_op("nn.softplus")
@attrs.frozen
class Softplus(Transcendental):
    """log(1 + exp(x))."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.logaddexp(0, x))


@lowering(Softplus)
def round_the_corner(b: Builder, op: Softplus, x: Value) -> Value:
    return b.max(x, 0.0) + approximation.log1p(b, approximation.exp_of_negative(b, -b.abs(x)))


@define_op("nn.mish")
@attrs.frozen
class Mish(Transcendental):
    """x * tanh(softplus(x))."""

    def reference(self, x: Array) -> Array:
        return np.asarray(x * np.tanh(np.logaddexp(0, x)))


@lowering(Mish)
def gate_by_softplus(b: Builder, op: Mish, x: Value) -> Value:
    return Mul()(x, Tanh()(Softplus()(x)))


_GELU_SLOPE = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715


@define_op("nn.gelu")
@attrs.frozen
class Gelu(Transcendental):
    """x times the normal distribution function of x, or its `approximate` form through tanh."""

    approximate: bool = False

    def reference(self, x: Array) -> Array:
        if self.approximate:
            return np.asarray(x * Sigmoid().reference(_GELU_SLOPE * (x + _GELU_CUBIC * x**3)))
        return np.asarray(x * (1 + Erf().reference(x / math.sqrt(2))) / 2)


@lowering(Gelu)
def gate_by_normal_tail(b: Builder, op: Gelu, x: Value) -> Value:
    if op.approximate:
        inner = x * b.fma(x * x, _GELU_SLOPE * _GELU_CUBIC, _GELU_SLOPE)
        return x * approximation.sigmoid(b, inner)
    size = b.min(b.abs(x), approximation.TAIL_END)
    result = b.fma(size * -0.5, approximation.normal_tails(b, size), b.max(x, 0.0))
    return b.select(b.lt(x, -approximation.TAIL_END), 0.0, result)

"""Float softmax, and batch and layer normalization."""

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, Array
from qnn.ir import Op, Tensor, Value, broadcast, define_op, dims
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.base import require_like
from qnn.op.nn.elementwise import approximation
from qnn.op.nn.elementwise.arithmetic import Add, Mul, Sub
from qnn.op.nn.elementwise.functions import Rsqrt, Square
from qnn.op.nn.reduction import Mean, sorted_axes
from qnn.op.support.checks import require, require_dtype


@attrs.frozen
class Distribution(Op):
    """Turns the float32 scores along `axis` into probabilities."""

    axis: int = -1

    def infer(self, x: Tensor) -> Tensor:
        require_dtype("x", x, FLOAT32)
        dims.normalize_axis(self.axis, x.rank)
        return x

    def logarithms(self, x: Array) -> Array:
        shifted = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True)))


@define_op("nn.softmax")
@attrs.frozen
class Softmax(Distribution):
    """exp(x) over its sum along `axis`."""

    def reference(self, x: Array) -> Array:
        return np.asarray(np.exp(self.logarithms(x)))


@lowering(Softmax)
def normalize_exponentials(b: Builder, op: Softmax, x: Value) -> Value:
    powers = approximation.exp_of_negative(b, x - b.reduce("max", x, [op.axis]))
    return powers * (1 / b.reduce("sum", powers, [op.axis]))


@define_op("nn.log_softmax")
@attrs.frozen
class LogSoftmax(Distribution):
    """The logarithm of the softmax along `axis`."""

    def reference(self, x: Array) -> Array:
        return self.logarithms(x)


@lowering(LogSoftmax)
def subtract_log_sum(b: Builder, op: LogSoftmax, x: Value) -> Value:
    shifted = x - b.reduce("max", x, [op.axis])
    # The peak's own 1 stays out of the sum, where it would swallow the small terms.
    peak = b.eq(shifted, 0.0)
    rest = b.select(peak, 0.0, approximation.exp_of_negative(b, shifted))
    ties = b.reduce("sum", b.cast(peak, x.dtype), [op.axis]) - 1
    return shifted - approximation.log1p(b, b.reduce("sum", rest, [op.axis]) + ties)


@define_op("nn.batch_norm")
@attrs.frozen
class BatchNorm(Op):
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, by the channels of the last axis."""

    epsilon: float = 1e-5

    def infer(
        self, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
    ) -> Tensor:
        vectors = {"scale": scale, "bias": bias, "mean": mean, "variance": variance}
        require_like(x, **vectors)
        for role, vector in vectors.items():
            fits = x.rank > 0 and vector.rank == 1 and dims.may_equal(vector.shape[0], x.shape[-1])
            require(fits, role, vector, f"one entry for each channel of x {x}")
        return x

    def reference(self, x: Array, scale: Array, bias: Array, mean: Array, variance: Array) -> Array:
        return np.asarray((x - mean) / np.sqrt(variance + self.epsilon) * scale + bias)


@lowering(BatchNorm)
def scale_and_shift(
    b: Builder, op: BatchNorm, x: Value, scale: Value, bias: Value, mean: Value, variance: Value
) -> Value:
    factor = scale / b.sqrt(variance + op.epsilon)
    return Add()(Mul()(x, factor).named("scaled"), bias - mean * factor)


@define_op("nn.layer_norm")
@attrs.frozen
class LayerNorm(Op):
    """x brought to mean 0 and variance 1 along `axes`, then times `scale`, plus `bias`.

    Those two broadcast against x. Without `center`, the mean stays in: that is RMS normalization.
    """

    axes: tuple[int, ...] = attrs.field(default=(-1,), converter=dims.as_ints)
    epsilon: float = 1e-5
    center: bool = True

    def infer(self, x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        require_like(x, scale=scale, bias=bias)
        sorted_axes(self.axes, x.rank)
        for role, operand in (("scale", scale), ("bias", bias)):
            joined = broadcast(x.shape, operand.shape if operand else ())
            fits = dims.may_match(joined, x.shape)
            require(fits, role, operand, f"a shape that broadcasts to {x.shape}")
        return x

    def reference(self, x: Array, scale: Array | float = 1.0, bias: Array | float = 0.0) -> Array:
        axes = sorted_axes(self.axes, x.ndim)
        x = x - x.mean(axes, keepdims=True) if self.center else x
        variance = (x * x).mean(axes, keepdims=True)
        return np.asarray(x / np.sqrt(variance + self.epsilon) * scale + bias)


@lowering(LayerNorm)
def standardize(
    b: Builder, op: LayerNorm, x: Value, scale: Value | None = None, bias: Value | None = None
) -> Value:
    mean = Mean(op.axes, keepdims=True)
    if op.center:
        x = Sub()(x, mean(x).named("mean")).named("centered")
    variance = mean(Square()(x).named("squares")).named("variance")
    padded = Add()(variance, b.const(op.epsilon, x.dtype)).named("padded_variance")
    result = Mul()(x, Rsqrt()(padded).named("inverse_deviation"))
    if scale is not None:
        result = Mul()(result.named("normalized"), scale)
    return result if bias is None else Add()(result.named("scaled"), bias)

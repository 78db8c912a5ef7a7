"""Quantization acted out in floats, with parameters that may be known only at run time."""

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qnn import dtypes
from qnn.dtypes import FLOAT32, Array, DType
from qnn.ir import Op, Shape, Tensor, Value, const, define_op, dims
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.support.checks import require, require_dtype


@attrs.frozen(kw_only=True)
class Simulated(Op):
    """Takes float32 x, a float32 scale and a zero point: one each, or one per index of `axis`."""

    axis: int = -1

    def infer(self, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        require_dtype("x", x, FLOAT32)
        require_dtype("scale", scale, FLOAT32)
        plain = zero_point.dtype.kind in "iu" and zero_point.qtype is None
        require(plain, "zero_point", zero_point, "plain integers")
        for role, given in (("scale", scale), ("zero_point", zero_point)):
            if given.shape not in ((), (1,)):
                size = x.shape[dims.normalize_axis(self.axis, x.rank)]
                fits = given.rank == 1 and dims.may_equal(given.shape[0], size)
                require(fits, role, given, f"one entry, or the {size} of axis {self.axis}")
        return x

    def along_axis(self, shape: Shape, rank: int) -> Shape:
        """The shape under which a parameter broadcasts against x."""
        return () if shape in ((), (1,)) else (*shape, *[1] * (rank - 1 - self.axis % rank))

    def spread(self, x: Array, parameter: Array) -> Array:
        return parameter.reshape(dims.static(self.along_axis(parameter.shape, x.ndim)))


def _spread(b: Builder, op: Simulated, x: Value, parameter: Value) -> Value:
    return b.cast(b.reshape(parameter, op.along_axis(parameter.shape, x.rank)), FLOAT32)


@define_op("qnn.simulated_quantize")
@attrs.frozen
class SimulatedQuantize(Simulated):
    """The integers that `quantize` to `dtype` would give, as float32."""

    dtype: DType = attrs.field(converter=dtypes.as_dtype)

    def infer(self, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        names = ", ".join(dtype.name for dtype in dtypes.QUANTIZED)
        require(self.dtype in dtypes.QUANTIZED, "dtype", self.dtype, names)
        return Simulated.infer(self, x, scale, zero_point)

    def reference(self, x: Array, scale: Array, zero_point: Array) -> Array:
        steps = dtypes.round_away_from_zero(x / self.spread(x, scale))
        return np.asarray(
            np.clip(steps + self.spread(x, zero_point), *dtypes.int_range(self.dtype))
        )


@lowering(SimulatedQuantize)
def round_in_floats(
    b: Builder, op: SimulatedQuantize, x: Value, scale: Value, zero_point: Value
) -> Value:
    steps = b.round(x / _spread(b, op, x, scale), "away") + _spread(b, op, x, zero_point)
    low, high = dtypes.int_range(op.dtype)
    return b.min(b.max(low, steps), high)


@define_op("qnn.simulated_dequantize")
@attrs.frozen
class SimulatedDequantize(Simulated):
    """(x - zero_point) * scale, for integers held as float32."""

    def reference(self, x: Array, scale: Array, zero_point: Array) -> Array:
        return np.asarray((x - self.spread(x, zero_point)) * self.spread(x, scale))


@lowering(SimulatedDequantize)
def scale_in_floats(
    b: Builder, op: SimulatedDequantize, x: Value, scale: Value, zero_point: Value
) -> Value:
    return (x - _spread(b, op, x, zero_point)) * _spread(b, op, x, scale)


def _parameters(scale: Value | ArrayLike, zero_point: Value | ArrayLike) -> tuple[Value, Value]:
    return (
        scale if isinstance(scale, Value) else const(scale, FLOAT32),
        zero_point if isinstance(zero_point, Value) else const(zero_point),
    )


def simulated_quantize(
    x: Value,
    dtype: DTypeLike,
    scale: Value | ArrayLike,
    zero_point: Value | ArrayLike = 0,
    *,
    axis: int = -1,
) -> Value:
    """Round and saturate as `quantize` does, but keep the integers in float32."""
    return SimulatedQuantize(dtype, axis=axis)(x, *_parameters(scale, zero_point))


def simulated_dequantize(
    x: Value, scale: Value | ArrayLike, zero_point: Value | ArrayLike = 0, *, axis: int = -1
) -> Value:
    """Turn the result of `simulated_quantize` back into real numbers."""
    return SimulatedDequantize(axis=axis)(x, *_parameters(scale, zero_point))

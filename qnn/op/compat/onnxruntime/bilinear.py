"""Bilinear resizing of integers. Its results often fall on ties, so the order of steps matters."""

import functools
import itertools
import math
import operator
from collections.abc import Callable

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, INT8, INT32, UINT8, Array, DType
from qnn.ir import QType, Tensor, Value, define_op, dims
from qnn.op.builder import Builder
from qnn.op.compat.onnxruntime.steps import EVEN
from qnn.op.lowering import lowering
from qnn.op.nn.layers.resize import Resampling, Resize
from qnn.op.quantized.layers.linear import NARROW
from qnn.op.quantized.quantization import Quantize, check_output, dequantize
from qnn.op.runtimes import ONNXRUNTIME
from qnn.op.support.checks import per_tensor, require, require_dtype
from qnn.resources import limits

#: 1.0, in the weights of the fixed-point kernel.
_ONE = 1 << 10
#: The memory that compiling takes for a pixel, which has its own weight for each corner.
_BYTES_PER_PIXEL = 32


@attrs.frozen(kw_only=True)
class Interpolation(Resampling):
    """Linear interpolation along two `axes`: the rows, then the columns."""

    arithmetic = ONNXRUNTIME
    axes: tuple[int, ...] = attrs.field(converter=dims.as_ints)

    def infer(self, x: Tensor) -> Tensor:
        result = Resampling.infer(self, x)
        usable = len(set(self.axes) & set(range(x.rank))) == len(self.axes) == 2
        covered = set(self.changed_axes(x.shape)) <= set(self.axes)
        require(usable and covered, "axes", self.axes, "two axes, among them all that change")
        return result

    def in_float(self) -> Resize:
        return Resize(self.shape, self.coordinates, self.scales)

    def reference(self, x: Array) -> Array:
        return self.in_float().reference(x.astype(np.float64))

    def tap_count(self, axis: int, old: int) -> int:
        return 2

    def _taps(self, axis: int, x: Value, dtype: DType) -> list[tuple[Array, Array]]:
        """The two neighbours along an axis: their indices, and their weights, which broadcast."""
        (old,) = dims.static([x.shape[axis]])
        places = np.arange(old, dtype=FLOAT32)
        if axis in self.changed_axes(x.shape):
            places = np.clip(self.positions(axis, old, FLOAT32), 0, old - 1)
        first = places.astype(INT32)
        second, one = np.minimum(first + 1, old - 1), _ONE if dtype == INT32 else 1
        scaled = (places * one).astype(dtype)
        gaps = (np.abs(scaled - (other * one).astype(dtype)) for other in (second, first))
        weights = [np.where(first == second, one / 2, gap).astype(dtype) for gap in gaps]
        shape = (-1, *[1] * (x.rank - 1 - axis))
        return [(at, w.reshape(shape)) for at, w in zip((first, second), weights, strict=True)]

    def weigh(self, b: Builder, x: Value, dtype: DType, read: Callable[[Value], Value]) -> Value:
        """Sum the four corners, each turned into `dtype` by `read` and then weighed."""
        if 0 in self.shape:
            return b.broadcast(b.const(0, dtype), self.shape)
        self.check_cost(x, self.axes)
        pixels = math.prod(dims.static(self.shape[axis] for axis in self.axes))
        limits.check("arena_bytes", pixels * _BYTES_PER_PIXEL, f"the table of weights for {x}")
        terms = []
        corners = itertools.product(*(self._taps(axis, x, dtype) for axis in self.axes))
        for (rows, down), (columns, across) in corners:
            corner = b.gather(b.gather(x, rows, self.axes[0]), columns, self.axes[1])
            terms.append(read(corner) * (across * down))
        return functools.reduce(operator.add, terms)


@define_op("qnn.bilinear")
@attrs.frozen(kw_only=True)
class Bilinear(Interpolation):
    """Linear interpolation of 8- or 16-bit x along two `axes`, in ONNX Runtime's float32 steps."""

    free_output = True
    out: QType

    def infer(self, x: Tensor) -> Tensor:
        per_tensor("x", x, *NARROW)
        check_output(self.out, EVEN)
        return Tensor(Interpolation.infer(self, x).shape, self.out)


@lowering(Bilinear)
def interpolate_real_values(b: Builder, op: Bilinear, x: Value) -> Value:
    return Quantize(op.out, EVEN)(op.weigh(b, x, FLOAT32, dequantize))


@define_op("qnn.truncating_bilinear")
@attrs.frozen(kw_only=True)
class TruncatingBilinear(Interpolation):
    """ONNX Runtime's linear Resize of 8-bit integers along two `axes`, which truncates.

    Its weights are float32, or have 10 bits under `fixed_point`.
    """

    fixed_point: bool = False

    def infer(self, x: Tensor) -> Tensor:
        require_dtype("x", x, INT8, UINT8)
        return Interpolation.infer(self, x)


@lowering(TruncatingBilinear)
def interpolate_integers(b: Builder, op: TruncatingBilinear, x: Value) -> Value:
    dtype = INT32 if op.fixed_point else FLOAT32
    total = op.weigh(b, x, dtype, lambda corner: b.cast(corner, dtype))
    return b.cast(total / _ONE**2 if op.fixed_point else b.cast(total, INT32), x.dtype)


def bilinear_axes(op: Resize, x: Value) -> tuple[int, int] | None:
    """The rows and the columns of an image, if the op interpolates linearly along no others."""
    if op.cubic is not None or op.antialias or x.rank != 4:
        return None
    changed = set(op.changed_axes(x.shape))
    return next((axes for axes in ((1, 2), (2, 3)) if changed <= set(axes)), None)

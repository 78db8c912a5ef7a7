"""Bilinear resizing of integers. Its results often fall on ties, so the order of steps matters."""

import functools
import itertools
import operator
from typing import Literal, TypeAlias, get_args

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, INT32, Array
from qnn.ir import QType, Tensor, Value, define_op, dims
from qnn.op.builder import Builder
from qnn.op.checks import per_tensor, require, require_dtype
from qnn.op.linear import NARROW
from qnn.op.lowering import lowering
from qnn.op.nn.resize import Resampling, Resize
from qnn.op.ort.steps import EVEN
from qnn.op.quantization import Quantize, check_output, dequantize

Kernel: TypeAlias = Literal["real", "truncating", "fixed_point"]
#: 1.0, in the fixed-point kernel's weights.
_ONE = 1 << 10


@define_op("qnn.bilinear")
@attrs.frozen(kw_only=True)
class Bilinear(Resampling):
    """Linear interpolation along two `axes`, the rows and the columns, as ONNX Runtime does it.

    The `real` kernel works on dequantized values and rounds to `out`. The others work on the
    stored 8-bit integers, keep their type and truncate: `truncating` in float32, and `fixed_point`
    with 10-bit weights.
    """

    axes: tuple[int, ...] = attrs.field(converter=dims.as_ints)
    kernel: Kernel = "real"
    out: QType | None = None

    def infer(self, x: Tensor) -> Tensor:
        result, known = super().infer(x), get_args(Kernel)
        require(self.kernel in known, "kernel", self.kernel, ", ".join(known))
        usable = len(set(self.axes) & set(range(x.rank))) == len(self.axes) == 2
        covered = set(self.changed_axes(x.shape)) <= set(self.axes)
        require(usable and covered, "axes", self.axes, "two axes, among them all that change")
        require((self.kernel == "real") == bool(self.out), "out", self.out, "a QType, if real")
        if self.out is None:
            require_dtype("x", x, *NARROW[:2])
            return result
        per_tensor("x", x, *NARROW)
        check_output(self.out, EVEN)
        return Tensor(result.shape, self.out)

    @property
    def in_float(self) -> Resize:
        return Resize(self.shape, self.coordinates, self.scales)

    def reference(self, x: Array) -> Array:
        return self.in_float.reference(x.astype(np.float64))

    def taps(self, axis: int, x: Value) -> list[tuple[Array, Array]]:
        """The two neighbours along an axis: their indices, and their weights, which broadcast."""
        (old,) = dims.static([x.shape[axis]])
        places = np.arange(old, dtype=FLOAT32)
        if axis in self.changed_axes(x.shape):
            places = np.clip(self.positions(axis, old, FLOAT32), 0, old - 1)
        first = places.astype(INT32)
        second = np.minimum(first + 1, old - 1)
        one, dtype = (_ONE, INT32) if self.kernel == "fixed_point" else (1, FLOAT32)
        scaled = (places * one).astype(dtype)
        gaps = (np.abs(scaled - (other * one).astype(dtype)) for other in (second, first))
        weights = [np.where(first == second, one / 2, gap).astype(dtype) for gap in gaps]
        shape = (-1, *[1] * (x.rank - 1 - axis))
        return [(at, w.reshape(shape)) for at, w in zip((first, second), weights, strict=True)]


def bilinear_axes(op: Resize, x: Value) -> tuple[int, int] | None:
    """The rows and the columns of an image, if the op interpolates linearly along no others."""
    if op.cubic is not None or op.antialias or x.rank != 4:
        return None
    changed = set(op.changed_axes(x.shape))
    return next((axes for axes in ((1, 2), (2, 3)) if changed <= set(axes)), None)


@lowering(Bilinear)
def weigh_four_corners(b: Builder, op: Bilinear, x: Value) -> Value:
    terms = []
    corners = itertools.product(*(op.taps(axis, x) for axis in op.axes))
    for (rows, down), (columns, across) in corners:
        corner = b.gather(b.gather(x, rows, op.axes[0]), columns, op.axes[1])
        terms.append(
            (dequantize(corner) if op.out else b.cast(corner, down.dtype)) * (across * down)
        )
    total = functools.reduce(operator.add, terms)
    if op.out:
        return Quantize(op.out, EVEN)(total)
    return b.cast(total / _ONE**2 if op.kernel == "fixed_point" else b.cast(total, INT32), x.dtype)

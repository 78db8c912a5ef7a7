"""Resizing quantized images, with TFLite's positions and arithmetic."""

import functools
import operator
from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT32, FLOAT64, Array
from qnn.ir import Op, Shape, Tensor, Value, define_op, dims
from qnn.op.builder import Builder, Declined
from qnn.op.lowering import lowering
from qnn.op.quantized.layers.linear import NARROW
from qnn.op.runtimes import TFLITE
from qnn.op.support.checks import per_tensor, require, require_rank

Method: TypeAlias = Literal["nearest", "bilinear", "bilinear_fixed"]

_FIXED_ONE = 1024
#: float32 interpolates exactly while a value and its weights have no more bits than this.
_FLOAT_BITS = 22


@attrs.frozen
class _Taps:
    """Along one axis, each result is x[low] * (1 - share) + x[high] * share."""

    low: Array
    high: Array
    share: Array

    @property
    def bits(self) -> int:
        """How many binary places the shares have."""
        return max(float(share).as_integer_ratio()[1].bit_length() - 1 for share in self.share)


@define_op("qnn.resize")
@attrs.frozen
class Resize(Op):
    """NHWC x at another height and width, in the same type.

    `bilinear` interpolates the stored integers in float32. `bilinear_fixed` rounds the step
    between positions to 10 binary places, and is exact from there. Both round ties away from zero.
    """

    arithmetic = TFLITE
    shares_parameters = True
    size: Shape = attrs.field(converter=dims.as_shape)
    method: Method = "bilinear"
    align_corners: bool = False
    half_pixel_centers: bool = False

    def infer(self, x: Tensor) -> Tensor:
        per_tensor("x", x, *NARROW)
        return self.result(x)

    def result(self, x: Tensor) -> Tensor:
        require_rank("x", x, 4, "(NHWC)")
        require(0 not in x.shape[1:3], "x", x, "an image that is not empty")
        usable = len(self.size) == 2 and all(n > 0 for n in self.size if isinstance(n, int))
        require(usable, "size", self.size, "a positive height and width")
        methods = get_args(Method)
        require(self.method in methods, "method", repr(self.method), ", ".join(methods))
        clash = self.align_corners and self.half_pixel_centers and self.method != "nearest"
        require(not clash, "half_pixel_centers", True, "False, with align_corners")
        return Tensor((x.shape[0], *self.size, x.shape[3]), x.element)

    def reference(self, x: Array) -> Array:
        for axis in (1, 2):
            taps = self.taps(x.shape[axis], dims.static(self.size)[axis - 1])
            share = _along(axis, taps.share.astype(FLOAT64))
            x = x.take(taps.low, axis) * (1 - share) + x.take(taps.high, axis) * share
        return x

    def taps(self, old: int, new: int) -> _Taps:
        """Where each of `new` results lies among `old` elements."""
        span, steps = (old - 1, new - 1) if self.align_corners and new > 1 else (old, new)
        offset = 0.5 * self.half_pixel_centers
        if self.method == "bilinear_fixed":
            step = (_FIXED_ONE * span + steps // 2) // steps
            start = step // 2 - _FIXED_ONE // 2 if self.half_pixel_centers else 0
            positions = (np.arange(new) * step + start) / _FIXED_ONE
        else:
            positions = (np.arange(new, dtype=FLOAT32) + offset) * (np.float32(span) / steps)
            if self.method == "bilinear":
                positions = positions - offset
            elif self.align_corners:
                positions = dtypes.round_away_from_zero(positions)
            else:
                positions = np.floor(positions)
        low, high = (np.clip(whole(positions), 0, old - 1) for whole in (np.floor, np.ceil))
        return _Taps(low.astype(np.int32), high.astype(np.int32), positions - low)

    def all_taps(self, x: Value) -> list[_Taps]:
        return list(map(self.taps, dims.static(x.shape[1:3]), dims.static(self.size)))


def _along(axis: int, weights: Array) -> Array:
    return weights.reshape(-1, *[1] * (3 - axis))


def _take(b: Builder, x: Value, indices: Array, axis: int) -> Value:
    unmoved = x.shape[axis] == len(indices) and (indices == np.arange(len(indices))).all()
    return x if unmoved else b.gather(x, indices, axis)


@lowering(Resize)
def weigh_corners_in_floats(b: Builder, op: Resize, x: Value) -> Value:
    # Float sums do not reorder, so the two axes cannot be done one after the other.
    rows, columns = op.all_taps(x)
    wide = b.cast(x, FLOAT32)
    weighed = [
        _take(b, wide, rows.low, 1) * _along(1, 1 - rows.share),
        _take(b, wide, rows.high, 1) * _along(1, rows.share),
    ]
    corners = [
        _take(b, row, indices, 2) * _along(2, weights)
        for indices, weights in ((columns.low, 1 - columns.share), (columns.high, columns.share))
        for row in weighed
    ]
    total = functools.reduce(operator.add, corners)
    return b.cast(total + 0.5 if x.dtype.kind == "u" else b.round(total, "away"), x.dtype)


@lowering(Resize)
def weigh_axes_in_integers(b: Builder, op: Resize, x: Value) -> Value | Declined:
    axes = op.all_taps(x)
    places = sum(taps.bits for taps in axes)
    width = 8 * x.dtype.itemsize + places
    if op.method == "bilinear" and width > _FLOAT_BITS:
        return b.decline("float32 would round the products of the weights")
    wide = f"{x.dtype.kind}{2 if width <= 16 else 4 if width <= 32 else 8}"
    total = b.cast(x, wide if places else x.dtype)
    for axis, taps in enumerate(axes, 1):
        low = _take(b, total, taps.low, axis)
        if taps.bits:
            share = _along(axis, np.where(taps.low == taps.high, 0, taps.share) * 2**taps.bits)
            low = low * (2**taps.bits - share) + _take(b, total, taps.high, axis) * share
        total = low
    if not places:
        return total
    if x.dtype.kind == "u":
        return b.cast((total + 2 ** (places - 1)) >> places, x.dtype)
    return b.cast(b.shr_round(total, places), x.dtype)


@lowering(Resize)
def pick_nearest(b: Builder, op: Resize, x: Value) -> Value | Declined:
    if op.method != "nearest":
        return b.decline("the method interpolates")
    rows, columns = op.all_taps(x)
    return _take(b, _take(b, x, columns.low, 2), rows.low, 1)


def resize(
    x: Value,
    size: Sequence[int],
    *,
    method: Method = "bilinear",
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    """Give a quantized NHWC image the height and width `size`."""
    return Resize(size, method, align_corners, half_pixel_centers)(x)

"""Resizing along any axes, one axis after another."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, get_args

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, FLOAT64, INT32, Array, DType
from qnn.ir import Op, Shape, Size, Tensor, Value, define_op, dims
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.base import require_like
from qnn.op.support.checks import require
from qnn.resources import limits

Coordinates: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
]
Nearest: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_Convert: TypeAlias = Callable[[Any, DType], Any]

#: ONNX Runtime takes a position this near to a half for a tie.
_TIE = 1e-6
_ONE = 2.0**40
#: The memory that compiling takes at its peak, for one index, and for one index with a weight.
_BYTES_PER_SOURCE = 24
_BYTES_PER_TAP = 112


@attrs.frozen
class Resampling(Op):
    """Gives x the new `shape`. `coordinates`, named as in ONNX, places the result over x.

    `scales` has one entry per axis. Without it, each is the new size over the old.
    """

    shape: Shape = attrs.field(converter=dims.as_shape)
    coordinates: Coordinates = "half_pixel"
    scales: tuple[float | dims.Formula, ...] = ()

    def infer(self, x: Tensor) -> Tensor:
        known = get_args(Coordinates)
        require(self.coordinates in known, "coordinates", self.coordinates, ", ".join(known))
        require(x.rank == len(self.shape), "x", x, f"as many axes as the shape {self.shape}")
        fixed = (scale for scale in self.scales if not isinstance(scale, dims.Formula))
        usable = len(self.scales) in (0, x.rank) and all(0 < scale < math.inf for scale in fixed)
        require(usable, "scales", self.scales, "a positive number for each axis")
        filled = all(new == 0 for old, new in zip(x.shape, self.shape, strict=True) if old == 0)
        require(filled and x.channel_axis is None, "x", x, "one scale, and no empty axis to fill")
        return Tensor(self.shape, x.element)

    def changed_axes(self, shape: Shape) -> list[int]:
        """As in ONNX Runtime, none if the whole shape stays, whatever the scales are."""
        if tuple(shape) == self.shape:
            return []
        scales = self.scales or (1,) * len(shape)
        return [at for at, size in enumerate(shape) if (size, 1) != (self.shape[at], scales[at])]

    def scale(self, axis: int, old: int) -> float:
        scale = self.scales[axis] if self.scales else dims.static([self.shape[axis]])[0] / old
        assert not isinstance(scale, dims.Formula)
        return scale

    def _scale_as(self, axis: int, old: Size, dtype: DType, number: _Convert) -> Any:
        if not self.scales:
            return number(self.shape[axis], dtype) / number(old, dtype)
        if isinstance(scale := self.scales[axis], dims.Formula):
            # Primitives take only whole sizes, so the scale reaches them in fixed point.
            return number(dims.truncated(dims.formula("mul", "float64", scale, _ONE)), dtype) / _ONE
        return number(float(scale), dtype)

    def is_open(self, axis: int, shape: Shape) -> bool:
        return not dims.is_static((shape[axis], self.shape[axis]))

    def tap_count(self, axis: int, old: int) -> int:
        """How many elements along an axis of x each result reads."""
        return 1

    def check_cost(self, x: Value, axes: Sequence[int]) -> None:
        """Hold the resizing of `axes`, in that order, to the limits before anything is built."""
        subject, shape, tables, taps = f"the resizing of {x}", list(x.shape), 0, 0
        for axis in axes:
            old, new = x.shape[axis], self.shape[axis]
            if isinstance(old, int) and isinstance(new, int):
                count = self.tap_count(axis, old)
                taps += count
                tables += new * (_BYTES_PER_SOURCE if count == 1 else count * _BYTES_PER_TAP)
            shape[axis] = new
            elements = math.prod(size for size in shape if isinstance(size, int))
            limits.check("arena_bytes", elements * x.dtype.itemsize, f"a step of {subject}")
        limits.check("nodes", taps, f"{subject}, with one for each tap,")
        limits.check("arena_bytes", tables, f"the table of positions for {subject}")

    def positions(self, axis: int, old: int, dtype: DType) -> Array:
        """Where each element of the result lies along an axis of x."""
        index = np.arange(*dims.static([self.shape[axis]]), dtype=dtype)
        return np.asarray(self._place(index, axis, old, np.asarray, np.asarray))

    def open_positions(self, b: Builder, axis: int, old: Size, dtype: DType) -> Value:
        """The same for open sizes, as primitives."""
        index, number = b.iota(self.shape[axis], dtype), functools.partial(_number, b)
        positions: Value = self._place(index, axis, old, number, b.cast)
        return positions

    def _place(self, index: Any, axis: int, old: Size, number: _Convert, cast: _Convert) -> Any:
        """ONNX Runtime's steps and their precision, which decide the ties of a nearest resize."""
        new, dtype = self.shape[axis], index.dtype
        before, after = number(old, dtype), number(new, dtype)
        scale = self._scale_as(axis, old, dtype, number)
        if self.coordinates == "asymmetric":
            return index / scale
        if self.coordinates == "align_corners":
            return index * (before - 1) / number(dims.maximum(new - 1, 1), dtype)
        if self.coordinates == "half_pixel_symmetric":
            offset = before / 2 * (1 - after / (scale * before))
            index, scale, offset = (cast(each, FLOAT64) for each in (index, scale, offset))
            return cast(offset + (index + 0.5) / scale - 0.5, dtype)
        centers = (index + 0.5) / scale
        if self.coordinates == "tf_half_pixel_for_nn":
            return centers
        if self.coordinates == "pytorch_half_pixel":
            return (centers - 0.5) * number(dims.minimum(new - 1, 1), dtype)
        return centers - 0.5


def _number(b: Builder, size: Size | float, dtype: DType) -> Value:
    return b.const(size, dtype) if isinstance(size, float) else b.size(size, dtype)


@define_op("nn.resize_nearest")
@attrs.frozen
class ResizeNearest(Resampling):
    """Each element is the nearest one of x, which may have any type. Positions are float32.

    `ceil_if_shrinking` is `ceil` along the axes whose scale is under 1, and `floor` along others.
    """

    shares_parameters = True
    nearest: Nearest | Literal["ceil_if_shrinking"] = "round_prefer_floor"

    def infer(self, x: Tensor) -> Tensor:
        known = (*get_args(Nearest), "ceil_if_shrinking")
        require(self.nearest in known, "nearest", self.nearest, ", ".join(known))
        return super().infer(x)

    @property
    def rounding(self) -> tuple[float, Literal["floor", "ceil"]]:
        """What is added to a position, and which way it then goes."""
        side = {"round_prefer_floor": -1, "round_prefer_ceil": 1}.get(self.nearest, 0)
        shift = side * (0.5 + _TIE)
        return shift, "ceil" if self.nearest in ("ceil", "round_prefer_floor") else "floor"

    def sources(self, axis: int, old: int) -> Array:
        shift, mode = self.rounding
        shrinks = self.nearest == "ceil_if_shrinking" and self.scale(axis, old) < 1
        whole = np.ceil if mode == "ceil" or shrinks else np.floor
        positions = self.positions(axis, old, FLOAT32).astype(FLOAT64)
        return np.asarray(np.clip(whole(positions + shift), 0, old - 1), np.int32)

    def open_sources(self, b: Builder, axis: int, old: Size) -> Value:
        """The same for open sizes, as primitives."""
        shift, mode = self.rounding
        positions = b.cast(self.open_positions(b, axis, old, FLOAT32), FLOAT64)
        whole = b.round(positions + shift, mode)
        if self.nearest == "ceil_if_shrinking":
            scale = self._scale_as(axis, old, FLOAT32, functools.partial(_number, b))
            whole = b.select(b.lt(scale, 1), b.round(positions, "ceil"), whole)
        return _inside(b, whole, old)

    def reference(self, x: Array) -> Array:
        if 0 in self.shape:
            return np.zeros(dims.static(self.shape), x.dtype)
        for axis in self.changed_axes(x.shape):
            x = x.take(self.sources(axis, x.shape[axis]), axis)
        return x


@lowering(ResizeNearest)
def pick_nearest(b: Builder, op: ResizeNearest, x: Value) -> Value:
    if 0 in op.shape:
        return b.broadcast(b.const(0, x.dtype), op.shape)
    op.check_cost(x, axes := op.changed_axes(x.shape)[::-1])
    for axis in axes:
        if op.is_open(axis, x.shape):
            x = b.gather(x, op.open_sources(b, axis, x.shape[axis]), axis)
        else:
            x = b.gather(x, op.sources(axis, *dims.static([x.shape[axis]])), axis)
    return x


def _inside(b: Builder, whole: Value, size: Size) -> Value:
    return b.cast(b.clamp(whole, 0, b.size(size - 1, whole.dtype)), INT32)


@define_op("nn.resize")
@attrs.frozen
class Resize(Resampling):
    """Linear interpolation, or cubic if its coefficient `cubic` is given (commonly -0.75).

    `antialias` widens the filter when shrinking. Taps outside x repeat its edge, or take no part
    under `exclude_outside`.
    """

    cubic: float | None = None
    antialias: bool = False
    exclude_outside: bool = False

    def infer(self, x: Tensor) -> Tensor:
        require_like(x)
        return super().infer(x)

    def _weight(self, distance: Any, least: Callable[[Any, float], Any] = np.minimum) -> Any:
        near = least(distance, 1)
        if self.cubic is None:
            return 1 - near
        # Each piece is 0 where the other holds, since it is clamped to one of its roots.
        far = least(distance, 2) - near
        inner = (near - 1) * (((self.cubic + 2) * near - 1) * near - 1)
        return inner + self.cubic * far * (far - 1) * (far - 1)

    def _squeeze(self, axis: int, old: int) -> float:
        return min(max(self.scale(axis, old), 1 / old), 1) if self.antialias else 1

    def tap_count(self, axis: int, old: int) -> int:
        return 2 * math.ceil((1 if self.cubic is None else 2) / self._squeeze(axis, old))

    def taps(self, axis: int, shape: Shape) -> list[tuple[Array, Array]]:
        """For each tap along an axis: the indices it reads, and its weights, which broadcast."""
        (old,) = dims.static([shape[axis]])
        positions = self.positions(axis, old, FLOAT64)
        squeeze, reach = self._squeeze(axis, old), self.tap_count(axis, old) // 2
        indices = np.floor(positions) + np.arange(1 - reach, reach + 1)[:, None]
        weights = self._weight(np.abs(indices - positions) * squeeze)
        inside = np.clip(indices, 0, old - 1).astype(np.int32)
        if self.exclude_outside:
            weights = weights * (inside == indices)
        weights = (weights / weights.sum(0)).reshape(*weights.shape, *[1] * (len(shape) - axis - 1))
        return [tap for tap in zip(inside, weights, strict=True) if tap[1].any()]

    def open_taps(self, b: Builder, axis: int, x: Value) -> list[tuple[Value, Value]]:
        """The same for open sizes. A filter that widens with them has no fixed number of taps."""
        if self.antialias:
            dims.static((x.shape[axis], self.shape[axis]))
        positions = self.open_positions(b, axis, x.shape[axis], FLOAT64)
        reach, indices, weights = 1 if self.cubic is None else 2, [], []
        for offset in range(1 - reach, reach + 1):
            whole = b.round(positions, "floor") + offset
            indices.append(_inside(b, whole, x.shape[axis]))
            weight = self._weight(b.abs(whole - positions), b.min)
            inside = b.eq(b.cast(indices[-1], FLOAT64), whole)
            weights.append(b.select(inside, weight, 0) if self.exclude_outside else weight)
        total = functools.reduce(operator.add, weights)
        shape = (self.shape[axis], *[1] * (x.rank - axis - 1))
        weights = [b.reshape(b.cast(weight / total, x.dtype), shape) for weight in weights]
        return list(zip(indices, weights, strict=True))

    def reference(self, x: Array) -> Array:
        if 0 in self.shape:
            return np.zeros(dims.static(self.shape), x.dtype)
        for axis in self.changed_axes(x.shape):
            x = np.sum([x.take(at, axis) * weight for at, weight in self.taps(axis, x.shape)], 0)
        return x


@lowering(Resize)
def weigh_neighbours(b: Builder, op: Resize, x: Value) -> Value:
    if 0 in op.shape:
        return b.broadcast(b.const(0, x.dtype), op.shape)
    op.check_cost(x, axes := op.changed_axes(x.shape)[::-1])
    for axis in axes:
        taps = op.open_taps(b, axis, x) if op.is_open(axis, x.shape) else op.taps(axis, x.shape)
        terms = [b.gather(x, at, axis) * weight for at, weight in taps]
        x = functools.reduce(operator.add, terms)
    return x

"""Resizing along any axes, one axis after another."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, FLOAT64, INT32, Array, DType
from qnn.ir import Op, Shape, Size, Tensor, Value, define_op, dims
from qnn.op.builder import Builder
from qnn.op.checks import require
from qnn.op.lowering import lowering
from qnn.op.nn.base import require_like

Coordinates: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
]
Nearest: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@attrs.frozen
class Resampling(Op):
    """Gives x the new `shape`. `coordinates`, named as in ONNX, places the result over x.

    `scales` has one entry per axis. Without it, each is the new size over the old.
    """

    shape: Shape = attrs.field(converter=dims.as_shape)
    coordinates: Coordinates = "half_pixel"
    scales: tuple[float, ...] = ()

    def infer(self, x: Tensor) -> Tensor:
        known = get_args(Coordinates)
        require(self.coordinates in known, "coordinates", self.coordinates, ", ".join(known))
        require(x.rank == len(self.shape), "x", x, f"as many axes as the shape {self.shape}")
        usable = len(self.scales) in (0, x.rank) and all(0 < s < math.inf for s in self.scales)
        require(usable, "scales", self.scales, "a positive number for each axis")
        filled = all(0 not in (x.shape[at], self.shape[at]) for at in self.changed_axes(x.shape))
        require(filled and x.channel_axis is None, "x", x, "one scale, and no resized axis empty")
        return Tensor(self.shape, x.element)

    def changed_axes(self, shape: Shape) -> list[int]:
        scales = self.scales or (1,) * len(shape)
        return [at for at, size in enumerate(shape) if (size, 1) != (self.shape[at], scales[at])]

    def scale(self, axis: int, old: int) -> float:
        return self.scales[axis] if self.scales else dims.static([self.shape[axis]])[0] / old

    def is_open(self, axis: int, shape: Shape) -> bool:
        return not dims.is_static((shape[axis], self.shape[axis]))

    def positions(self, axis: int, old: int, dtype: DType) -> Array:
        """Where each element of the result lies along an axis of x."""
        index = np.arange(*dims.static([self.shape[axis]]), dtype=dtype)
        return np.asarray(self._place(index, axis, old, lambda size: size))

    def open_positions(self, b: Builder, axis: int, old: Size, dtype: DType) -> Value:
        """The same for open sizes, as primitives."""
        index = b.iota(self.shape[axis], dtype)
        positions: Value = self._place(index, axis, old, lambda size: b.size(size, dtype))
        return positions

    def _place(self, index: Any, axis: int, old: Size, number: Callable[[Size], Any]) -> Any:
        new = self.shape[axis]
        scale = self.scales[axis] if self.scales else number(new) / number(old)
        if self.coordinates == "asymmetric":
            return index / scale
        if self.coordinates == "align_corners":
            return index * number(old - 1) / number(dims.maximum(new - 1, 1))
        centers = (index + 0.5) / scale
        if self.coordinates == "tf_half_pixel_for_nn":
            return centers
        if self.coordinates == "pytorch_half_pixel":
            return (centers - 0.5) * number(dims.minimum(new - 1, 1))
        if self.coordinates == "half_pixel_symmetric":
            centers = (number(old) - number(new) / scale) / 2 + centers
        return centers - 0.5


@define_op("nn.resize_nearest")
@attrs.frozen
class ResizeNearest(Resampling):
    """Each element is the nearest one of x, which may have any type. Positions are float32."""

    shares_parameters = True
    nearest: Nearest = "round_prefer_floor"

    def infer(self, x: Tensor) -> Tensor:
        known = get_args(Nearest)
        require(self.nearest in known, "nearest", self.nearest, ", ".join(known))
        return super().infer(x)

    @property
    def rounding(self) -> tuple[float, Literal["floor", "ceil"]]:
        """What is added to a position, and which way it then goes."""
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(self.nearest, 0)
        return shift, "ceil" if self.nearest in ("ceil", "round_prefer_floor") else "floor"

    def sources(self, axis: int, old: int) -> Array:
        shift, mode = self.rounding
        whole = np.ceil if mode == "ceil" else np.floor
        positions = self.positions(axis, old, FLOAT32).astype(FLOAT64)
        return np.asarray(np.clip(whole(positions + shift), 0, old - 1), np.int32)

    def reference(self, x: Array) -> Array:
        for axis in self.changed_axes(x.shape):
            x = x.take(self.sources(axis, x.shape[axis]), axis)
        return x


@lowering(ResizeNearest)
def pick_nearest(b: Builder, op: ResizeNearest, x: Value) -> Value:
    for axis in reversed(op.changed_axes(x.shape)):
        if op.is_open(axis, x.shape):
            shift, mode = op.rounding
            positions = b.cast(op.open_positions(b, axis, x.shape[axis], FLOAT32), FLOAT64)
            x = b.gather(x, _inside(b, b.round(positions + shift, mode), x.shape[axis]), axis)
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

    def taps(self, axis: int, shape: Shape) -> list[tuple[Array, Array]]:
        """For each tap along an axis: the indices it reads, and its weights, which broadcast."""
        (old,) = dims.static([shape[axis]])
        positions = self.positions(axis, old, FLOAT64)
        squeeze = min(max(self.scale(axis, old), 1 / old), 1) if self.antialias else 1
        reach = math.ceil((1 if self.cubic is None else 2) / squeeze)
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
        for axis in self.changed_axes(x.shape):
            x = np.sum([x.take(at, axis) * weight for at, weight in self.taps(axis, x.shape)], 0)
        return x


@lowering(Resize)
def weigh_neighbours(b: Builder, op: Resize, x: Value) -> Value:
    for axis in reversed(op.changed_axes(x.shape)):
        taps = op.open_taps(b, axis, x) if op.is_open(axis, x.shape) else op.taps(axis, x.shape)
        terms = [b.gather(x, at, axis) * weight for at, weight in taps]
        x = functools.reduce(operator.add, terms)
    return x

"""Tensor types. Static scales and zero points live here, not in the ops."""

from __future__ import annotations

import operator
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qnn import dtypes
from qnn.dtypes import Array, DType
from qnn.errors import GraphError
from qnn.ir import dims
from qnn.ir.dims import Shape


def _parameter(name: str, given: ArrayLike, axis: int | None) -> Array:
    try:
        values = np.asarray(given)
    except ValueError:
        values = np.asarray(None)
    if values.dtype.kind not in "iuf" or values.ndim > 1 or values.size == 0:
        raise GraphError(f"QType: {name} is {given!r}; expected a number or a list of numbers")
    if axis is None and values.size > 1:
        raise GraphError(f"QType: {name} has {values.size} entries, so it needs an axis")
    return values.reshape(()) if axis is None else values


def _frozen(values: Array) -> Any:
    if values.ndim == 0:
        return values.item()
    values.flags.writeable = False
    return values


@attrs.frozen(init=False, eq=False, repr=False)
class QType:
    """How integers stand for real numbers: `real = scale * (integer - zero_point)`.

    With an `axis`, `scale` and `zero_point` may each hold one entry per index of that axis, and
    are then read-only arrays. Otherwise they are a Python float and a Python int.
    """

    dtype: DType
    scale: Any
    zero_point: Any
    axis: int | None

    def __init__(
        self, dtype: DTypeLike, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None
    ) -> None:
        storage = dtypes.as_dtype(dtype)
        if storage not in dtypes.QUANTIZED:
            names = ", ".join(d.name for d in dtypes.QUANTIZED)
            raise GraphError(f"QType: dtype is {storage}; expected one of {names}")
        if axis is not None and not isinstance(axis, int | np.integer):
            raise GraphError(f"QType: axis is {axis!r}; expected an integer or None")
        scales = _parameter("scale", scale, axis).astype(np.float64)
        usable = np.isfinite(scales) & (scales > 0)
        if not usable.all():
            raise GraphError(f"QType: scale is {scales[~usable][0]}; expected finite and positive")
        zeros = _parameter("zero_point", zero_point, axis)
        low, high = dtypes.int_range(storage)
        usable = (zeros >= low) & (zeros <= high) & (zeros == np.floor(zeros))
        if not usable.all():
            raise GraphError(
                f"QType: zero_point is {zeros[~usable][0]}; {storage} takes an integer "
                f"from {low} to {high}"
            )
        if scales.ndim and zeros.ndim and scales.size != zeros.size:
            raise GraphError(f"QType: {scales.size} scales, but {zeros.size} zero points")
        self.__attrs_init__(
            storage,
            _frozen(scales),
            _frozen(zeros.astype(np.int64)),
            None if axis is None else operator.index(axis),
        )

    @property
    def channels(self) -> int | None:
        """The number of entries along `axis`, or None if one serves the whole tensor."""
        sizes = [p.size for p in (self.scale, self.zero_point) if isinstance(p, np.ndarray)]
        return sizes[0] if sizes else None

    @property
    def real_range(self) -> tuple[float, float]:
        """The least and the greatest real number that the type holds, in any channel."""
        low, high = ((end - self.zero_point) * self.scale for end in dtypes.int_range(self.dtype))
        return float(np.min(low)), float(np.max(high))

    def scales(self, rank: int) -> Array:
        """The scales as float64, shaped to broadcast against a tensor of this rank."""
        return self._spread(np.asarray(self.scale, np.float64), rank)

    def zero_points(self, rank: int) -> Array:
        """The zero points as int64, shaped to broadcast against a tensor of this rank."""
        return self._spread(np.asarray(self.zero_point, np.int64), rank)

    def _spread(self, values: Array, rank: int) -> Array:
        if self.axis is None or values.ndim == 0:
            return values
        return values.reshape(-1, *[1] * (rank - 1 - self.axis % rank))

    def to_real(self, integers: ArrayLike) -> Array:
        """The real numbers, as float64, that `integers` stand for."""
        values = np.asarray(integers, np.int64)
        return np.asarray((values - self.zero_points(values.ndim)) * self.scales(values.ndim))

    def from_real(self, reals: ArrayLike) -> Array:
        """The nearest integers to `reals`, ties away from zero, saturated. NaN gives the least."""
        values = np.asarray(reals, np.float64)
        with np.errstate(over="ignore"):
            steps = dtypes.round_away_from_zero(values / self.scales(values.ndim))
        low, high = dtypes.int_range(self.dtype)
        clamped = np.fmin(np.fmax(steps + self.zero_points(values.ndim), low), high)
        return np.asarray(clamped).astype(self.dtype)

    def _key(self) -> tuple[object, ...]:
        if self.channels is None:
            return (self.dtype, self.scale, self.zero_point)
        scales, zeros = np.broadcast_arrays(self.scale, self.zero_point)
        return (self.dtype, scales.tobytes(), zeros.tobytes(), self.axis)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, QType) and self._key() == other._key())

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        def text(values: Any) -> str:
            if np.ndim(values) == 0:
                return f"{values:.9g}" if isinstance(values, float) else str(values)
            return f"[{values.min():.6g}..{values.max():.6g}]x{values.size}"

        axis = "" if self.axis is None else f", axis={self.axis}"
        return (
            f"QType({self.dtype}, scale={text(self.scale)}, "
            f"zero_point={text(self.zero_point)}{axis})"
        )


@attrs.frozen(init=False, repr=False)
class Tensor:
    """The type of a value: a shape, and a dtype or a `QType`."""

    shape: Shape
    dtype: DType
    qtype: QType | None

    def __init__(self, shape: Any, element: DTypeLike | QType) -> None:
        sizes = dims.as_shape(shape)
        if any(isinstance(size, int) and size < 0 for size in sizes):
            raise GraphError(f"the shape {sizes} has a negative size")
        if not isinstance(element, QType):
            self.__attrs_init__(sizes, dtypes.as_dtype(element), None)
            return
        if element.axis is not None:
            size = sizes[dims.normalize_axis(element.axis, len(sizes))]
            if element.channels is not None and not dims.may_equal(size, element.channels):
                raise GraphError(
                    f"the QType has {element.channels} entries, but axis {element.axis} "
                    f"of the shape {sizes} has {size}"
                )
        self.__attrs_init__(sizes, element.dtype, element)

    @property
    def element(self) -> DType | QType:
        """The `QType` if there is one, else the dtype."""
        return self.qtype or self.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def channel_axis(self) -> int | None:
        """The axis, counted from the front, along which the quantization parameters vary."""
        if self.qtype is None or self.qtype.axis is None or self.qtype.channels is None:
            return None
        return self.qtype.axis % self.rank

    def __repr__(self) -> str:
        text = f"{self.dtype}[{', '.join(map(str, self.shape))}]"
        if self.qtype is None:
            return text
        return f"{text}{{{repr(self.qtype).partition(', ')[2][:-1]}}}"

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


def _parameter(name: str, given: ArrayLike, axis: int | None, block: int | None) -> Array:
    try:
        values = np.asarray(given)
    except ValueError:
        values = np.asarray(None)
    if values.dtype.kind not in "iuf" or (values.ndim > 1 and not block) or values.size == 0:
        raise GraphError(f"QType: {name} is {given!r}; expected a number or a list of numbers")
    if axis is None and values.size > 1:
        raise GraphError(f"QType: {name} has {values.size} entries, so it needs an axis")
    return values.reshape(()) if axis is None else values


def _reals(name: str, values: Array, blocked: bool) -> Array:
    """Blocks are many, so theirs stay float32 if that loses nothing."""
    small = blocked and values.dtype.kind == "f" and values.itemsize <= 4
    values = values.astype(np.float32 if small else np.float64)
    # A block may spend its longer, negative half on its largest weight, or hold only zeros.
    usable = np.abs(values) <= np.finfo(np.float32).max if blocked else values > 0
    if not (usable := usable & np.isfinite(values)).all():
        expected = "a finite float32" if blocked else "finite and positive"
        raise GraphError(f"QType: {name} is {values[~usable][0]}; expected {expected}")
    return values


def _element(dtype: DTypeLike, bits: int | None) -> tuple[DType, int]:
    storage, width = dtypes.carrier(dtype)
    if storage not in dtypes.QUANTIZED:
        names = ", ".join([*(d.name for d in dtypes.QUANTIZED), *dtypes.NARROW])
        raise GraphError(f"QType: dtype is {storage}; expected one of {names}")
    if bits is None or bits == width:
        return storage, width
    if width != 8 or bits not in (2, 4):
        raise GraphError(f"QType: bits is {bits!r}; int8 and uint8 may have 4 or 2")
    return storage, int(bits)


def _name(dtype: DType, bits: int) -> str:
    return f"{'u' * (dtype.kind == 'u')}int{bits}"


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

    With a `block`, they have the tensor's rank, and each entry serves `block` consecutive elements
    along `axis`. Such a scale may be negative or zero, and a real `offset` may be added.
    """

    #: int8 or uint8 for the types of 4 and 2 bits.
    dtype: DType
    scale: Any
    zero_point: Any
    axis: int | None
    block: int | None
    offset: Any
    bits: int

    def __init__(
        self,
        dtype: DTypeLike,
        scale: ArrayLike,
        zero_point: ArrayLike = 0,
        axis: int | None = None,
        block: int | None = None,
        *,
        offset: ArrayLike | None = None,
        bits: int | None = None,
    ) -> None:
        storage, bits = _element(dtype, bits)
        if axis is not None and not isinstance(axis, int | np.integer):
            raise GraphError(f"QType: axis is {axis!r}; expected an integer or None")
        if block is not None and not (isinstance(block, int | np.integer) and block > 0):
            raise GraphError(f"QType: block is {block!r}; expected a positive integer or None")
        if block and axis is None:
            raise GraphError("QType: a block needs an axis")
        if offset is not None and not block:
            raise GraphError("QType: an offset needs a block")
        scales = _reals("scale", _parameter("scale", scale, axis, block), bool(block))
        zeros = _parameter("zero_point", zero_point, axis, block)
        low, high = dtypes.range_of_bits(storage, bits)
        usable = (zeros >= low) & (zeros <= high) & (zeros == np.floor(zeros))
        if not usable.all():
            raise GraphError(
                f"QType: zero_point is {zeros[~usable][0]}; {_name(storage, bits)} takes an "
                f"integer from {low} to {high}"
            )
        if offset is not None:
            offset = _reals("offset", _parameter("offset", offset, axis, block), True)
        if block:
            if not scales.ndim or {zeros.shape, np.asarray(offset).shape} - {(), scales.shape}:
                raise GraphError(
                    f"QType: the scales have the shape {scales.shape}; blocks take an array of "
                    "them, and a zero point or offset that is one number or has that shape"
                )
        elif scales.ndim and zeros.ndim and scales.size != zeros.size:
            raise GraphError(f"QType: {scales.size} scales, but {zeros.size} zero points")
        self.__attrs_init__(
            storage,
            _frozen(scales),
            _frozen(zeros.astype(storage if block else np.int64)),
            None if axis is None else operator.index(axis),
            None if block is None else operator.index(block),
            None if offset is None else _frozen(np.asarray(offset)),
            bits,
        )

    @property
    def name(self) -> str:
        """The name of the integer type, such as "int8" or "uint4"."""
        return _name(self.dtype, self.bits)

    @property
    def range(self) -> tuple[int, int]:
        """The least and the greatest integer."""
        return dtypes.range_of_bits(self.dtype, self.bits)

    @property
    def channels(self) -> int | None:
        """The number of scales or zero points, or None if one serves the whole tensor."""
        sizes = [p.size for p in (self.scale, self.zero_point) if isinstance(p, np.ndarray)]
        return sizes[0] if sizes else None

    @property
    def real_range(self) -> tuple[float, float]:
        """The least and the greatest real number that the type holds, in any channel."""
        zeros = np.asarray(self.zero_point, np.int64)
        ends = np.array([(end - zeros) * self.scale + self._offset for end in self.range])
        return float(ends.min()), float(ends.max())

    @property
    def _offset(self) -> Any:
        return 0.0 if self.offset is None else self.offset

    def scales(self, rank: int) -> Array:
        """The scales as float64, shaped to broadcast against a tensor of this rank."""
        return self._spread(np.asarray(self.scale, np.float64), rank)

    def zero_points(self, rank: int) -> Array:
        """The zero points as int64, shaped to broadcast against a tensor of this rank."""
        return self._spread(np.asarray(self.zero_point, np.int64), rank)

    def _spread(self, values: Array, rank: int) -> Array:
        if self.block:
            raise GraphError(f"{self} has blocks, which only quantize and dequantize ops take")
        if self.axis is None or values.ndim == 0:
            return values
        return values.reshape(-1, *[1] * (rank - 1 - self.axis % rank))

    def parameters(self, shape: Shape) -> tuple[Array, Array, Array]:
        """The scales, zero points and offsets, to broadcast against a tensor of this shape."""
        if self.axis is None or self.block is None:
            return self.scales(len(shape)), self.zero_points(len(shape)), np.zeros(())
        owners = np.arange(*dims.static([shape[self.axis]])) // self.block
        given = (self.scale, np.float64), (self.zero_point, np.int64), (self._offset, np.float64)
        scales, zeros, offsets = (
            np.asarray(np.take(each, owners, self.axis) if np.ndim(each) else each, dtype)
            for each, dtype in given
        )
        return scales, zeros, offsets

    def to_real(self, integers: ArrayLike) -> Array:
        """The real numbers, as float64, that `integers` stand for."""
        values = np.asarray(integers, np.int64)
        scales, zeros, offsets = self.parameters(values.shape)
        reals = np.asarray((values - zeros) * scales)
        return reals if self.offset is None else reals + offsets

    def steps(self, reals: ArrayLike) -> Array:
        """How many steps `reals` lie from the zero point. Under a scale of zero, none."""
        values = np.asarray(reals, np.float64)
        scales, _, offsets = self.parameters(values.shape)
        with np.errstate(all="ignore"):
            return np.where(scales == 0, 0, (values - offsets) / scales)

    def from_real(self, reals: ArrayLike) -> Array:
        """The nearest integers to `reals`, ties away from zero, saturated. NaN gives the least."""
        steps = dtypes.round_away_from_zero(self.steps(reals))
        low, high = self.range
        clamped = np.fmin(np.fmax(steps + self.parameters(steps.shape)[1], low), high)
        return np.asarray(clamped).astype(self.dtype)

    def _key(self) -> tuple[object, ...]:
        if self.channels is None:
            return (self.dtype, self.bits, self.scale, self.zero_point)
        arrays = np.broadcast_arrays(self.scale, self.zero_point, self._offset)
        entries = (each.astype(np.float64).tobytes() for each in arrays)
        return (self.dtype, self.bits, self.axis, self.block, arrays[0].shape, *entries)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, QType) and self._key() == other._key())

    def __hash__(self) -> int:
        return hash((self.dtype, self.block, self.scale.shape) if self.block else self._key())

    def __repr__(self) -> str:
        def text(values: Any) -> str:
            if np.ndim(values) == 0:
                return f"{values:.9g}" if isinstance(values, float) else str(values)
            return f"[{values.min():.6g}..{values.max():.6g}]x{values.size}"

        axis = "" if self.axis is None else f", axis={self.axis}"
        block = f", block={self.block}" if self.block else ""
        offset = "" if self.offset is None else f", offset={text(self.offset)}"
        return (
            f"QType({self.name}, scale={text(self.scale)}, "
            f"zero_point={text(self.zero_point)}{axis}{block}{offset})"
        )


@attrs.frozen(init=False, repr=False)
class Tensor:
    """The type of a value: a shape, and a dtype or a `QType`."""

    shape: Shape
    dtype: DType
    qtype: QType | None

    def __init__(self, shape: Any, element: DTypeLike | QType) -> None:
        sizes = dims.as_shape(shape)
        for size in sizes:
            if type(size) is int and size < 0:
                raise GraphError(f"the shape {sizes} has a negative size")
        if not isinstance(element, QType):
            self.__attrs_init__(sizes, dtypes.as_dtype(element), None)
            return
        if element.axis is not None:
            axis = dims.normalize_axis(element.axis, len(sizes))
            size = sizes[axis]
            if element.block:
                blocks = (size + element.block - 1) // element.block
                if element.scale.shape != (wanted := (*sizes[:axis], blocks, *sizes[axis + 1 :])):
                    raise GraphError(
                        f"the QType has scales of the shape {element.scale.shape}, but blocks of "
                        f"{element.block} along axis {element.axis} of {sizes} need {wanted}"
                    )
            elif element.channels is not None and not dims.may_equal(size, element.channels):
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
        element = self.qtype.name if self.qtype else dtypes.name_of(self.dtype)
        text = f"{element}[{', '.join(map(str, self.shape))}]"
        if self.qtype is None:
            return text
        return f"{text}{{{repr(self.qtype).partition(', ')[2][:-1]}}}"

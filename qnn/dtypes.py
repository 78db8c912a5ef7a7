"""Element types, their ranges, and rounding."""

import functools
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from qnn.errors import GraphError

__all__ = ["qmax", "qmin", "round_away_from_zero"]

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype("bool")
INT8: DType = np.dtype("int8")
UINT8: DType = np.dtype("uint8")
INT16: DType = np.dtype("int16")
UINT16: DType = np.dtype("uint16")
INT32: DType = np.dtype("int32")
UINT32: DType = np.dtype("uint32")
INT64: DType = np.dtype("int64")
UINT64: DType = np.dtype("uint64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

QUANTIZED = (INT8, UINT8, INT16, UINT16, INT32, UINT32)
SUPPORTED = (BOOL, *QUANTIZED, INT64, UINT64, FLOAT32, FLOAT64)
#: float16 is storage: it is moved, selected and cast, but nothing is computed in it.
STORED = (*SUPPORTED, FLOAT16)
_STORED_BY_ID = {id(each): each for each in STORED}

#: Types of less than a byte, which only a QType can have: the dtype of their arrays, and the bits.
NARROW = {f"{byte.name[:-1]}{bits}": (byte, bits) for bits in (4, 2) for byte in (INT8, UINT8)}


def as_dtype(dtype: DTypeLike) -> DType:
    """Return `dtype` as one of the NumPy dtypes that a tensor may have."""
    if id(dtype) in _STORED_BY_ID:  # as nearly all are: every new node asks
        return _STORED_BY_ID[id(dtype)]
    try:
        found: DType | None = None if dtype is None else np.dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError):
        found = None
    if found is None or found not in STORED:
        names = ", ".join(d.name for d in STORED)
        raise GraphError(f"dtype {dtype if found is None else found} is not one of {names}")
    return STORED[STORED.index(found)]


@functools.cache
def name_of(dtype: DType) -> str:
    """NumPy works it out afresh each time, which is slow."""
    return str(dtype)


def carrier(dtype: DTypeLike) -> tuple[DType, int]:
    """Return the dtype of arrays that hold `dtype`, which may be narrow, and its bits."""
    if isinstance(dtype, str) and dtype in NARROW:
        return NARROW[dtype]
    found = as_dtype(dtype)
    return found, 8 * found.itemsize


def range_of_bits(dtype: DType, bits: int) -> tuple[int, int]:
    """Return the least and the greatest integer of so many bits, signed as `dtype` is."""
    if dtype.kind not in "iu":
        raise GraphError(f"{dtype} has no integer range; expected an integer dtype")
    return (0, 2**bits - 1) if dtype.kind == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


_RANGES_BY_ID = {id(x): range_of_bits(x, 8 * x.itemsize) for x in STORED if x.kind in "iu"}


def int_range(dtype: DTypeLike) -> tuple[int, int]:
    """Return the least and the greatest value of an integer dtype."""
    return _RANGES_BY_ID.get(id(dtype)) or range_of_bits(*carrier(dtype))


def qmin(dtype: DTypeLike) -> int:
    """Return the least value of an integer dtype."""
    return int_range(dtype)[0]


def qmax(dtype: DTypeLike) -> int:
    """Return the greatest value of an integer dtype."""
    return int_range(dtype)[1]


def packed(integers: Array, bits: int) -> Array:
    """The int8 or uint8 of the last axis in `bits` each, the lowest first, filled up to a byte."""
    count = 8 // bits
    whole = np.pad(
        integers.view(UINT8), [*[(0, 0)] * (integers.ndim - 1), (0, -integers.shape[-1] % count)]
    )
    fields = ((whole[..., at::count] & (2**bits - 1)) << at * bits for at in range(count))
    return np.asarray(functools.reduce(np.bitwise_or, fields))


def unpacked(data: Array, bits: int, dtype: DType = UINT8) -> Array:
    """The numbers in the bytes of the last axis, the lowest bits first, as uint8 or int8."""
    fields = np.empty((*data.shape[:-1], data.shape[-1] * (8 // bits)), dtype)
    for at, shift in enumerate(range(8 - bits, -1, -bits)):
        fields[..., at :: 8 // bits] = (data * np.uint8(1 << shift)).view(dtype) >> (8 - bits)
    return fields


def round_away_from_zero(array: ArrayLike) -> Array:
    """Round to the nearest whole number, ties away from zero, keeping the dtype."""
    values = np.asarray(array)
    if values.dtype.kind != "f":
        return np.array(values)
    # Adding one half would itself round: 0.49999997 must give 0.
    whole = np.trunc(values)
    with np.errstate(invalid="ignore"):
        reaches_half = np.abs(values - whole) >= 0.5
    return np.asarray(np.where(reaches_half, whole + np.sign(values), whole))

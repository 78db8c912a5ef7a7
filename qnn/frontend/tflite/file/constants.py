"""The ways in which a file stores a constant: plain, narrow, sparse, or scaled block by block."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT32, INT8, UINT8, Array, DType
from qnn.errors import ModelError
from qnn.ir import QType
from qnn.ir.ownership import adopt
from qnn.resources import limits

#: The schema's types that qnn has, by the schema's names.
DTYPES = {dtype.name.upper(): dtype for dtype in dtypes.SUPPORTED}
#: Types that qnn lacks, each with the dtype that holds its values.
WIDENED = {"FLOAT16": FLOAT32, "BFLOAT16": FLOAT32, "INT4": INT8, "UINT4": UINT8, "INT2": INT8}
PACKED_BITS = {"INT4": 4, "UINT4": 4, "INT2": 2}


def decode(stored: memoryview, type_name: str, shape: tuple[int, ...]) -> Array:
    """The numbers in a buffer. Plain ones are a view of the file."""
    count, dtype = math.prod(shape), (DTYPES | WIDENED)[type_name]
    bits = PACKED_BITS.get(type_name)
    layout = np.dtype(
        "u1" if bits else {"BFLOAT16": "u2", "BOOL": "u1"}.get(type_name, type_name.lower())
    )
    entries = (count * bits + 7) // 8 if bits else count
    if len(stored) < entries * layout.itemsize:
        raise ModelError(
            f"its buffer has {len(stored)} bytes; {type_name} of shape {shape} needs "
            f"{entries * layout.itemsize}"
        )
    flat = np.frombuffer(stored, layout.newbyteorder("<"), entries)
    if bits:
        flat = dtypes.unpacked(flat, bits, dtype)[:count]
    elif type_name == "BFLOAT16":
        flat = (flat.astype(np.uint32) << 16).view(FLOAT32)
    return adopt(np.require(flat, dtype, "A").reshape(shape))


@attrs.frozen
class Sparsity:
    """Which elements a sparse constant stores, as a tree with one level for each axis in `order`.

    Axes past the tensor's own run within a block, along the axes that `blocked` lists. A level is
    a size if it is full. Otherwise it has the bounds of each parent's run of indices, and those.
    """

    order: Sequence[int]
    blocked: Sequence[int]
    levels: Sequence[int | tuple[Array, Array]]

    def decode(self, stored: memoryview, type_name: str, shape: tuple[int, ...]) -> Array:
        """The whole tensor, with zeros where nothing is stored."""
        dtype: DType = (DTYPES | WIDENED)[type_name]
        limits.check("file_bytes", math.prod(shape) * dtype.itemsize, "a sparse tensor")
        sizes, strides = self._axes(shape)
        places = np.zeros(1, np.int64)
        for axis, level in zip(self.order, self.levels, strict=True):
            if isinstance(level, int):
                _require(level == sizes[axis], "a full axis has another size than the tensor")
                limits.check("file_bytes", 8 * len(places) * level, "a sparse tensor's index")
                places = (places[:, None] + np.arange(level) * strides[axis]).ravel()
                continue
            bounds, indices = level
            runs = np.diff(bounds)
            whole = len(runs) == len(places) and runs.sum() == len(indices) and (runs >= 0).all()
            _require(whole, "its segments do not add up")
            _require(((indices >= 0) & (indices < sizes[axis])).all(), "an index is out of range")
            places = np.repeat(places, runs) + indices * strides[axis]
        dense = np.zeros(math.prod(shape), dtype)
        dense[places] = decode(stored, type_name, places.shape)
        return adopt(dense.reshape(shape))

    def _axes(self, shape: tuple[int, ...]) -> tuple[list[int], list[int]]:
        """The size and the stride of each axis, those within a block included."""
        rank, count = len(shape), len(shape) + len(self.blocked)
        usable = sorted(self.order) == list(range(count)) and len(self.levels) == count
        _require(usable and set(self.blocked) <= set(range(rank)), "its axes are inconsistent")
        sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
        for inner, axis in enumerate(self.blocked, rank):
            side = self.levels[self.order.index(inner)]
            if not isinstance(side, int) or side < 1 or sizes[axis] % side:
                raise ModelError(f"it is sparse, but its blocks do not divide axis {axis}")
            sizes.append(side)
            strides.append(strides[axis])
            sizes[axis], strides[axis] = sizes[axis] // side, strides[axis] * side
        return sizes, strides


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ModelError(f"it is sparse, but {problem}")


def blocked_type(
    integers: Array,
    bits: int | None,
    scales: Array,
    zero_points: Array | None,
    block: Sequence[int],
) -> QType:
    """The type of a tensor with parameters for each block. The last ones may be short."""
    shape, block = integers.shape, tuple(block)
    if len(block) != len(shape) or min(block, default=0) < 1:
        raise ModelError(f"its blocks are {block}; expected a positive size for each of {shape}")
    grid = [-(-size // side) for size, side in zip(shape, block, strict=True)]

    def spread(parameters: Array, role: str) -> Array:
        if parameters.size not in (1, math.prod(grid)) or not np.isfinite(parameters).all():
            raise ModelError(
                f"it has {parameters.size} {role} for blocks of {block}; expected a finite one "
                f"for each block of the shape {shape}"
            )
        parameters = np.resize(parameters, grid)
        # A type's blocks lie along one axis, so along the others each index gets its own entry.
        for axis, side in enumerate(block[:-1]):
            parameters = parameters.take(np.arange(shape[axis]) // side, axis)
        return parameters

    zeros = 0 if zero_points is None else spread(zero_points, "zero points")
    return QType(integers.dtype, spread(scales, "scales"), zeros, -1, block[-1], bits=bits)

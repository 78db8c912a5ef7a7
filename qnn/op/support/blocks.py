"""The weights of the blocked primitives: a matrix (out, in) with a scale for each block of a row.

They are an attr and no operand, so that no pass reads, folds or copies them.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT16, FLOAT32, INT8, UINT8, UINT16, Array, DType
from qnn.errors import GraphError
from qnn.ir import QType
from qnn.op.support.checks import require

#: A row is padded to whole runs of this many weights. A block is half a run, or whole runs.
RUN = 32


@attrs.frozen
class Encoding:
    """All that a kernel needs to know of a matrix, but for its shape."""

    #: int8 or uint8 for integers. Else float32, float16, or uint16 for the bits of bfloat16.
    dtype: DType
    bits: int
    #: How many weights share a scale, and how many share the float that it is a multiple of.
    block: int
    span: int
    #: The fields that the matrix has besides its values, with their dtypes.
    factors: tuple[tuple[str, DType], ...]

    @property
    def is_float(self) -> bool:
        return self.bits > 8

    @property
    def period(self) -> int:
        """The weights after which the pattern of runs and spans repeats."""
        return max(self.span, RUN)

    def padded(self, columns: int) -> int:
        return -(-columns // self.period) * self.period

    def has(self, field: str) -> bool:
        return field in dict(self.factors)

    def served(self, field: str) -> int:
        """How many weights one entry of a field serves."""
        return self.span if field in ("scale", "offset") else self.block

    def __str__(self) -> str:
        if self.is_float:
            return "bfloat16" if self.dtype == UINT16 else self.dtype.name
        return f"{self.dtype.name[:-1]}{self.bits}/{self.block}"


_FACTORS = {
    "scale": (FLOAT16, FLOAT32),
    "offset": (FLOAT16, FLOAT32),
    "scale_multiple": (INT8, UINT8),
    "offset_multiple": (INT8, UINT8),
    "zero_point": (INT8,),
}


class _Identified:
    """Compared by digest, so that equal nodes merge and equal weights are packed once."""

    shape: tuple[int, int]
    digest: str
    encoding: Encoding

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identified) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.shape)

    def __repr__(self) -> str:
        return f"{self.encoding}{list(self.shape)}"


@attrs.frozen(eq=False, repr=False, slots=False)
class Blocks(_Identified):
    """A weight is (value - zero_point) * (scale * scale_multiple) + offset * offset_multiple.

    Each step rounds to float32, and a field that is None drops out. Multiples and zero points have
    an entry for each block. With multiples, a scale or an offset serves several blocks.
    Values without a scale are floats.
    """

    values: Array
    bits: int = 0
    block: int = RUN
    scale: Array | None = None
    offset: Array | None = None
    scale_multiple: Array | None = None
    offset_multiple: Array | None = None
    zero_point: Array | None = None

    def __attrs_post_init__(self) -> None:
        values, block = self.values, self.block
        require(values.ndim == 2 and values.size, "the matrix's shape", values.shape, "two sizes")
        if self.scale is None:
            floats = values.dtype in (FLOAT32, FLOAT16, UINT16) and not self.factors
            require(floats and block == RUN, "a matrix without scales", values.dtype, "floats")
            return
        most = 8 if values.dtype == INT8 else 7 if values.dtype == UINT8 else 0
        require(2 <= self.bits <= most, "bits", self.bits, "2 to 8 of int8, or 2 to 7 of uint8")
        low, high = dtypes.range_of_bits(values.dtype, self.bits)
        if values.min() < low or values.max() > high:
            raise GraphError(f"the matrix holds integers that do not fit {self.bits} bits")
        for name, array in self.factors.items():
            usable = array.dtype in _FACTORS[name] and array.ndim == 2 and array.size
            require(usable, name, array.dtype, f"a matrix of {_FACTORS[name][0]} or the like")
        encoding = self.encoding
        for role, size in (("block", block), ("the span of a scale", encoding.span)):
            require(size > 0 and (size == 16 or size % RUN == 0), role, size, "16, 32, 64, 96, ...")
        for name, array in self.factors.items():
            wanted = (len(values), -(-values.shape[1] // encoding.served(name)))
            require(array.shape == wanted, f"the shape of {name}", array.shape, str(wanted))
        if self.offset_multiple is not None and self.offset is None:
            raise GraphError("the matrix has multiples of an offset, but no offset")

    @staticmethod
    def of(integers: Array, qtype: QType, x_block: int = RUN) -> Blocks:
        """From a constant whose type `fits_blocks`."""
        rows, columns = integers.shape
        given = qtype.block or columns
        run = max(x_block, RUN)
        block = -(-columns // run) * run if given >= columns else given
        block = block if block % RUN == 0 else RUN // 2

        def by_block(parameter: Any) -> Array:
            entries = np.asarray(parameter)
            entries = entries if entries.ndim == 2 else entries.reshape(-1, 1)
            whole = np.broadcast_to(entries, (rows, -(-columns // given)))
            return whole[:, np.arange(0, columns, block) // given]

        zeros = by_block(qtype.zero_point).astype(np.int16)
        if integers.dtype == UINT8 and (zeros.any() or qtype.bits == 8):
            half = 2 ** (qtype.bits - 1)
            integers, zeros = (integers - np.uint8(half)).view(INT8), zeros - half
        return Blocks(
            integers,
            qtype.bits,
            block,
            narrowest(by_block(qtype.scale).astype(FLOAT32)),
            None if qtype.offset is None else narrowest(by_block(qtype.offset).astype(FLOAT32)),
            zero_point=zeros.astype(INT8) if zeros.any() else None,
        )

    @property
    def factors(self) -> dict[str, Array]:
        return {name: each for name in _FACTORS if (each := getattr(self, name)) is not None}

    @property
    def shape(self) -> tuple[int, int]:  # type: ignore[override]
        return self.values.shape[0], self.values.shape[1]

    @functools.cached_property
    def encoding(self) -> Encoding:  # type: ignore[override]
        dtype, span = self.values.dtype, self.block
        if self.scale is not None and self.scale_multiple is not None:
            span *= self.scale_multiple.shape[1] // self.scale.shape[1]
        factors = tuple((name, array.dtype) for name, array in self.factors.items())
        return Encoding(
            dtype, self.bits if factors else 8 * dtype.itemsize, self.block, span, factors
        )

    @functools.cached_property
    def digest(self) -> str:  # type: ignore[override]
        digest = hashlib.sha256(repr((self.shape, self.encoding)).encode())
        for array in (self.values, *self.factors.values()):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def __getstate__(self) -> dict[str, object]:
        # Without what is cached, since equal graphs must pickle alike.
        return attrs.asdict(self, recurse=False)

    def rows(self, indices: Array) -> Blocks:
        picked: dict[str, Any] = {name: array[indices] for name, array in self.factors.items()}
        return attrs.evolve(self, values=self.values[indices], **picked)

    def padded(self) -> Blocks:
        """With rows of whole periods."""
        encoding, columns = self.encoding, self.shape[1]
        if (width := encoding.padded(columns)) == columns:
            return self

        def longer(array: Array, size: int) -> Array:
            return np.pad(array, [(0, 0), (0, size - array.shape[1])])

        factors: dict[str, Any] = {
            name: longer(array, width // encoding.served(name))
            for name, array in self.factors.items()
        }
        return attrs.evolve(self, values=longer(self.values, width), **factors)

    def by_block(self, name: str) -> Array:
        """The float32 scale, offset or zero point of each block of a padded matrix."""
        found = self.factors[name].astype(FLOAT32)
        found = found.repeat(self.encoding.served(name) // self.block, 1)
        return np.asarray(found * self.factors.get(f"{name}_multiple", np.float32(1)))

    def real(self) -> Array:
        """The weights of a padded matrix, as float32."""
        if self.values.dtype == UINT16:
            return np.asarray(self.values.astype(np.uint32) << 16).view(FLOAT32)
        blocks = self.values.astype(FLOAT32).reshape(len(self.values), -1, self.block)
        for name, step in (("zero_point", np.subtract), ("scale", np.multiply), ("offset", np.add)):
            if name in self.factors:
                step(blocks, self.by_block(name)[..., None], out=blocks)
        return blocks.reshape(self.shape)


@attrs.frozen(eq=False, repr=False, slots=False)
class LazyBlocks(_Identified):
    """A matrix too large to hold. `rows` makes the rows at some indices, which are not kept."""

    shape: tuple[int, int]
    #: Differs for matrices whose contents may differ.
    digest: str
    rows: Callable[[Array], Blocks]

    @functools.cached_property
    def encoding(self) -> Encoding:  # type: ignore[override]
        return self.rows(np.arange(1)).encoding

    def __reduce__(self) -> tuple[object, ...]:
        # A graph is pickled to fingerprint it, and that must not read the weights.
        return LazyBlocks, (self.shape, self.digest, _lost)


def _lost(indices: Array) -> Blocks:
    raise GraphError("weights that are read from a file do not survive pickling")


def fits_blocks(shape: tuple[int, ...], qtype: QType) -> bool:
    """Whether `Blocks.of` takes a matrix of this shape and type."""
    if len(shape) != 2 or not math.prod(shape) or qtype.bits > 8:
        return False
    if qtype.block is None:
        return qtype.channels is None or qtype.axis in (0, -2)
    return qtype.axis in (1, -1) and (qtype.block % (RUN // 2) == 0 or qtype.block >= shape[1])


def narrowest(reals: Array) -> Array:
    """As float16, if that holds them all."""
    with np.errstate(over="ignore"):
        halves = reals.astype(FLOAT16)
    return halves if (halves == reals).all() else reals

"""GGUF's block types, taken apart into integers, scales and offsets.

Each function takes an array whose last axis holds the bytes of one stored block.
"""

from collections.abc import Callable

import attrs
import numpy as np

from qnn.dtypes import Array

#: The bytes of an element of each float type.
FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


@attrs.frozen
class Factors:
    """A float16 for each stored block. A K type multiplies it by an integer for each sub-block."""

    unit: Array
    multiples: Array | None = None

    def real(self) -> Array:
        """As float32, which holds the products exactly."""
        unit = self.unit.astype(np.float32)
        if self.multiples is None:
            return unit
        return np.asarray(unit.repeat(self.multiples.shape[1] // unit.shape[1], 1) * self.multiples)


@attrs.frozen
class BlockType:
    """A weight is scale * integer + offset."""

    bits: int
    signed: bool
    #: The weights that share a scale.
    block: int
    #: The weights and the bytes of a stored block.
    length: int
    size: int
    _integers: Callable[[Array], Array]
    #: Where the float16 of the scale lies. That of an offset follows it.
    _unit_at: int
    #: The multiples of the scale, then any of the offset.
    _multiples: Callable[[Array], tuple[Array, ...]] | None = None

    def integers(self, rows: Array) -> Array:
        """One int8 or uint8 for each weight, from the bytes of whole rows."""
        found = self._integers(self._blocks(rows)).reshape(len(rows), -1)
        return found.view(np.int8) if self.signed else found

    def factors(self, rows: Array) -> tuple[Factors, Factors | None]:
        """The scales, and the offsets that every unsigned type has."""
        blocks = self._blocks(rows)
        halves = np.ascontiguousarray(blocks[..., self._unit_at :][..., : 2 if self.signed else 4])
        units = halves.view("<f2")
        if self._multiples is None:
            return Factors(units[..., 0]), None if self.signed else Factors(units[..., 1])
        multiples = [each.reshape(len(rows), -1) for each in self._multiples(blocks)]
        scale = Factors(units[..., 0], multiples[0])
        return scale, None if self.signed else Factors(-units[..., 1], multiples[1])

    def real(self, rows: Array) -> Array:
        """The weights as float32."""
        scale, offset = self.factors(rows)
        blocks = self.integers(rows).reshape(len(rows), -1, self.block) * scale.real()[..., None]
        if offset is not None:
            blocks += offset.real()[..., None]
        return np.asarray(blocks.reshape(len(rows), -1))

    def _blocks(self, rows: Array) -> Array:
        return rows.reshape(len(rows), -1, self.size)


def _fields(data: Array, bits: int, run: int) -> Array:
    """Split each `run` bytes into all of their lowest fields, then all of the next, and so on."""
    runs = np.ascontiguousarray(data).reshape(*data.shape[:-1], -1, run)
    # Whole words at a time, since NumPy is slow over a short last axis.
    words = runs.view(f"<u{min(run, 8)}")
    mask = int.from_bytes(bytes([2**bits - 1]) * words.itemsize)
    fields = np.stack([(words >> shift) & mask for shift in range(0, 8, bits)], axis=-2)
    return fields.view(np.uint8).reshape(*data.shape[:-1], -1)


def _five_bits(data: Array) -> Array:
    high = np.unpackbits(data[..., :4], axis=-1, bitorder="little")
    return np.asarray(_fields(data[..., 4:], 4, 16) | high * 16)


def _q3_k(data: Array) -> Array:
    return np.asarray((_fields(data[..., 32:96], 2, 32) | _fields(data[..., :32], 1, 32) * 4) - 4)


def _q5_k(data: Array) -> Array:
    return np.asarray(_fields(data[..., 48:], 4, 32) | _fields(data[..., 16:48], 1, 32) * 16)


def _q6_k(data: Array) -> Array:
    low, high = _fields(data[..., :128], 4, 64), _fields(data[..., 128:192], 2, 32)
    return np.asarray((low | high * 16) - 32)


def _q2_k_multiples(data: Array) -> tuple[Array, ...]:
    return data[..., :16] & 15, data[..., :16] >> 4


def _q3_k_multiples(data: Array) -> tuple[Array, ...]:
    biased = _fields(data[..., 96:104], 4, 8) | _fields(data[..., 104:108], 2, 4) * 16
    return ((biased - 32).view(np.int8),)


def _six_bit_multiples(data: Array) -> tuple[Array, ...]:
    """The first four of each kind have a byte each, whose top bits belong to the last four."""
    nibbles = data[..., 12:16]
    return tuple(
        np.concatenate([first & 63, low | (first >> 6) * 16], axis=-1)
        for first, low in ((data[..., 4:8], nibbles & 15), (data[..., 8:12], nibbles >> 4))
    )


def _q6_k_multiples(data: Array) -> tuple[Array, ...]:
    return (data[..., 192:208].copy().view(np.int8),)


BLOCK_TYPES = {
    "Q4_0": BlockType(4, True, 32, 32, 18, lambda b: _fields(b[..., 2:], 4, 16) - 8, 0),
    "Q4_1": BlockType(4, False, 32, 32, 20, lambda b: _fields(b[..., 4:], 4, 16), 0),
    "Q5_0": BlockType(5, True, 32, 32, 22, lambda b: _five_bits(b[..., 2:]) - 16, 0),
    "Q5_1": BlockType(5, False, 32, 32, 24, lambda b: _five_bits(b[..., 4:]), 0),
    "Q8_0": BlockType(8, True, 32, 32, 34, lambda b: b[..., 2:].copy(), 0),
    "Q2_K": BlockType(
        2, False, 16, 256, 84, lambda b: _fields(b[..., 16:80], 2, 32), 80, _q2_k_multiples
    ),
    "Q3_K": BlockType(3, True, 16, 256, 110, _q3_k, 108, _q3_k_multiples),
    "Q4_K": BlockType(
        4, False, 32, 256, 144, lambda b: _fields(b[..., 16:], 4, 32), 0, _six_bit_multiples
    ),
    "Q5_K": BlockType(5, False, 32, 256, 176, _q5_k, 0, _six_bit_multiples),
    "Q6_K": BlockType(6, True, 16, 256, 210, _q6_k, 208, _q6_k_multiples),
}


def real_rows(kind: str, rows: Array) -> Array:
    """The float32 numbers that the bytes of whole rows stand for."""
    if kind == "BF16":
        return np.asarray(rows.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if kind in FLOAT_BYTES:
        return rows.view(f"<f{FLOAT_BYTES[kind]}").astype(np.float32)
    return BLOCK_TYPES[kind].real(rows)

"""Lays integers and scales out as the bytes of GGUF's block types."""

import attrs
import numpy as np

from qnn.dtypes import Array


@attrs.frozen
class Blocks:
    """The scales of a matrix. Each array has a row for each of its rows."""

    #: A float16 for each stored block.
    unit: Array
    #: A K type has an integer for each sub-block, whose scale is that many units.
    multiples: Array | None = None
    #: In the same way, what Q4_K subtracts from a sub-block.
    minimum_unit: Array | None = None
    minimum_multiples: Array | None = None


def encode(kind: str, integers: Array, blocks: Blocks) -> Array:
    """The bytes of each row."""
    count = blocks.unit.size

    def as_bytes(values: Array | None, dtype: str) -> Array:
        return np.ascontiguousarray(values, dtype).view(np.uint8).reshape(count, -1)

    unit, q = as_bytes(blocks.unit, "<f2"), as_bytes(integers, "i1")
    match kind:
        case "Q8_0":
            parts = [unit, q]
        case "Q4_0":
            parts = [unit, _packed(q + 8, 4, 16)]
        case "Q5_0":
            high = np.packbits((q + 16) >> 4, axis=1, bitorder="little")
            parts = [unit, high, _packed((q + 16) & 15, 4, 16)]
        case "Q6_K":
            low, high = _packed((q + 32) & 15, 4, 64), _packed((q + 32) >> 4, 2, 32)
            parts = [low, high, as_bytes(blocks.multiples, "i1"), unit]
        case "Q4_K":
            both = [as_bytes(each, "u1") for each in (blocks.multiples, blocks.minimum_multiples)]
            firsts = [each[:, :4] | (each[:, 4:] >> 4) << 6 for each in both]
            nibbles = both[0][:, 4:] & 15 | both[1][:, 4:] << 4
            parts = [
                unit,
                as_bytes(blocks.minimum_unit, "<f2"),
                *firsts,
                nibbles,
                _packed(q, 4, 32),
            ]
    return np.concatenate(parts, axis=1).reshape(len(integers), -1)


def _packed(fields: Array, bits: int, run: int) -> Array:
    """Put the first `run` fields in the lowest bits of as many bytes, the next above, and so on."""
    runs = fields.reshape(len(fields), -1, 8 // bits, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.asarray(np.bitwise_or.reduce(runs << shifts, axis=2).reshape(len(fields), -1))

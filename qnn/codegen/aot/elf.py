"""Reads the symbols of a little-endian ELF object, which llvmlite cannot list."""

import struct
from typing import NamedTuple

_SYMBOL_TABLE = 2


class Symbol(NamedTuple):
    size: int
    defined: bool


def symbols(code: bytes) -> dict[str, Symbol]:
    """Empty for an object of another format."""
    if code[:4] != b"\x7fELF" or code[5] != 1:
        return {}
    wide = code[4] == 2
    start, step, count = struct.unpack_from("<40xQ10xHH" if wide else "<32xI10xHH", code)
    # Each section's type, offset, size, and the section with its names.
    layout = "<4xI16xQQI" if wide else "<4xI8xIII"
    sections = [struct.unpack_from(layout, code, start + index * step) for index in range(count)]
    _, offset, size, link = next(each for each in sections if each[0] == _SYMBOL_TABLE)
    found = {}
    for entry in struct.iter_unpack("<I2xH8xQ" if wide else "<I4xI2xH", code[offset:][:size]):
        at = sections[link][1] + entry[0]
        length, section = (entry[2], entry[1]) if wide else entry[1:]
        found[code[at : code.index(0, at)].decode()] = Symbol(length, section != 0)
    return found

"""Writes a GGUF file tensor by tensor, so that no more than one is in memory."""

import math
import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from qnn import files
from qnn.dtypes import Array

_VERSION = 3
_ALIGNMENT = 32


def write_gguf(
    path: files.PathLike,
    metadata: Mapping[str, Any],
    listing: Mapping[str, tuple[str, tuple[int, ...]]],
    contents: Iterable[tuple[str, Array]],
) -> None:
    """`listing` has each tensor's type and shape. `contents` gives their bytes, in any order."""
    entries = {key: value for key, value in metadata.items() if key != "general.alignment"}
    header = [struct.pack("<4sIQQ", b"GGUF", _VERSION, len(listing), len(entries))]
    header += [_string(key) + _value(value) for key, value in entries.items()]
    offsets, size = {}, 0
    for name, (kind, shape) in listing.items():
        code = GGMLQuantizationType[kind]
        layout = f"<I{len(shape)}QIQ"
        header.append(_string(name) + struct.pack(layout, len(shape), *shape[::-1], code, size))
        length, stored = GGML_QUANT_SIZES[code]
        offsets[name], size = size, _aligned(size + math.prod(shape) // length * stored)
    with files.replacing(path) as file:
        base = _aligned(file.write(b"".join(header)))
        file.seek(base + size - 1)
        file.write(b"\0")
        for name, data in contents:
            file.seek(base + offsets.pop(name))
            file.write(np.ascontiguousarray(data).data)
        assert not offsets, offsets


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data


def _value(value: str | list[str] | Array | np.generic) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", GGUFValueType.STRING) + _string(value)
    if isinstance(value, list):
        code, data = GGUFValueType.STRING, b"".join(map(_string, value))
    else:
        code, data = GGUFValueType[value.dtype.name.upper()], value.tobytes()
    if isinstance(value, np.generic):
        return struct.pack("<I", code) + data
    return struct.pack("<IIQ", GGUFValueType.ARRAY, code, len(value)) + data

"""Parses the header of a GGUF file, and leaves its tensors where they are.

The `gguf` package's reader makes two arrays for each token, which takes seconds, and it trusts
the counts in the file.
"""

import contextlib
import hashlib
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import GGMLQuantizationType, GGUFValueType

from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.gguf.blocks import BLOCK_TYPES, FLOAT_BYTES
from qnn.frontend.gguf.checkpoint import Checkpoint, MappedFile, Metadata, StoredTensor

_VERSIONS = (2, 3)
_MOST_AXES = 4
_LENGTH = struct.Struct("<Q")
_NUMBERS = {
    int(code): np.dtype(code.name.lower()).newbyteorder("<")
    for code in GGUFValueType
    if code.name not in ("STRING", "ARRAY")
}
_KINDS = {int(code): code.name for code in GGMLQuantizationType}


def read_gguf(path: Path) -> Checkpoint:
    file = MappedFile.open(path)
    header = _Header(file)
    if (start := file.contents[:4]) != b"GGUF":
        pointer = file.contents[:23] == b"version https://git-lfs"
        found = "it is a Git LFS pointer" if pointer else f"it starts with {start!r}"
        raise ModelError(f"the file is not GGUF: {found}")
    _, version, tensor_count, entry_count = header.unpack("4sIQQ")
    if version not in _VERSIONS:
        found = "big-endian" if version and not version & 0xFFFF else f"of version {version}"
        raise UnsupportedError(f"the GGUF file is {found}; qnn reads versions 2 and 3")
    entries = {}
    for _ in range(entry_count):
        if (key := header.strings(1)[0]) in entries:
            raise ModelError(f"the key {key[:80]!r} occurs twice")
        entries[key] = header.value(key)
    metadata = Metadata(entries)
    if metadata.get("split.count", int, 1) > 1:
        raise UnsupportedError("the GGUF file is one part of a split model; merge the parts first")
    listed = [header.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", int, 32)
    if alignment < 1 or alignment & (alignment - 1):
        raise ModelError(f"general.alignment is {alignment}; expected a power of two")
    tensors = _located(file, listed, header.position + -header.position % alignment)
    digest = hashlib.sha256(file.contents[: header.position]).hexdigest()
    file.release()
    return Checkpoint(metadata, tensors, f"{digest} {file.identity}")


def _located(
    file: MappedFile, listed: list[tuple[str, tuple[int, ...], str, int]], base: int
) -> dict[str, StoredTensor]:
    known = [*FLOAT_BYTES, *BLOCK_TYPES]
    if unknown := {kind: name for name, _, kind, _ in reversed(listed) if kind not in known}:
        found = ", ".join(f"{kind} (as in {name[:80]})" for kind, name in unknown.items())
        raise UnsupportedError(f"unsupported tensor types: {found}; qnn reads {', '.join(known)}")
    tensors = {}
    for name, shape, kind, offset in listed:
        blocks = BLOCK_TYPES.get(kind)
        length, size = (blocks.length, blocks.size) if blocks else (1, FLOAT_BYTES[kind])
        if name in tensors:
            raise ModelError(f"the tensor {name[:80]!r} occurs twice")
        if 0 in shape or shape[-1] % length:
            raise ModelError(f"{name[:80]} has the shape {shape}, which {kind} cannot hold")
        nbytes = math.prod(shape) // length * size
        if base + offset + nbytes > len(file.contents):
            raise ModelError(f"the file is truncated or damaged: {name[:80]} lies past its end")
        tensors[name] = StoredTensor(kind, shape, file, base + offset, nbytes)
    # Or a small file could ask for any amount of memory.
    if sum(tensor.nbytes for tensor in tensors.values()) > len(file.contents):
        raise ModelError("the file is damaged: its tensors overlap")
    return tensors


class _Header:
    def __init__(self, file: MappedFile) -> None:
        self._data = file.contents
        self.position = 0

    def take(self, size: int) -> bytes:
        self._skip(size)
        return self._data[self.position - size : self.position]

    def _skip(self, size: int) -> None:
        self.position += size
        if self.position > len(self._data):
            raise ModelError("the file is truncated or damaged: its header runs past its end")

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self.take(struct.calcsize("<" + layout)))

    def strings(self, count: int) -> list[str]:
        # A large vocabulary has 400,000, so this does without a call of `take` for each.
        data, end, length, found = self._data, self.position, _LENGTH.unpack_from, []
        with contextlib.suppress(struct.error, OverflowError):
            for _ in range(count):
                start, end = end + 8, end + 8 + length(data, end)[0]
                found.append(data[start:end].decode("utf-8", "surrogateescape"))
        self._skip(end - self.position + 8 * (count - len(found)))
        return found

    def value(self, key: str) -> Any:
        (code,) = self.unpack("I")
        listed = code == GGUFValueType.ARRAY
        code, count = self.unpack("IQ") if listed else (code, 1)
        if code != GGUFValueType.STRING and code not in _NUMBERS:
            raise ModelError(f"the key {key[:80]!r} has a value of the unknown type {code}")
        items: Any
        if code == GGUFValueType.STRING:
            items = self.strings(count)
        else:
            items = np.frombuffer(self.take(count * _NUMBERS[code].itemsize), _NUMBERS[code])
        return items if listed else items[0]

    def tensor(self) -> tuple[str, tuple[int, ...], str, int]:
        """A tensor's name, shape, type and offset."""
        name, (rank,) = self.strings(1)[0], self.unpack("I")
        if not 1 <= rank <= _MOST_AXES:
            raise ModelError(f"{name[:80]} has {rank} axes; expected 1 to {_MOST_AXES}")
        *sizes, code, offset = self.unpack(f"{rank}QIQ")
        return name, tuple(reversed(sizes)), _KINDS.get(code, f"type {code}"), offset

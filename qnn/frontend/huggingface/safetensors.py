"""Maps safetensors files. That package's NumPy reader copies each tensor, and has no bfloat16."""

import math
from pathlib import Path

from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.gguf import StoredTensor
from qnn.frontend.gguf.blocks import FLOAT_BYTES
from qnn.frontend.gguf.checkpoint import MappedFile
from qnn.frontend.huggingface.documents import as_metadata, parse_document, read_document

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def file_names(folder: Path) -> list[str]:
    if (folder / SINGLE).exists():
        return [SINGLE]
    if not (folder / INDEX).exists():
        raise ModelError(f"the folder has neither {SINGLE} nor {INDEX}")
    homes = as_metadata(read_document(folder / INDEX).entries.get("weight_map"), "weight_map")
    names = sorted({homes.get(tensor, str) for tensor in homes.entries})
    for name in names:
        if Path(name).name != name or "\0" in name or not name.endswith(".safetensors"):
            raise ModelError(f"{INDEX} names {name[:80]!r}; expected a file beside it")
    return names


def read_tensors(file: MappedFile, name: str) -> dict[str, StoredTensor]:
    base = 8 + int.from_bytes(file.contents[:8], "little")
    if base > len(file.contents):
        raise ModelError(f"{name} is truncated, or is no safetensors file")
    tensors = {}
    for key, entry in parse_document(file.contents[8:base], name).entries.items():
        if key == "__metadata__":
            continue
        described = as_metadata(entry, f"{name}: {key[:80]}")
        if (kind := described.get("dtype", str)) not in FLOAT_BYTES:
            known = ", ".join(FLOAT_BYTES)
            raise UnsupportedError(f"{key[:80]} has the type {kind[:20]}; qnn reads {known}")
        shape, span = described.get("shape", list), described.get("data_offsets", list)
        sound = len(span) == 2 and all(type(each) is int and each >= 0 for each in shape + span)
        if not sound or span[1] - span[0] != math.prod(shape) * FLOAT_BYTES[kind]:
            raise ModelError(f"{name} is damaged: the shape of {key[:80]} does not fit its bytes")
        if base + span[1] > len(file.contents):
            raise ModelError(f"{name} is truncated or damaged: {key[:80]} lies past its end")
        tensors[key] = StoredTensor(kind, tuple(shape), file, base + span[0], span[1] - span[0])
    if sum(tensor.nbytes for tensor in tensors.values()) > len(file.contents):
        raise ModelError(f"{name} is damaged: its tensors overlap")
    return tensors

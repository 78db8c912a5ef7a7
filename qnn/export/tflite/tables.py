"""Writes the tables of TFLite's schema into a FlatBuffer."""

from typing import Any

import attrs
import flatbuffers
import numpy as np
import tflite

from qnn.dtypes import INT32

#: Vector units and Arm's Ethos-U read weights in place, from addresses with this alignment.
_ALIGNMENT = 16


@attrs.frozen
class Table:
    """A table of the schema, with fields by their names there."""

    kind: str
    fields: dict[str, Any]

    def write(self, builder: flatbuffers.Builder) -> int:
        stored = {name: _write(builder, x) for name, x in self.fields.items() if x is not None}
        getattr(tflite, f"{self.kind}Start")(builder)
        for name, entry in stored.items():
            getattr(tflite, f"{self.kind}Add{name.title().replace('_', '')}")(builder, entry)
        return int(builder.EndObject())


def table_of(kind: str, /, **fields: Any) -> Table:
    return Table(kind, fields)


def _write(builder: flatbuffers.Builder, entry: Any) -> Any:
    if isinstance(entry, Table):
        return entry.write(builder)
    if isinstance(entry, str):
        return builder.CreateString(entry.encode(errors="replace"))
    if isinstance(entry, bytes):
        builder.Prep(_ALIGNMENT, len(entry))
        return builder.CreateByteVector(entry)
    if isinstance(entry, tuple | np.ndarray):
        return builder.CreateNumpyVector(np.asarray(entry, getattr(entry, "dtype", INT32)))
    if not isinstance(entry, list):
        return entry
    offsets = [_write(builder, each) for each in entry]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()

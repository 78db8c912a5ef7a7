"""The files beside a model that hold its weights. Nothing outside its folder is ever opened."""

import os
from pathlib import Path

import attrs

from qnn import files
from qnn.errors import ModelError
from qnn.frontend.onnx.file.initializers import OWN_FILE
from qnn.frontend.onnx.file.protos import TensorProto
from qnn.resources import limits


@attrs.define
class DataFiles:
    #: The model's own file, or None if it came as bytes.
    model: Path | None
    #: The model's own bytes.
    contents: files.Contents
    _snapshots: dict[Path, files.Contents] = attrs.field(factory=dict, init=False)
    #: Many tensors may name the same bytes, so the limit is on their sum.
    _bytes_read: int = attrs.field(default=0, init=False)

    def read(self, tensor: TensorProto, length: int) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        try:
            data = self.contents if location == OWN_FILE else self._snapshot(self._find(location))
            offset, stated = int(entries.get("offset", 0)), int(entries.get("length", 0)) or length
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise ModelError(f"its data in {location!r} cannot be read: {error}") from None
        if stated != length or not 0 <= offset <= len(data) - length:
            where = "the file" if location == OWN_FILE else repr(location)
            raise ModelError(f"{where} does not hold its {length} bytes at offset {offset}")
        self._bytes_read += length
        limits.check("file_bytes", self._bytes_read, "the model's tensors")
        return memoryview(data)[offset : offset + length]

    def count_afresh(self) -> "DataFiles":
        """For another attempt at the same import."""
        self._bytes_read = 0
        return self

    def _snapshot(self, path: Path) -> files.Contents:
        if path not in self._snapshots:
            self._snapshots[path] = files.snapshot(path)
        return self._snapshots[path]

    def _find(self, location: str) -> Path:
        if self.model is None:
            raise ModelError(f"its data is in the file {location!r}; load the model by its path")
        folder = self.model.parent.resolve()
        written = Path(os.path.normpath(folder / location))
        # In a download cache, the model and its data are both links into one other folder.
        homes = (folder, self.model.resolve().parent)
        path = written.resolve()
        if not written.is_relative_to(folder) or not any(map(path.is_relative_to, homes)):
            raise ModelError(f"its data file {location!r} is outside the model's folder")
        if not path.is_file():
            raise ModelError(f"its data file {location!r} is not in {folder}")
        return path

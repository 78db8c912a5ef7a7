"""The files beside a model that hold its weights. Nothing outside its folder is ever opened."""

import os
from pathlib import Path

import attrs
from onnx import TensorProto

from qnn.errors import ModelError
from qnn.resources import limits


@attrs.define
class DataFiles:
    #: The model's own file, or None if it came as bytes.
    model: Path | None
    _bytes_read: int = attrs.field(default=0, init=False)

    def read(self, tensor: TensorProto, length: int) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        try:
            path, offset = self._find(location), int(entries.get("offset", 0))
            stated = int(entries.get("length", 0)) or length
            if stated != length or not 0 <= offset <= path.stat().st_size - length:
                raise ModelError(
                    f"{location!r} does not hold its {length} bytes at offset {offset}"
                )
            # Many tensors may name the same bytes, so the limit is on their sum.
            self._bytes_read += length
            limits.check("file_bytes", self._bytes_read, "the model's external data")
            with path.open("rb") as file:
                file.seek(offset)
                return file.read(length)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise ModelError(f"its data in {location!r} cannot be read: {error}") from None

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

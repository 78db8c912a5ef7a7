"""`qnn.load`."""

import hashlib
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import attrs

from qnn import files, plugins
from qnn.errors import InputError, ModelError, QnnError
from qnn.ir import Graph
from qnn.ir.measure import check_limits
from qnn.resources import collecting_seldom, limits, refusing_when_memory_ends
from qnn.rewrite.pipeline import run
from qnn.transform.pipelines import AFTER_TFLITE
from qnn.transform.specialization import pin_shapes

Source: TypeAlias = files.PathLike | bytes | bytearray | memoryview
Shapes: TypeAlias = dict[str, tuple[int, ...]]

REFERENCES = ("litert", "tflite-micro")

#: The tags that can open a ModelProto: those of its fields, which protobuf allows in any order.
_ONNX_TAGS = b"\x08\x12\x1a\x22\x28\x32\x3a\x42\x72"
_LOOKALIKES = {
    b"GGUF": "a language model, which qnn.llm.load and `qnn generate` take",
    b"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"<": "an HTML or XML page",
    b"{": "JSON",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    b"\x1f\x8b": "gzip-compressed",
}


def load(
    source: Source,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    reference: str | None = None,
) -> Graph:
    """Read a TFLite, ONNX or .qnn model from a path or from bytes. The content tells the format.

    `shapes` pins inputs, by name, whose dimensions the file leaves open. `reference` names whose
    integers a TFLite model reproduces: "litert" (the default) or "tflite-micro".
    """
    if reference is not None and not (isinstance(reference, str) and reference in REFERENCES):
        raise InputError(f"reference is {reference!r}; expected one of {', '.join(REFERENCES)}")
    pinned = _as_shapes(shapes)
    return ModelFile.read(source).parse(pinned, reference)


def as_graph(source: Graph | Source) -> Graph:
    return source if isinstance(source, Graph) else load(source)


@attrs.define(eq=False)
class ModelFile:
    """A model that has been read, but not yet imported.

    A compiled model needs it again for new shapes and for pickling, and by then the original file
    may have changed or gone.
    """

    _contents: files.Contents = attrs.field(repr=False)
    path: Path | None

    @staticmethod
    @refusing_when_memory_ends()
    def read(source: Source) -> "ModelFile":
        if isinstance(source, bytes | bytearray | memoryview):
            limits.check("file_bytes", memoryview(source).nbytes, "the model")
            return ModelFile(files.snapshot(bytes(source)), None)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"the model is a {type(source).__name__}; expected a path or bytes")
        path = files.as_path(source)
        return ModelFile(files.snapshot(path), path)

    @property
    def data(self) -> bytes:
        return bytes(self._contents)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self._contents).hexdigest()

    def __reduce__(self) -> tuple[object, ...]:
        return ModelFile, (self.data, self.path)

    @property
    def may_name_other_files(self) -> bool:
        """Whether the bytes alone may not be the whole model, as with ONNX's external data."""
        return self._contents[:1] in _ONNX_TAGS and self._contents.find(b"location", 0) >= 0

    @refusing_when_memory_ends()
    @collecting_seldom()
    def parse(self, shapes: Shapes | None = None, reference: str | None = None) -> Graph:
        plugins.load()
        try:
            graph = self._import(shapes, reference)
            check_limits(graph)
        except QnnError as error:
            if self.path is not None:
                error.args = (f"{self.path}: {error}",)
            raise
        return graph

    def _import(self, shapes: Shapes | None, reference: str | None) -> Graph:
        # Each reader is imported on demand, since its schema package is slow to load.
        kind = _format_of(self._contents[:64])
        if kind == "TFLite":
            from qnn.frontend.tflite import import_tflite

            graph = import_tflite(self.data, shapes=shapes, reference=reference or "litert")
            return run(AFTER_TFLITE, graph)
        if reference is not None:
            raise InputError(f"reference={reference!r} is for TFLite models, and this is {kind}")
        if kind == "ONNX":
            from qnn.frontend.onnx import import_onnx

            return import_onnx(self._contents, path=self.path, shapes=shapes)
        from qnn.export import archive

        return pin_shapes(archive.from_bytes(self.data), shapes or {})


def _format_of(data: bytes) -> str:
    expected = "expected a TFLite, ONNX or .qnn model"
    if not data:
        raise ModelError(f"the file is empty; {expected}")
    if data[4:8] == b"TFL3":
        return "TFLite"
    if data.startswith(b"PK"):
        return ".qnn"
    if len(data) < 8:
        raise ModelError(f"the file is truncated or no model: it holds only {data!r}; {expected}")
    if data[0] in _ONNX_TAGS:
        return "ONNX"
    for start, description in _LOOKALIKES.items():
        if data.startswith(start):
            raise ModelError(f"the file is {description}; {expected}")
    raise ModelError(f"the file is no model: it starts with {data[:16]!r}; {expected}")


def _as_shapes(shapes: Mapping[str, Sequence[int]] | None) -> Shapes | None:
    if shapes is None:
        return None
    if not isinstance(shapes, Mapping) or not all(isinstance(name, str) for name in shapes):
        raise InputError(f"shapes is {shapes!r}; expected a dict such as {{'input': (1, 128)}}")
    return {name: _as_sizes(name, shape) for name, shape in shapes.items()}


def _as_sizes(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
        if all(size >= 0 for size in sizes):
            return sizes
    except TypeError:
        pass
    raise InputError(f"shapes[{name!r}] is {shape!r}; expected integers that are not negative")

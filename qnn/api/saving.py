"""`qnn.save`."""

from qnn import files
from qnn.errors import InputError
from qnn.ir import Graph


def save(graph: Graph, path: files.PathLike, *, form: str = "qdq", exact: bool = True) -> None:
    """Write a graph as `.qnn`, `.onnx` or `.tflite`, by the suffix. A failure leaves `path` alone.

    The options are for ONNX. `form` is "qdq" or "qoperator". With `exact`, the file is written so
    that ONNX Runtime gives the graph's own results; without, int8 stays int8 and each 16-bit layer
    is one operator, as other back ends prefer. Where results may differ, there is a warning.
    """
    if not isinstance(graph, Graph):
        raise InputError(f"save takes a Graph, not a {type(graph).__name__}")
    suffix = files.as_path(path).suffix.lower()
    if suffix == ".qnn":
        from qnn.export import archive

        data = archive.to_bytes(graph)
    elif suffix == ".onnx":
        from qnn.export.onnx import export_onnx

        data = export_onnx(graph, form, exact)
    elif suffix == ".tflite":
        from qnn.export.tflite import export_tflite

        data = export_tflite(graph)
    else:
        expected = "the suffix .qnn, .onnx or .tflite"
        raise InputError(f"cannot tell the format of {path}; expected {expected}")
    files.write_file(path, data)

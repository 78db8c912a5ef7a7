"""`qnn.save`."""

from qnn import files
from qnn.errors import InputError
from qnn.ir import Graph


def save(graph: Graph, path: files.PathLike) -> None:
    """Write a graph as `.qnn` or `.onnx`, as the suffix says. A failure leaves `path` as it was."""
    if not isinstance(graph, Graph):
        raise InputError(f"save takes a Graph, not a {type(graph).__name__}")
    suffix = files.as_path(path).suffix.lower()
    if suffix == ".qnn":
        from qnn.export import archive

        data = archive.to_bytes(graph)
    elif suffix == ".onnx":
        from qnn.export.onnx import export_onnx  # type: ignore

        data = export_onnx(graph)
    else:
        raise InputError(f"cannot tell the format of {path}; expected the suffix .qnn or .onnx")
    files.write_file(path, data)

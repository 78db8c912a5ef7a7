"""The ONNX importer."""

from qnn.frontend.onnx import converters  # noqa: F401  (registers the converters)
from qnn.frontend.onnx.importer import import_onnx, operator_support

__all__ = ["import_onnx", "operator_support"]

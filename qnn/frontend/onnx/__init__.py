"""The ONNX importer."""

from qnn.frontend.onnx import converters  # noqa: F401  (registers the converters)
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.importer import import_onnx, operator_support
from qnn.frontend.onnx.registry import converter

__all__ = ["OnnxNode", "converter", "import_onnx", "operator_support"]

"""Export to ONNX."""

from qnn.export.onnx import ops  # noqa: F401 (registers the emitters)
from qnn.export.onnx.model import export_onnx

__all__ = ["export_onnx"]

"""The TFLite importer."""

from qnn.frontend.tflite.importer import REFERENCES, import_tflite, operator_support
from qnn.frontend.tflite.registry import supported_operators

__all__ = ["REFERENCES", "import_tflite", "operator_support", "supported_operators"]

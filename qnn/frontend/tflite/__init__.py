"""The TFLite importer."""

from qnn.frontend.tflite.call import TfliteOperator
from qnn.frontend.tflite.importer import REFERENCES, import_tflite, operator_support
from qnn.frontend.tflite.registry import converter, supported_operators

__all__ = [
    "REFERENCES",
    "TfliteOperator",
    "converter",
    "import_tflite",
    "operator_support",
    "supported_operators",
]

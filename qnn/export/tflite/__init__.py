"""Writes a graph as a TFLite file of builtin operators."""

from qnn.export.tflite.model import export_tflite

__all__ = ["export_tflite"]

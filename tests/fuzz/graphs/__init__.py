"""Whole random ONNX graphs, compiled and compared with ONNX Runtime."""

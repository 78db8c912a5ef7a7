"""Builds ONNX files, and checks qnn against ONNX Runtime."""

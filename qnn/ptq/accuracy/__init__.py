"""Measuring what quantization lost, and where."""

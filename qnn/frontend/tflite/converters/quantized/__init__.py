"""Operators that only quantized models have."""

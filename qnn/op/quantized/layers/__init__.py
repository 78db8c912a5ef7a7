"""The quantized ops that multiply by weights."""

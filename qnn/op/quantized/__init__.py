"""The quantized ops, one family a file."""

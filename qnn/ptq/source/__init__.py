"""The float graph to be quantized: prepared, named and split into components."""

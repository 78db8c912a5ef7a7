"""From a float graph and its profile to a quantized graph."""

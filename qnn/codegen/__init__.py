"""From primitives to native code."""

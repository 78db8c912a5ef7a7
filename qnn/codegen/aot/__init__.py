"""Turns a `Program` into an object file, a C header and an example that uses them."""

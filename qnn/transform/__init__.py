"""Passes from graph to graph."""

from qnn.transform.canonicalization import canonicalize

__all__ = ["canonicalize"]

"""Passes from graph to graph."""

from qnn.transform.canonicalization import canonicalize
from qnn.transform.rescales import merge_rescales

__all__ = ["canonicalize", "merge_rescales"]

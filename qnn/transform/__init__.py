"""Passes from graph to graph."""

from qnn.transform.canonicalization import canonicalize
from qnn.transform.qdq import recognize_qdq
from qnn.transform.rescales import merge_rescales

__all__ = ["canonicalize", "merge_rescales", "recognize_qdq"]

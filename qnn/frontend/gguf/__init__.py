"""Reads GGUF files. Their names for settings and tensors are qnn's for any language model."""

from qnn.frontend.gguf.checkpoint import Checkpoint, Metadata, StoredTensor
from qnn.frontend.gguf.reader import read_gguf

__all__ = ["Checkpoint", "Metadata", "StoredTensor", "read_gguf"]

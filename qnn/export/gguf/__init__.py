"""Writes GGUF files."""

from qnn.export.gguf.blocks import Blocks, encode
from qnn.export.gguf.writer import write_gguf

__all__ = ["Blocks", "encode", "write_gguf"]

"""Reads a Hugging Face model, and gives its settings and tensors the names that GGUF uses."""

from qnn.frontend.huggingface.conversion import read_folder
from qnn.frontend.huggingface.hub import download

__all__ = ["download", "read_folder"]

"""Finds a language model: a GGUF file, a Hugging Face folder, or the name of a repository."""

import contextlib
import os
from collections.abc import Iterator

from qnn import files
from qnn.errors import QnnError
from qnn.frontend import huggingface
from qnn.frontend.gguf import Checkpoint, read_gguf
from qnn.frontend.language import is_repository_name
from qnn.resources import refusing_when_memory_ends


@contextlib.contextmanager
def naming(source: files.PathLike) -> Iterator[None]:
    """Say in each refusal which model it is about."""
    try:
        with refusing_when_memory_ends():
            yield
    except QnnError as error:
        error.args = (f"{os.fsdecode(source)}: {error}",)
        raise


def read_checkpoint(source: files.PathLike) -> Checkpoint:
    path = files.as_path(source)
    with naming(source):
        if os.path.isdir(path):
            return huggingface.read_folder(path)
        if path.suffix == ".safetensors" and os.path.isfile(path):
            return huggingface.read_folder(path.parent)
        if isinstance(source, str) and is_repository_name(source):
            return huggingface.read_folder(huggingface.download(source))
        return read_gguf(path)

"""Tells a language model from other models, without the packages that reading one needs."""

import os
import re

_FILE_SUFFIXES = (".gguf", ".safetensors")


def is_repository_name(text: str) -> bool:
    """Whether this is like owner/name, and not like the path of a file that is missing."""
    named = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", text, re.ASCII)
    is_file = text.lower().endswith((*_FILE_SUFFIXES, ".onnx", ".tflite", ".qnn"))
    return named is not None and not is_file and not os.path.exists(named[1])


def is_language_model(source: str) -> bool:
    if source.lower().endswith(_FILE_SUFFIXES) or is_repository_name(source):
        return True
    if not os.path.isfile(source):
        return os.path.isfile(os.path.join(source, "config.json"))
    try:
        with open(source, "rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False

"""The JSON files of a Hugging Face folder."""

import json
from pathlib import Path

from qnn import files
from qnn.errors import ModelError
from qnn.frontend.gguf import Metadata


def parse_document(data: bytes, name: str) -> Metadata:
    """A JSON object, in which null is the same as nothing."""
    try:
        found = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name} is not JSON: {error}") from None
    return as_metadata(found, name)


def as_metadata(found: object, name: str) -> Metadata:
    if not isinstance(found, dict):
        raise ModelError(f"{name} is {repr(found)[:60]}; expected a JSON object")
    return Metadata({key: value for key, value in found.items() if value is not None})


def read_document(path: Path, *, required: bool = True) -> Metadata:
    if not required and not path.exists():
        return Metadata({})
    return parse_document(files.read_file(path), path.name)

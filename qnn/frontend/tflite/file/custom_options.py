"""A custom operator's options, where they are a FlexBuffer map, as TensorFlow writes them."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flatbuffers import flexbuffers

from qnn.errors import ModelError, UnsupportedError

_MOST_OPTIONS = 256


def option_names(data: bytes) -> list[str]:
    if not data:
        return []
    with _refusing_damage():
        table = flexbuffers.GetRoot(data).AsMap
        return [table.Keys[at].AsKey for at in range(min(len(table), _MOST_OPTIONS))]


def read_option(data: bytes, name: str) -> Any:
    """A number, a string, bytes or a list of those. Nothing else in the buffer is walked."""
    with _refusing_damage():
        entry = flexbuffers.GetRoot(data).AsMap.Values[option_names(data).index(name)]
        # Nested vectors may share their parts, and so stand for far more than the file holds.
        if entry.IsMap or (entry.IsVector and any(each.IsVector for each in entry.AsVector)):
            raise UnsupportedError(f"the option {name} is nested")
        return entry.Value


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (ModelError, UnsupportedError):
        raise
    except (struct.error, LookupError, TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"its options are damaged: {error}") from None

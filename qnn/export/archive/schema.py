"""What an op's annotations allow its attrs to be. They are the archive's only schema."""

import enum
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, cast

import attrs
import numpy as np

from qnn.errors import GraphError
from qnn.ir import Dim, QType, dims

_NUMBERS: dict[type, tuple[type, ...]] = {
    bool: (int, np.bool_),
    int: (int, np.integer),
    float: (int, float, np.integer, np.floating),
}


def is_record(cls: type) -> bool:
    """Whether `cls` is stored field by field: an attrs class or a named tuple."""
    return cls not in (Dim, dims.Formula, QType) and (attrs.has(cls) or hasattr(cls, "_fields"))


@functools.cache
def fields(cls: Any) -> Mapping[str, Any]:
    """The annotation of each field that the class's constructor takes."""
    names = [f.name for f in attrs.fields(cls) if f.init] if attrs.has(cls) else cls._fields
    try:
        hints = typing.get_type_hints(cls)
    except NameError:
        hints = {}
    return {name: hints.get(name, Any) for name in names}


@functools.cache
def named_classes(op: Any) -> Mapping[str, type]:
    """The enums and records that the op's annotations lead to. A file may name no others."""
    found: dict[str, type] = {}
    pending = list(fields(op).values())
    while pending:
        hint = pending.pop()
        pending.extend(typing.get_args(hint))
        if not isinstance(hint, type) or hint.__name__ in found:
            continue
        if issubclass(hint, enum.Enum):
            found[hint.__name__] = hint
        elif is_record(hint):
            found[hint.__name__] = hint
            pending.extend(fields(cast(Any, hint)).values())
    return found


def check_fields(record: object) -> None:
    """Refuse a record whose fields are not what their annotations say."""
    cls = cast(Any, type(record))
    for name, hint in fields(cls).items():
        value = getattr(record, name)
        if not _conforms(value, hint):
            expected = hint.__name__ if isinstance(hint, type) else hint
            raise GraphError(f"{cls.__name__}.{name} is {value!r}; expected {expected}")


def _conforms(value: object, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_conforms(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin is tuple and isinstance(value, tuple):
        if arguments[1:] == (...,):
            return all(_conforms(item, arguments[0]) for item in value)
        return len(value) == len(arguments) and all(map(_conforms, value, arguments))
    cls = origin or hint
    return cls is Any or not isinstance(cls, type) or isinstance(value, _NUMBERS.get(cls, cls))

"""Checks an op's attrs as it is made, so that a refusal names the op and the attr."""

import functools
import inspect
import numbers
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from qnn.errors import GraphError

#: By annotation: the classes that will do, and how a refusal describes them.
_SCALARS: dict[str, tuple[tuple[type, ...], str]] = {
    "int": ((int, np.integer), "an integer"),
    "float": ((float, numbers.Real), "a number"),
    "bool": ((int, np.bool_), "True or False"),
    "str": ((str,), "a string"),
}


def check_on_construction(cls: Any) -> None:
    """Make the constructor of an attrs class refuse a value of the wrong kind by name."""
    construct = inspect.unwrap(cls.__init__)
    annotations = {f.name: getattr(f.type, "__name__", f.type) for f in attrs.fields(cls) if f.init}
    scalars = {name: _SCALARS[hint] for name, hint in annotations.items() if hint in _SCALARS}

    @functools.wraps(construct)
    def checked(op: Any, *args: object, **kwargs: object) -> None:
        try:
            construct(op, *args, **kwargs)
        except (GraphError, TypeError, ValueError):
            _blame_converter(cls, inspect.signature(construct).bind(op, *args, **kwargs).arguments)
            raise
        for name, (classes, takes) in scalars.items():
            value = getattr(op, name)
            if not isinstance(value, classes):
                raise GraphError(f"{cls.name}: {name} is {value!r}; takes {takes}")
            if isinstance(value, np.integer):
                # NumPy's integers would wrap in the arithmetic of shapes.
                object.__setattr__(op, name, int(value))

    cls.__init__ = checked


def _blame_converter(cls: Any, given: Mapping[str, object]) -> None:
    for field in attrs.fields(cls):
        if callable(field.converter) and field.alias in given:
            value = given[field.alias]
            try:
                field.converter(value)
            except (GraphError, TypeError, ValueError) as error:
                raise GraphError(f"{cls.name}: {field.name} is {value!r}: {error}") from None

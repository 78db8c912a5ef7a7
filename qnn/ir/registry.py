"""Op classes by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, TypeVar

from qnn.errors import GraphError
from qnn.ir.attributes import check_on_construction

if TYPE_CHECKING:
    from qnn.ir.node import Op

OpClass = TypeVar("OpClass", bound="type[Op]")

_OPS: dict[str, type[Op]] = {}


def define_op(name: str) -> Callable[[OpClass], OpClass]:
    """Register a frozen attrs subclass of `Op` under a name such as `acme.swish`."""

    def register(cls: OpClass) -> OpClass:
        if "." not in name:
            raise GraphError(f"the op name {name!r} lacks a prefix, as in 'acme.{name}'")
        if not hasattr(cls, "apply") or not hasattr(cls, "__attrs_attrs__"):
            raise GraphError(f"{name}: {cls.__name__} must be an attrs subclass of qnn.Op")
        known = _OPS.get(name, cls)
        if known.__module__ != cls.__module__ and known.__module__.startswith("qnn."):
            raise GraphError(f"{name} is built in; to change what it does, add a lowering")
        cls.name = name
        check_on_construction(cls)
        _OPS[name] = cls
        return cls

    return register


def registered_ops() -> Mapping[str, type[Op]]:
    return MappingProxyType(_OPS)

"""The registry of rules that rewrite an op into simpler ops."""

from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from qnn import plugins
from qnn.errors import GraphError
from qnn.ir import Op
from qnn.ir.registry import registered_ops
from qnn.op.runtimes import arithmetic_of, check_arithmetic, covers
from qnn.target import find_target

Function = TypeVar("Function", bound=Callable[..., Any])


@attrs.frozen
class Lowering:
    """A rule `function(b, op, *operands)`, for every target and arithmetic or for one."""

    function: Callable[..., Any]
    target: str | None
    arithmetic: str | None = None

    @property
    def name(self) -> str:
        return f"{self.function.__module__}.{self.function.__qualname__}"


_RULES: dict[type[Op], list[Lowering]] = {}


def op_class(caller: str, op: type[Op] | str) -> type[Op]:
    cls = registered_ops().get(op) if isinstance(op, str) else op
    if not (isinstance(cls, type) and issubclass(cls, Op)):
        raise GraphError(f"{caller}: {op!r} is not an op class or the name of one")
    return cls


def lowerable(caller: str, op: type[Op] | str, target: str | None) -> type[Op]:
    """The class that a rule is for, unless the rule could never apply."""
    cls = op_class(caller, op)
    if getattr(cls, "name", "").startswith("prim."):
        raise GraphError(f"{caller}: {cls.name} is a primitive, and is never lowered")
    if target is not None:
        find_target(target)  # a misspelt one would silently never apply
    return cls


def lowering(
    op: type[Op] | str, *, target: str | None = None, arithmetic: str | None = None
) -> Callable[[Function], Function]:
    """Register a rule for an op class, or for the op of that name.

    A rule for the current target is tried before the general ones, and a later rule before an
    earlier one. So a plug-in overrides a built-in rule, and falls back on it by declining.
    Given `arithmetic`, the rule sees only the ops that follow that runtime.
    """
    cls = lowerable("lowering", op, target)
    check_arithmetic("lowering", arithmetic)

    def register(function: Function) -> Function:
        _RULES.setdefault(cls, []).insert(0, Lowering(function, target, arithmetic))
        plugins.declare(cls, function)
        return function

    return register


def remove_lowering(function: Callable[..., Any]) -> None:
    """Undo every registration of a rule."""
    for rules in _RULES.values():
        rules[:] = [rule for rule in rules if rule.function is not function]
    plugins.withdraw(function)


def rules_for(op: Op, target: str | None) -> list[Lowering]:
    """The rules to try, in order."""
    plugins.load()
    rules = [rule for rule in _RULES.get(type(op), []) if rule.target in (None, target)]
    rules = [rule for rule in rules if covers(rule.arithmetic, arithmetic_of(op))]
    return sorted(rules, key=lambda rule: rule.target is None)

"""Patterns over values. They read forwards, like the formula that they match.

Where a pattern is expected, a string captures any value under that name, and a number matches a
constant with that one entry. A name that is used twice matches only the same value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from qnn.errors import GraphError
from qnn.ir import Op, Value
from qnn.ir.registry import registered_ops

Captures: TypeAlias = dict[str, Any]
#: An op class, its registered name, or several of them.
Kind: TypeAlias = type[Op] | str | tuple[type[Op] | str, ...]
#: The capture that lists the values which `once` matched. The driver holds their use counts.
ONCE = "#once"


@attrs.frozen(eq=False)
class Pattern:
    """Made by `match`, `constant`, `either`, `once` and `where`."""

    #: Lists each way in which a value matches, as the given captures with its own added.
    bind: Callable[[Value, Captures], list[Captures]]
    names: frozenset[str] = frozenset()
    #: The ops that can make a value which matches, or none if it need not come from a node.
    roots: tuple[type[Op], ...] = ()

    def find(self, value: Value) -> Captures | None:
        """What the first match captures. This does not count uses."""
        return next(iter(self.bind(value, {})), None)


PatternLike: TypeAlias = Pattern | str | float


def op_classes(kind: Kind) -> tuple[type[Op], ...]:
    classes = []
    for each in kind if isinstance(kind, tuple) else (kind,):
        cls = registered_ops().get(each) if isinstance(each, str) else each
        if not (isinstance(cls, type) and issubclass(cls, Op)):
            raise GraphError(f"match: {each!r} is not an op class or the name of one")
        classes.append(cls)
    return tuple(classes)


def match(
    kind: Kind, /, *operands: PatternLike, name: str = "", any_order: bool = False, **wanted: object
) -> Pattern:
    """The first result of an op of this kind, whose operands match and whose attrs are `wanted`.

    A last operand such as "*rest" captures any further ones, as a tuple. With `any_order`, the
    operands may also match backwards. `name` captures the result.
    """
    classes, rest = op_classes(kind), ""
    if operands and isinstance(last := operands[-1], str) and last.startswith("*"):
        operands, rest = operands[:-1], last[1:]
    for attr in wanted:
        if not any(hasattr(cls, attr) for cls in classes):
            raise GraphError(f"match: {classes[0].__name__} has no attr {attr!r}")
    parts, count = [as_pattern(operand) for operand in operands], len(operands)

    #: The operands that must come from certain ops. Most attempts fail on these.
    makers = [(at, part.roots) for at, part in enumerate(parts) if part.roots and not any_order]

    def bind(value: Value, captures: Captures) -> list[Captures]:
        node = value.node
        if node is None or not isinstance(node.op, classes) or node.outputs[0] is not value:
            return []
        inputs = node.inputs
        if len(inputs) != count and (len(inputs) < count or not rest):
            return []
        for at, roots in makers:
            if (maker := inputs[at].node) is None or not isinstance(maker.op, roots):
                return []
        if wanted and any(getattr(node.op, attr, None) != wanted[attr] for attr in wanted):
            return []
        if name:
            if captures.get(name, value) is not value:
                return []
            captures = {**captures, name: value}
        found = []
        for order in (inputs, inputs[::-1]) if any_order else (inputs,):
            found += bind_all(parts, order, {**captures, rest: order[count:]} if rest else captures)
        return found

    return Pattern(bind, names_in(parts) | ({name, rest} - {""}), classes)


def constant(name: str, *, max_rank: int | None = None) -> Pattern:
    """Captures a constant."""
    inner = as_pattern(name)

    def bind(value: Value, captures: Captures) -> list[Captures]:
        fits = value.data is not None and (max_rank is None or value.data.ndim <= max_rank)
        return inner.bind(value, captures) if fits else []

    return Pattern(bind, inner.names, inner.roots)


def either(*choices: PatternLike) -> Pattern:
    """What any of the choices matches, tried in order."""
    parts = [as_pattern(choice) for choice in choices]

    def bind(value: Value, captures: Captures) -> list[Captures]:
        return [found for part in parts for found in part.bind(value, captures)]

    roots = tuple(root for part in parts for root in part.roots)
    return Pattern(bind, names_in(parts), roots if all(part.roots for part in parts) else ())


def once(pattern: PatternLike) -> Pattern:
    """A value that matches, has no other user and is no result of the graph."""
    inner = as_pattern(pattern)

    def bind(value: Value, captures: Captures) -> list[Captures]:
        return [{**x, ONCE: (*x.get(ONCE, ()), value)} for x in inner.bind(value, captures)]

    return Pattern(bind, inner.names | {ONCE})


def where(pattern: PatternLike, test: Callable[[Value], object]) -> Pattern:
    """A value that matches and passes the test."""
    inner = as_pattern(pattern)

    def bind(value: Value, captures: Captures) -> list[Captures]:
        found = inner.bind(value, captures)
        return found if found and test(value) else []

    return Pattern(bind, inner.names, inner.roots)


def as_pattern(given: PatternLike) -> Pattern:
    if isinstance(given, Pattern):
        return given
    if isinstance(given, str) and given.isidentifier():

        def capture(value: Value, captures: Captures) -> list[Captures]:
            return [{**captures, given: value}] if captures.get(given, value) is value else []

        return Pattern(capture, frozenset([given]))
    if isinstance(given, int | float):

        def compare(value: Value, captures: Captures) -> list[Captures]:
            if (data := value.data) is None or data.size != 1:
                return []
            # NumPy is slower, but rounds a float such as 0.1 to the constant's dtype.
            number = data if isinstance(given, float) else data.item()
            return [captures] if number == given else []

        return Pattern(compare)
    raise GraphError(f"match: {given!r} is no pattern; expected one, a name or a number")


def bind_all(
    parts: Sequence[Pattern], values: Sequence[Value], captures: Captures
) -> list[Captures]:
    """Each way in which the first values match the parts, one by one."""
    ways = [captures]
    for at, part in enumerate(parts):
        value = values[at]
        if len(ways) == 1:
            ways = part.bind(value, ways[0])
        else:
            ways = [found for way in ways for found in part.bind(value, way)]
        if not ways:
            break
    return ways


def names_in(parts: Sequence[Pattern]) -> frozenset[str]:
    return frozenset().union(*(part.names for part in parts))

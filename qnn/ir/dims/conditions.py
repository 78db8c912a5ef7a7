"""What must hold of open sizes.

Type rules are lenient about open sizes (see `may_equal`). What they let pass is a `Condition`,
which native code checks before it runs. They also run again, on plain integers, when a graph is
specialized for its inputs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from qnn.ir.dims.expressions import (
    Dim,
    Shape,
    Size,
    bounds,
    names,
)


class Condition(NamedTuple):
    """`left` equals `right`, is at most `right`, or broadcasts to it: is `right` or 1."""

    left: Size
    relation: Literal["==", "<=", "broadcasts to"]
    right: Size

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"

    @property
    def names(self) -> set[str]:
        return names(self.left) | names(self.right)

    @property
    def is_sure(self) -> bool:
        """Whether it holds for all sizes."""
        if self.relation == "<=":
            return bounds(self.right - self.left)[0] >= 0
        return self.left == self.right or (self.relation != "==" and self.left == 1)

    def holds(self, value_of: Callable[[Size], Any]) -> Any:
        """`value_of` may give numbers, or arrays of them."""
        left, right = value_of(self.left), value_of(self.right)
        if self.relation == "<=":
            return left <= right
        return (left == right) | ((left == 1) & (self.relation != "=="))


_conditions: ContextVar[list[Condition] | None] = ContextVar("conditions", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[list[Condition]]:
    """Collect what type rules let pass meanwhile."""
    token = _conditions.set(found := list[Condition]())
    try:
        yield found
    finally:
        _conditions.reset(token)


def _note(left: Size, relation: Literal["==", "<=", "broadcasts to"], right: Size) -> None:
    found = _conditions.get()
    if found is not None and not (condition := Condition(left, relation, right)).is_sure:
        found.append(condition)


def may_equal(left: Size, right: Size) -> bool:
    """Whether two sizes can be equal once their names are known."""
    if left == right:
        return True
    if is_open := isinstance(left - right, Dim):
        _note(left, "==", right)
    return is_open


def may_match(left: Sequence[Size], right: Sequence[Size]) -> bool:
    """Like `may_equal`, for two shapes."""
    return len(left) == len(right) and all(map(may_equal, left, right))


def may_be_at_most(left: Size, right: Size) -> bool:
    """Like `may_equal`, for `left <= right`."""
    gap = right - left
    if isinstance(gap, Dim):
        _note(left, "<=", right)
    return isinstance(gap, Dim) or gap >= 0


def note_broadcast(shapes: Iterable[Shape], result: Sequence[Size]) -> None:
    for shape in shapes if _conditions.get() is not None else ():
        for size, whole in zip(shape[::-1], result[::-1], strict=False):
            _note(size, "broadcasts to", whole)

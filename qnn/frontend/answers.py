"""Asks an operator's converters in turn, and checks what the one that accepts it returns."""

from collections.abc import Callable, Iterable, Sequence
from types import UnionType
from typing import Any, TypeVar

from qnn.errors import GraphError, UnsupportedError
from qnn.op.builder import Declined

Call = TypeVar("Call")


def first_answer(
    attempts: Iterable[tuple[Callable[[Call], Any], Call]], kind: type | UnionType
) -> tuple[Call, Sequence[Any]]:
    """The call that is not declined, and its results, of which each is of this `kind`."""
    reasons = []
    for function, call in attempts:
        answer = function(call)
        name = f"{function.__module__}.{getattr(function, '__qualname__', function)}"
        if isinstance(answer, Declined):
            reasons.append(f"{name} declined: {answer.reason}")
            continue
        results = answer if isinstance(answer, list | tuple) else [answer]
        if answer is None or not all(isinstance(each, kind) for each in results):
            raise GraphError(f"the converter {name} returned {answer!r}; expected values")
        return call, results
    raise UnsupportedError("; ".join(reasons) or "the operator is not supported")

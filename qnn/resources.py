"""How large a model may be. Past a limit qnn refuses, before it spends the time or the memory."""

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import TypeVar

import attrs

from qnn.errors import InputError, LimitError

Result = TypeVar("Result")

#: New objects between collections of the youngest.
_COLLECTION_INTERVAL = 20_000

_MEANINGS = {
    "file_bytes": "bytes",
    "nodes": "nodes",
    "rank": "dimensions",
    "nesting": "levels of nesting",
    "arena_bytes": "bytes",
}


def _positive(_: object, field: "attrs.Attribute[int]", value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise InputError(f"the limit {field.name} is {value!r}; expected a positive integer")


def _variable(name: str) -> str:
    return f"QNN_MAX_{name.upper()}"


@attrs.define
class Limits:
    """Assign to a field of `qnn.limits`, or set `QNN_MAX_<FIELD>` in the environment."""

    #: A model file, or the external data that it refers to.
    file_bytes: int = attrs.field(default=2**31, validator=_positive)
    #: The nodes of a graph as it is imported or built, those in loop bodies included.
    nodes: int = attrs.field(default=100_000, validator=_positive)
    rank: int = attrs.field(default=12, validator=_positive)
    #: Graphs within graphs.
    nesting: int = attrs.field(default=16, validator=_positive)
    #: The working memory of one call, and also any one tensor.
    arena_bytes: int = attrs.field(default=2**31, validator=_positive)

    def current(self, name: str) -> int:
        """The limit in force: the environment's if it sets one, else the field's."""
        text = os.environ.get(_variable(name))
        if not text:
            return int(getattr(self, name))
        if not text.isdecimal() or int(text) < 1:
            raise InputError(f"{_variable(name)} is {text!r}; expected a positive integer")
        return int(text)

    def check(self, name: str, amount: int, subject: str) -> None:
        """Refuse if `subject`, such as "the graph", has more of something than its limit."""
        limit = self.current(name)
        if amount > limit:
            raise LimitError(
                f"{subject} has {amount:,} {_MEANINGS[name]}, and the limit is {limit:,}; "
                f"to raise it, set qnn.limits.{name} or {_variable(name)}"
            )


limits = Limits()


@contextlib.contextmanager
def refusing_when_memory_ends() -> Iterator[None]:
    """The limits may allow more than this process can get."""
    try:
        yield
    except MemoryError as error:
        raise LimitError(f"out of memory: {str(error) or 'the model is too large'}") from error


def beside(pool: Executor, function: Callable[..., Result], *args: object) -> Callable[[], Result]:
    """Start a job, and return what waits for its result.

    Pools take no work once the main thread has returned. Then that runs the job itself.
    """
    try:
        return pool.submit(function, *args).result
    except RuntimeError:
        return functools.partial(function, *args)


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """A compile makes objects by the hundred thousand, which Python would search over and over.

    Collection cannot stop altogether, since only it frees a graph, and so its weights.
    """
    before = gc.get_threshold()
    if not 0 < before[0] < _COLLECTION_INTERVAL:  # the user's choice, or another compile's
        yield
        return
    gc.set_threshold(_COLLECTION_INTERVAL)
    try:
        yield
    finally:
        gc.set_threshold(before[0])

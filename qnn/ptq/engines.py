"""How this package runs a graph. It may not import the compiler, so the API layer hands it in."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from qnn.dtypes import Array
from qnn.errors import InputError
from qnn.ir import Graph

#: Maps inputs to outputs. Every call starts from the graph's initial state.
Runner: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]

ENGINES: dict[str, Callable[[Graph], Runner]] = {}


def check_engine(engine: str) -> None:
    if not isinstance(engine, str) or engine not in ENGINES:
        raise InputError(f"engine is {engine!r}; expected one of {', '.join(ENGINES)}")


def runner(graph: Graph, engine: str) -> Runner:
    check_engine(engine)
    return ENGINES[engine](graph)

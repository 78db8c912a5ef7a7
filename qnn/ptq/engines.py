"""How this package runs a graph. It may not import the compiler, so the API layer hands it in."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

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


def stream(graph: Graph, engine: str, feedback: Mapping[int, int] | None = None) -> Runner:
    """A runner that carries the state along. `feedback` has the output that feeds some inputs."""
    inputs, outputs = len(graph.inputs), len(graph.outputs)
    loops = {**(feedback or {}), **{inputs + at: outputs + at for at in range(len(graph.states))}}
    run = runner(Graph(graph.sources, graph.results, definitions=graph.definitions), engine)
    carried = {inputs + at: state.initial for at, state in enumerate(graph.states)}

    def step(arrays: Sequence[Array]) -> Sequence[Array]:
        given = dict(enumerate(arrays)) | carried
        results = run([given[at] for at in range(len(given))])
        carried.update((taker, results[giver]) for taker, giver in loops.items())
        return results[:outputs]

    return step


def of_one_shape(a: Array, b: Array) -> list[Array]:
    """Where data decides a size, the shorter result is filled up with zeros."""
    if a.shape == b.shape:
        return [a, b]
    shape = np.maximum(a.shape, b.shape)
    return [np.pad(x, [(0, more) for more in shape - x.shape]) for x in (a, b)]

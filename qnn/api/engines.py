"""Hands `qnn.ptq` the two ways to run a graph."""

from collections.abc import Sequence

from qnn.api.compilation import compile
from qnn.api.interpretation import interpret
from qnn.dtypes import Array
from qnn.ir import Graph
from qnn.ptq.engines import ENGINES, Runner


def _listed(results: Array | tuple[Array, ...]) -> tuple[Array, ...]:
    return results if isinstance(results, tuple) else (results,)


def _native(graph: Graph) -> Runner:
    # Between calls NumPy does most of the work, and executors bring their own parallelism.
    model = compile(graph, threads=1)

    def run(arrays: Sequence[Array]) -> Sequence[Array]:
        if graph.states:
            model.reset()
        return _listed(model(*arrays))

    return run


def _interpreted(graph: Graph) -> Runner:
    return lambda arrays: _listed(interpret(graph, *arrays))


def install() -> None:
    ENGINES.update(native=_native, interpreter=_interpreted)

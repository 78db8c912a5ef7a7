"""`qnn.interpret`."""

import numpy as np
from numpy.typing import ArrayLike

from qnn import interpreter
from qnn.api.arguments import as_arrays, as_seed
from qnn.api.loading import Source, as_graph
from qnn.dtypes import Array
from qnn.ir import Graph
from qnn.ir.measure import check_limits
from qnn.op.nn.random import is_seeded
from qnn.resources import refusing_when_memory_ends
from qnn.transform.canonicalization import canonicalize
from qnn.transform.specialization import bind_sizes, specialize


@refusing_when_memory_ends()
def interpret(
    graph: Graph | Source, *inputs: ArrayLike, seed: int | None = None
) -> Array | tuple[Array, ...]:
    """Run a graph, or anything that `load` takes, in NumPy, from its initial state."""
    graph = as_graph(graph)
    arrays = as_arrays(graph.inputs, inputs)
    states = [state.initial for state in graph.states]
    if seed is not None:
        states[:1] = [as_seed(seed, is_seeded(graph))]
    graph = specialize(graph, bind_sizes(graph, [array.shape for array in arrays]))
    check_limits(graph)
    graph = canonicalize(graph)
    results = interpreter.run(graph, [*arrays, *states])
    outputs = tuple(np.array(result, order="C") for result in results[: len(graph.outputs)])
    return outputs[0] if len(outputs) == 1 else outputs

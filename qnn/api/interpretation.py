"""`qnn.interpret`."""

import numpy as np
from numpy.typing import ArrayLike

from qnn import interpreter
from qnn.dtypes import Array
from qnn.ir import Graph
from qnn.transform.canonicalization import canonicalize
from qnn.transform.specialization import bind_sizes, specialize


def interpret(graph: Graph, *inputs: ArrayLike) -> Array | tuple[Array, ...]:
    """Run a graph in NumPy, from its initial state."""
    arrays = [np.asarray(array) for array in inputs]
    graph = canonicalize(specialize(graph, bind_sizes(graph, [array.shape for array in arrays])))
    results = interpreter.run(graph, [*arrays, *(state.initial for state in graph.states)])
    outputs = tuple(np.array(result, order="C") for result in results[: len(graph.outputs)])
    return outputs[0] if len(outputs) == 1 else outputs

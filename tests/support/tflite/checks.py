"""Compares an imported TFLite model with its oracle."""

import numpy as np

from qnn import interpreter
from qnn.frontend.tflite import import_tflite
from qnn.transform import canonicalize
from tests.support.tflite import oracle
from tests.support.tflite.models import random_array


def interpret_calls(graph, calls):
    """Return the list of outputs for each list of inputs, carrying state between calls."""
    lowered, count = canonicalize(graph), len(graph.outputs)
    state, outputs = [each.initial for each in graph.states], []
    for inputs in calls:
        results = interpreter.run(lowered, [*inputs, *state])
        outputs.append(results[:count])
        state = results[count:]
    return outputs


def random_calls(graph, count=1, seed=0):
    rng = np.random.default_rng(seed)
    return [[random_array(rng, x.shape, x.dtype) for x in graph.inputs] for _ in range(count)]


def assert_same(got, expected, tolerance=0.0):
    """Integers must be equal. Floats may differ by `tolerance` times the largest one."""
    for call, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        for index, (y, wanted) in enumerate(zip(ours, theirs, strict=True)):
            where = f"call {call}, output {index}"
            assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype), where
            if y.dtype.kind == "f" and tolerance:
                largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                np.testing.assert_allclose(y, wanted, 0, tolerance * largest, err_msg=where)
            else:
                np.testing.assert_array_equal(y, wanted, where)


def assert_matches_oracle(data, inputs=None, *, reference="litert", calls=1, tolerance=0.0):
    """Check the interpreter against the oracle, on `inputs` or on `calls` random ones."""
    graph = import_tflite(data, reference=reference)
    fed = random_calls(graph, calls) if inputs is None else [inputs] * calls
    expected = oracle.run_calls(data, fed, reference)
    assert_same(interpret_calls(graph, fed), expected, tolerance)
    return graph

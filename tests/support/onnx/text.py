"""Float ONNX models written as text, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
from onnx import numpy_helper

import qnn
from tests.support.onnx.quantized import session


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def model(inputs, body, outputs="y", opset=20, functions="", **constants):
    """A constant that is a tuple is a shape to fill at random, and one that is a list is int64."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    parsed = onnx.parser.parse_model(
        f"{header} net ({inputs}) => ({outputs}) {{{body}}} {functions}"
    )
    for seed, (name, data) in enumerate(constants.items()):
        array = normal(*data, seed=seed) / 2 if isinstance(data, tuple) else np.asarray(data)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        parsed.graph.initializer.append(numpy_helper.from_array(array, name))
    return parsed


def load(source, **options):
    return qnn.load(source.SerializeToString(), **options)


def assert_agrees(source, *calls, compiled=True, shapes=None):
    """Each call is the list of its inputs, where a tuple is a shape to fill at random."""
    graph, oracle = load(source, shapes=shapes), session(source)
    run = qnn.compile(graph, threads=1) if compiled else lambda *xs: qnn.interpret(graph, *xs)
    for call in calls:
        arrays = [normal(*x, seed=at) if type(x) is tuple else x for at, x in enumerate(call)]
        feed = {value.name: x for value, x in zip(graph.inputs, arrays, strict=True)}
        got = run(*arrays)
        got = got if isinstance(got, tuple) else [got]
        for ours, theirs in zip(got, oracle.run(None, feed), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5, strict=True)
    return graph


def kinds(graph):
    return [node.op.name for node in graph.nodes]

"""Quantizes float graphs for TFLite, and checks the files against the runtimes.

For a longer run of random networks than the tests make:

    python -m tests.support.tflite.export FIRST_SEED LAST_SEED
"""

import sys

import numpy as np
from ai_edge_litert import schema_py_generated as schema

import qnn
from qnn.export.tflite import export_tflite
from qnn.transform.specialization import with_batch_of_one
from tests.support.onnx.random_networks import random_network
from tests.support.tflite import oracle
from tests.support.tflite.checks import assert_same, interpret_calls, random_calls
from tests.support.tflite.models import unpack

_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def quantized(graph, batches, io="int8", **options):
    profile = qnn.ptq.profile(graph, batches, engine="interpreter", progress=False)
    return qnn.ptq.quantize(graph, profile, io=io, arithmetic="tflite", **options)


def operators(data):
    """The name of each operator of the main subgraph."""
    model = unpack(data)
    codes = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes]
    return [_NAMES[codes[each.opcodeIndex]] for each in model.subgraphs[0].operators]


def versions(data):
    codes = unpack(data).operatorCodes
    return {_NAMES[max(c.builtinCode, c.deprecatedBuiltinCode)]: c.version for c in codes}


def float_values(graph):
    """What the graph computes in floats at run time, once it is primitives."""

    def inside(graph):
        yield from (x for x in graph.values() if x.dtype.kind == "f")
        for node in graph.nodes:
            yield from inside(node.op.body) if hasattr(node.op, "body") else ()

    return list(inside(qnn.transform.canonicalize(graph)))


def as_ports(graph, arrays):
    """Real numbers as the graph's inputs take them."""
    pairs = zip(graph.inputs, arrays, strict=True)
    return [x.qtype.from_real(array) if x.qtype else array for x, array in pairs]


def assert_litert_agrees(graph, arrays=None, tolerance=0.0, reference="litert"):
    """On `arrays`, and on random integers. Return the file."""
    data, graph = export_tflite(graph), with_batch_of_one(graph)
    calls = ([as_ports(graph, arrays)] if arrays else []) + random_calls(graph, 2)
    expected = oracle.run_calls(data, calls, reference)
    assert_same(interpret_calls(graph, calls), expected, tolerance)
    return data


def check_random_network(seed, layers=None, **options):
    model, feed = random_network(seed, layers)
    graph, arrays = qnn.load(model.SerializeToString()), list(feed.values())
    result = quantized(graph, [tuple(arrays)], **options)
    assert_litert_agrees(result, arrays)
    exact, (y,) = qnn.interpret(graph, *arrays), result.outputs
    got = qnn.interpret(result, *as_ports(result, arrays))
    error = np.linalg.norm((y.qtype.to_real(got) if y.qtype else got) - exact)
    return result, error / np.linalg.norm(exact)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        options = {"io": ("int8", "uint8", "float")[seed % 3], "per_channel": seed % 5 > 0}
        options["precision"] = "int16" if seed % 4 == 3 else "int8"
        try:
            result, error = check_random_network(seed, **options)
            floats = float_values(result) if options["io"] != "float" else []
            if error > 0.1 or floats:
                print(seed, options, f"error {error:.2f}, {len(floats)} float values")
        except (AssertionError, qnn.QnnError, oracle.Refused) as problem:
            print(seed, options, type(problem).__name__, " ".join(str(problem).split())[:200])

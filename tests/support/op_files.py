"""Takes one op through every way of running and storing a graph."""

import numpy as np
import onnxruntime

import qnn


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def assert_agrees_everywhere(op, arrays, folder):
    """The first operand's leading size is open. ONNX Runtime runs the exported file."""
    shapes = [("n", *arrays[0].shape[1:])[: arrays[0].ndim], *(array.shape for array in arrays[1:])]
    inputs = [qnn.input(f"x{at}", shape, arrays[at].dtype) for at, shape in enumerate(shapes)]
    graph = qnn.Graph(inputs, op.apply(*inputs))
    qnn.save(graph, folder / "op.qnn")
    qnn.save(graph, folder / "op.onnx")
    session = onnxruntime.InferenceSession(str(folder / "op.onnx"))
    feeds = {value.name: array for value, array in zip(inputs, arrays, strict=True)}
    runs = {
        "interpreter": qnn.interpret(qnn.load(folder / "op.qnn"), *arrays),
        "native": qnn.compile(graph)(*arrays),
        "export": session.run(None, feeds),
    }
    for name, results in runs.items():
        for got, wanted in zip(listed(results), listed(op.reference(*arrays)), strict=True):
            assert got.shape == wanted.shape, name
            if got.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, 1e-5, 1e-5, err_msg=name)
            else:
                np.testing.assert_array_equal(got, wanted, name)

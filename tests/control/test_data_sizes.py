"""Sizes that data defines, through every part that reads or rebuilds a graph."""

import pickle

import numpy as np
import onnxruntime
import pytest

import qnn
from qnn.frontend.common.data_sizes import DataSizes, b
from qnn.op import nn
from qnn.transform.simplification import SIMPLIFY
from qnn.transform.specialization import specialize

X = np.arange(24, dtype=np.float32).reshape(6, 4) / 8
W = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


def first_rows():
    """A layer on the first n rows, and 0 to n - 1. No value leads from either to n."""
    x, n, sizes = qnn.input("x", (6, 4), "float32"), qnn.input("n", (), "int32"), DataSizes()
    sizes.define(n + 1)
    count = sizes.define(n, most=6)
    y = nn.Dense()(b.slice(x, 0, 0, count), qnn.const(W, name="w"))
    return qnn.Graph([x, n], [y, b.iota(count)], definitions=sizes.definitions)


def assert_first_rows(run, atol=1e-6):
    for n in (0, 1, 4, 6):
        y, counted = run(X, np.array(n, np.int32))
        np.testing.assert_allclose(y, X[:n] @ W.T, atol=atol, strict=True)
        assert counted.tolist() == list(range(n))


def test_only_a_size_that_is_used_keeps_its_node():
    assert first_rows().defined_sizes == {"size#2"}


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda graph: graph,
        lambda graph: pickle.loads(pickle.dumps(graph)),
        lambda graph: SIMPLIFY(qnn.transform.canonicalize(graph)),
    ],
)
def test_interpreter(rebuild):
    graph = rebuild(first_rows())
    assert_first_rows(lambda *inputs: qnn.interpret(graph, *inputs))


@pytest.mark.parametrize("n", [-1, 7])
def test_a_size_outside_its_bounds_is_refused(n):
    with pytest.raises(qnn.InputError, match=f"a size is {n}; expected 0 to 6"):
        qnn.interpret(first_rows(), X, np.int32(n))


def test_entries_may_be_negative():
    n, sizes = qnn.input("n", (2,), "int64"), DataSizes()
    low, high = sizes.entries(n)
    graph = qnn.Graph([n], [b.iota(high - low)], definitions=sizes.definitions)
    assert qnn.interpret(graph, np.array([-2, 1])).tolist() == [0, 1, 2]


def test_specializing_settles_a_size_whose_data_becomes_constant():
    x, sizes = qnn.input("x", ("length",), "float32"), DataSizes()
    count = sizes.define(b.size(x.shape[0], "int64") >> 1)
    graph = qnn.Graph([x], [b.slice(x, 0, 0, count)], definitions=sizes.definitions)
    graph = specialize(graph, {"length": 7})
    assert (graph.outputs[0].shape, graph.definitions) == ((3,), ())


def test_native_code():
    assert_first_rows(qnn.compile(first_rows()))


def test_archive(tmp_path):
    qnn.save(first_rows(), tmp_path / "model.qnn")
    assert_first_rows(lambda *inputs: qnn.interpret(tmp_path / "model.qnn", *inputs))


def test_onnx_export(tmp_path):
    qnn.save(first_rows(), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_first_rows(lambda x, n: session.run(None, {"x": x, "n": n}))


def test_quantization():
    batches = [(X, np.array(n, np.int32)) for n in (0, 3, 6)]
    profile = qnn.ptq.profile(first_rows(), batches)
    graph = qnn.ptq.quantize(first_rows(), profile)
    assert "qnn.dense" in str(graph)
    assert_first_rows(lambda *inputs: qnn.interpret(graph, *inputs), atol=0.1)

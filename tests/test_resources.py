import gc

import numpy as np
import pytest

import qnn
from qnn.op import prim
from tests.support.small_graphs import affine


def nested(depth):
    x = qnn.input("x", (1,), "int32")
    if depth == 0:
        return qnn.Graph([x], [x + 1])
    return qnn.Graph([x], prim.Scan(nested(depth - 1), 1, carries=1, sequences=0).apply(x))


@pytest.mark.parametrize(
    ("limit", "needed", "graph", "message"),
    [
        ("nodes", 4, nested(3), "has 4 nodes"),
        ("nesting", 3, nested(3), "has 3 levels of nesting"),
        ("rank", 3, affine((1, 1, 1), "int32"), "has 3 dimensions"),
        ("arena_bytes", 400, affine((100,), "int32"), "has 400 bytes"),
    ],
)
def test_each_limit_refuses_and_can_be_raised(limit, needed, graph, message, monkeypatch):
    x = np.zeros(graph.inputs[0].shape, np.int32)
    monkeypatch.setattr(qnn.limits, limit, needed - 1)
    for refused in (lambda: qnn.compile(graph), lambda: qnn.interpret(graph, x)):
        with pytest.raises(qnn.LimitError, match=f"{message}.*qnn.limits.{limit}"):
            refused()
    monkeypatch.setattr(qnn.limits, limit, needed)
    assert qnn.interpret(graph, x).all()


@pytest.mark.parametrize("shape", [(2**20, 2**20), (2**40, 2**40, 0), (2**70,)])
def test_a_huge_tensor_is_refused_before_any_work(shape):
    with pytest.raises(qnn.LimitError, match="the tensor <x"):
        qnn.compile(affine(shape))


def test_constants_that_fit_one_by_one_are_limited_together(monkeypatch):
    b, x = qnn.Builder(), qnn.input("x", (1,), "int32")
    ramps = [prim.Iota(2**16 + index, np.dtype("int32"))() for index in range(8)]
    graph = qnn.Graph([x], [b.gather(ramp, x, 0) for ramp in ramps])
    monkeypatch.setattr(qnn.limits, "arena_bytes", 2**20)
    with pytest.raises(qnn.LimitError, match="constants expand to"):
        qnn.compile(graph)


def test_the_operands_of_a_wide_node_count_as_nodes(monkeypatch):
    x = qnn.input("x", (1,), "int32")
    monkeypatch.setattr(qnn.limits, "nodes", 100)
    with pytest.raises(qnn.LimitError, match="nodes"):
        qnn.compile(qnn.Graph([x], [qnn.Builder().concat([x] * 200, 0)]))


def test_running_out_of_memory_is_a_refusal(monkeypatch):
    x = qnn.input("x", (1,), "int8")
    graph = qnn.Graph([x], [qnn.Builder().broadcast(x, (2**30, 2**30))])
    monkeypatch.setattr(qnn.limits, "arena_bytes", 2**62)
    with pytest.raises(qnn.LimitError, match="out of memory"):
        qnn.interpret(graph, [1])


def test_a_limit_must_be_a_positive_integer(monkeypatch):
    with pytest.raises(qnn.InputError, match="the limit rank is 0"):
        qnn.limits.rank = 0
    monkeypatch.setenv("QNN_MAX_NODES", "many")
    with pytest.raises(qnn.InputError, match="QNN_MAX_NODES is 'many'"):
        qnn.compile(affine())


@pytest.mark.parametrize("threshold", [0, 700, 10**6])
def test_a_compile_leaves_the_collector_as_it_was(threshold):
    before = gc.get_threshold()
    gc.set_threshold(threshold)
    try:
        x = qnn.input("x", (4,), "float32")
        qnn.compile(qnn.Graph([x], [x + 1.0]))
        with pytest.raises(qnn.ModelError):
            qnn.load(b"no model at all")
        assert gc.get_threshold() == (threshold, *before[1:])
    finally:
        gc.set_threshold(*before)

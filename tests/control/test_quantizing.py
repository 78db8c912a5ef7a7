"""Layers in branches and loops are profiled and quantized."""

import attrs
import numpy as np
import pytest

import qnn
from qnn.ir.graph import all_nodes
from tests.control.test_onnx_models import (
    MODELS,
    assert_same,
    branch,
    by_export,
    by_interpreter,
    until,
)
from tests.support.onnx.text import load, normal

LAYER = "mixed = MatMul(h, w) small = Tanh(mixed) "
WITH_LAYERS = {
    "branches": (*MODELS["layers"], 2),
    "a loop": (*until(LAYER + "next = Add(small, two)", "y", "next", "most", most=3, w=(4, 4)), 1),
    "a branch in a loop": (
        *until(
            "early = Less(i, one)"
            + branch(LAYER + "p = Neg(small)", "q = MatMul(h, w)", "next", "early"),
            *("y", "next", "most"),
            most=2,
            one=1,
            w=(4, 4),
        ),
        2,
    ),
}


def float_layers(graph):
    return [node.name for node in all_nodes(graph) if node.op.name in ("nn.matmul", "nn.dense")]


@pytest.mark.parametrize("name", WITH_LAYERS)
def test_layers_in_bodies_compute_on_integers(name, tmp_path):
    source, calls, layers = WITH_LAYERS[name]
    graph = load(source)
    quantized = qnn.ptq.quantize(graph, qnn.ptq.profile(graph, list(map(tuple, calls))))
    assert (len(float_layers(graph)), float_layers(quantized)) == (layers, [])
    for path in (by_interpreter, by_export):
        assert_same(path(quantized, tmp_path), source, calls, atol=0.08)
    assert len(float_layers(qnn.ptq.to_float(quantized))) == layers


def test_a_profile_holds_what_ran():
    source, calls, _ = WITH_LAYERS["branches"]
    x, w = normal(3, 4), normal(4, 5) / 2
    profile = qnn.ptq.profile(load(source), [(x, np.array(True))])
    assert profile.tensors["p"].high == pytest.approx((x @ w).max())
    assert (profile.tensors["p"].counts.sum(), profile.tensors["q"].counts.sum()) == (15, 0)
    assert float_layers(qnn.ptq.quantize(load(source), profile)) == ["q"]
    assert float_layers(qnn.ptq.quantize(load(source), profile, keep_float=["p"])) == ["p", "q"]


def test_a_profile_that_leaves_out_a_body_leaves_it_in_float():
    source, calls, _ = WITH_LAYERS["a loop"]
    profile = qnn.ptq.profile(load(source), list(map(tuple, calls)))
    tensors = {key: each for key, each in profile.tensors.items() if key != "mixed"}
    outer = attrs.evolve(profile, tensors=tensors, channels={}, checksums={})
    assert float_layers(qnn.ptq.quantize(load(source), outer)) == ["mixed"]

"""`quantize_dynamic`, against the float model and against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import qnn
from qnn.export import archive
from qnn.export.onnx import export_onnx
from qnn.op import nn
from qnn.ptq import quantize_dynamic
from tests.support import float_networks as nets
from tests.support.blocked import weight_bytes
from tests.support.onnx.quantized import run_ort


def products():
    """Weights on either side of a product."""
    x = qnn.input("x", (2, 12, 40), "float32")
    right = nn.MatMul()(x, nets.weights("right", 40, 20))
    return qnn.Graph([x], [nn.MatMul()(nets.weights("left", 5, 12), right)])


def windows():
    x = qnn.input("x", ("batch", 9, 8, 6), "float32")
    y = nets.layer("wide", nn.Conv2d((2, 1), (1, 0, 2, 1), (1, 2)), x, 8, 3, 2, 6)
    y = nets.conv("depthwise", y, 8, groups=8)
    return qnn.Graph([x], [nets.layer("strided", nn.Conv2d((2, 2)), y, 4, 1, 1, 8)])


def lstm():
    return nets.recurrent(nn.Lstm())


def loop():
    x, start = qnn.input("x", (3, 2, 8), "float32"), qnn.const(np.zeros((2, 8), "f"))

    def step(carries, entries, _):
        return [nets.dense("cell", nn.Add()(carries[0], entries[0]), 8)], []

    return qnn.Graph([x], qnn.Builder().scan(step, [start], [x])[0])


#: With the error that uniform rounding of normal weights leaves in a layer, times four.
FORMS = [(8, None, 0.03), (8, 32, 0.03), (4, None, 0.4), (4, 16, 0.35)]


@pytest.mark.parametrize("bits, block, bound", FORMS)
@pytest.mark.parametrize("build", [nets.cnn, nets.attention, products, windows, lstm, loop])
def test_layers_stay_near_float_and_run_in_onnx_runtime(build, bits, block, bound):
    graph = build()
    quantized = quantize_dynamic(graph, bits, block)
    assert 0 < nets.error(graph, quantized) < bound
    floats = [
        name for name in nets.op_names(quantized) if name in ("nn.dense", "nn.conv2d", "nn.lstm")
    ]
    assert floats == ["nn.conv2d"] * (build is windows)
    (inputs,) = nets.data(graph, 1, rows=2)
    expected = qnn.interpret(archive.from_bytes(archive.to_bytes(quantized)), *inputs)
    feed = {value.name: x for value, x in zip(graph.inputs, inputs, strict=True)}
    results = run_ort(onnx.load_from_string(export_onnx(quantized)), feed)
    if bits == 4 and block or bits == 8 and not block:
        results = [*results, qnn.compile(quantized)(*inputs)]
    for found in results:
        # A float that differs in its last bit may move one activation by a step.
        assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)


def test_named_layers_stay_in_float():
    quantized = quantize_dynamic(nets.mlp(), 4, keep_float=["y"])
    assert nets.op_names(quantized) == ["qnn.blocked_dense", "nn.relu", "nn.dense"]


def test_each_token_has_its_own_scale():
    graph, x = nets.mlp(), np.random.default_rng(0).normal(size=(4, 8)).astype("f")
    for quantized in (quantize_dynamic(graph), quantize_dynamic(graph, 4, 32)):
        beside_a_loud_one = qnn.interpret(quantized, np.vstack([x, 1e4 * x[:1]]))
        np.testing.assert_array_equal(beside_a_loud_one[:4], qnn.interpret(quantized, x))


@pytest.mark.parametrize("bits", [4, 2])
def test_a_tied_table_is_stored_once(bits):
    ids, table = qnn.input("ids", ("n",), "int64"), nets.weights("table", 1024, 64)
    graph = qnn.Graph([ids], [nn.Dense()(qnn.op.gather(table, ids), table)])
    quantized = quantize_dynamic(graph, bits, 32)
    assert weight_bytes(quantized) == 1024 * 64 * (bits + 0.5) / 8
    assert qnn.ptq.scaling_factors(quantized)["table"].block == 32
    tokens = np.arange(0, 1024, 100)
    assert (qnn.compile(quantized)(tokens).argmax(1) == tokens).all()
    assert nets.op_names(qnn.ptq.to_float(quantized)) == ["prim.gather", "nn.dense"]


@pytest.mark.parametrize("block", [None, 32])
def test_batches_round_against_the_layers_error(block):
    rng, x = np.random.default_rng(0), qnn.input("x", ("batch", 64), "float32")
    graph, mixing = qnn.Graph([x], [nets.dense("y", x, 32)]), rng.normal(size=(6, 64))
    seen, unseen = (
        [((rng.normal(size=(256, 6)) @ mixing + rng.normal(0, 0.1, (256, 64))).astype("f"),)] * 2
        for _ in range(2)
    )
    nearest, rounded = (
        quantize_dynamic(graph, 4, block, batches) for batches in (None, iter(seen))
    )
    assert nets.error(graph, rounded, unseen) < 0.5 * nets.error(graph, nearest, unseen)


def test_dead_and_extreme_channels_keep_their_values():
    x, w = qnn.input("x", (1, 32), "float32"), np.outer([0, 1e-30, 1e-6, 1e20, -1], np.ones(32))
    graph = qnn.Graph([x], [nn.Dense()(x, qnn.const(w, "float32"))])
    for form in ((8, None), (4, None), (4, 16)):
        found = qnn.interpret(quantize_dynamic(graph, *form), np.ones((1, 32), "f"))
        np.testing.assert_allclose(found[0], w.sum(1), rtol=0.01)


def test_what_is_refused_or_doubted():
    for options, message in (({"bits": 3}, "8, 4 or 2"), ({"block": 24}, "a multiple of 16")):
        with pytest.raises(qnn.InputError, match=message):
            quantize_dynamic(nets.mlp(), **options)
    x = qnn.input("x", (1, 2), "float32")
    with pytest.raises(qnn.InputError, match="'y' are not all finite"):
        quantize_dynamic(qnn.Graph([x], [nn.Dense()(x, qnn.const([[1, np.inf]], "f")).named("y")]))
    with pytest.warns(qnn.ptq.QuantizationWarning, match="nothing was quantized"):
        quantize_dynamic(qnn.Graph([x], [nn.Relu()(x)]))

"""Whatever ONNX Runtime's quantizer writes gives ONNX Runtime's results."""

import numpy as np
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

import qnn
from tests.support.onnx.quantized import Net, assert_same, interpret, quantized_by_ort, run_ort
from tests.support.onnx.random_networks import random_network

U8, S8 = QuantType.QUInt8, QuantType.QInt8
#: The layers that ONNX Runtime computes in integers, or elementwise and so reproducibly.
EXACT = [
    *("conv", "depthwise", "conv_relu", "residual", "excite", "swish", "shift", "activation"),
    *("pool", "concat", "split", "pad", "upsample", "interpolate", "softmax", "project", "attend"),
]


def load(model):
    return qnn.load(model.SerializeToString())


def network(seed, **options):
    layers = ["conv", EXACT[seed % len(EXACT)], EXACT[(seed * 7 + 3) % len(EXACT)], "conv"]
    model, feed = random_network(seed, layers, options.pop("opset", 19))
    return quantized_by_ort(model, feed, per_channel=bool(seed % 2), **options), feed


@pytest.mark.parametrize("seed", range(len(EXACT)))
@pytest.mark.parametrize(
    ("form", "activations", "weights"),
    [("QDQ", U8, S8), ("QDQ", U8, U8), ("QOperator", U8, S8), ("QOperator", S8, S8)],
)
def test_static_quantization(form, activations, weights, seed):
    options = {"activation_type": activations, "weight_type": weights}
    model, feed = network(seed, quant_format=QuantFormat[form], **options)
    graph = load(model)
    assert not {"nn.conv2d", "nn.dense", "nn.matmul"} & {node.op.name for node in graph.nodes}
    got = qnn.compile(graph, threads=1).run(feed).values() if seed < 2 else interpret(graph, feed)
    assert_same(got, run_ort(model, feed))


@pytest.mark.parametrize(
    "extra",
    [
        *("ActivationSymmetric", "AddQDQPairToWeight", "DedicatedQDQPair"),
        *("QDQKeepRemovableActivations", "QuantizeBias", "UseQDQContribOps"),
    ],
)
def test_the_options_of_qdq(extra):
    model, feed = random_network(1, ["conv_relu", "residual", "excite", "pool"])
    options = {extra: extra != "QuantizeBias"}
    model = quantized_by_ort(model, feed, activation_type=U8, extra_options=options)
    assert_same(interpret(load(model), feed), run_ort(model, feed))


@pytest.mark.parametrize(
    "layers", [["conv_relu", "pool", "project"], ["split", "softmax", "shift"]]
)
def test_int8_qdq_without_branches(layers):
    model, feed = random_network(2, ["conv", *layers])
    model = quantized_by_ort(model, feed, activation_type=S8)
    assert_same(interpret(load(model), feed), run_ort(model, feed))


@pytest.mark.parametrize(
    ("activations", "weights"),
    [
        (S8, S8),
        (QuantType.QInt16, S8),
        (QuantType.QUInt16, QuantType.QInt16),
        (U8, QuantType.QInt4),
    ],
)
def test_a_layer_that_ort_leaves_in_float_is_within_a_step(activations, weights):
    model, feed = random_network(3, ["concat"], opset=21)
    model = quantized_by_ort(model, feed, activation_type=activations, weight_type=weights)
    graph = load(model)
    assert "qnn.conv2d" in [node.op.name for node in graph.nodes]
    step = max(x.qtype.scale for x in graph.values() if x.qtype and x.data is None)
    (got,), (expected,) = interpret(graph, feed), run_ort(model, feed)
    assert np.abs(got - expected).max() <= step * 1.01
    assert (got != expected).mean() < 0.02


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weights", [U8, S8])
def test_dynamic_quantization(weights, per_channel):
    model, feed = random_network(4, ["conv_relu", "depthwise", "project"][weights is S8 and 2 :])
    model = quantized_by_ort(model, weight_type=weights, per_channel=per_channel)
    got = qnn.compile(load(model), threads=1)(*feed.values())
    np.testing.assert_allclose(got, run_ort(model, feed)[0], atol=1e-5)


def assert_close_after_dynamic_quantization(net, outputs, operator, **options):
    model = net.model(*outputs)
    model = quantized_by_ort(model, extra_options={"DefaultTensorType": 1}, **options)
    assert operator in [node.op_type for node in model.graph.node]
    for got, want in zip(interpret(load(model), net.feed), run_ort(model, net.feed), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5, strict=True)


def floats(rng, *shape):
    return (rng.standard_normal(shape) / 2).astype(np.float32)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_a_dynamic_lstm(direction, per_channel):
    rng, net, count = np.random.default_rng(0), Net(), 1 + (direction == "bidirectional")
    layer = [floats(rng, count, 24, 5), floats(rng, count, 24, 6), floats(rng, count, 48)]
    states = "", net.input(floats(rng, count, 3, 6)), net.input(floats(rng, count, 3, 6))
    x = net.input(floats(rng, 7, 3, 5))
    outputs = net("LSTM", x, *layer, *states, outputs=3, hidden_size=6, direction=direction)
    assert_close_after_dynamic_quantization(
        net, outputs, "DynamicQuantizeLSTM", per_channel=per_channel
    )


@pytest.mark.parametrize("per_channel", [False, True])
def test_fused_attention(per_channel):
    rng, net = np.random.default_rng(0), Net()
    x, mask = net.input(floats(rng, 2, 5, 8)), net.input(np.int32([5, 3]))
    y = net("com.microsoft.Attention", x, floats(rng, 8, 24), floats(rng, 24), mask, num_heads=2)
    assert_close_after_dynamic_quantization(net, [y], "QAttention", per_channel=per_channel)


def test_a_fused_embedding():
    rng, net = np.random.default_rng(0), Net()
    ids = [net.input(rng.integers(0, count, (2, 5), np.int32)) for count in (9, 2)]
    tables = [floats(rng, *shape) for shape in [(9, 8), (7, 8), (2, 8), (8,), (8,)]]
    y, _ = net("com.microsoft.EmbedLayerNormalization", *ids, *tables, outputs=2)
    assert_close_after_dynamic_quantization(net, [y], "QEmbedLayerNormalization", weight_type=U8)

"""Whole models: float, imported from a quantizer, and quantized here."""

import numpy as np
import pytest
from onnxruntime.quantization import QuantType

import qnn
from qnn.op import nn
from tests.support.onnx.export import (
    FORMS,
    SCHEMAS,
    assert_reproduced,
    exported,
    operators,
    random_feed,
)
from tests.support.onnx.quantized import Net, assert_same, interpret, quantized_by_ort, session
from tests.support.onnx.random_networks import LAYERS, random_network


def load(model):
    return qnn.load(model.SerializeToString())


def quantize(graph, feed, **options):
    return qnn.ptq.quantize(graph, qnn.ptq.profile(graph, [feed], engine="interpreter"), **options)


def float_tolerance(graph):
    """None is needed unless a float op remains."""
    return 1e-5 if any(node.op.name.startswith("nn.") for node in graph.nodes) else 0


@pytest.mark.parametrize("layer", LAYERS)
def test_float_layers(layer):
    model, feed = random_network(LAYERS.index(layer), ["conv", layer])
    assert_reproduced(load(model), feed, forms=["qdq"], tolerance=1e-5)


def test_a_channels_first_model_gets_no_transposes_back():
    model, _ = random_network(0, ["conv_relu", "residual", "pool", "excite", "concat", "upsample"])
    assert sorted(operators(exported(load(model)))) == sorted(operators(model))


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize("seed", range(12))
def test_quantized_networks(seed, precision):
    model, feed = random_network(seed)
    graph = quantize(load(model), feed, schema=SCHEMAS[seed % 4], precision=precision)
    assert_reproduced(graph, feed, tolerance=float_tolerance(graph))


@pytest.mark.parametrize("seed", range(8))
def test_a_model_that_ort_quantized_survives_a_round_trip(seed):
    model, feed = random_network(seed, ["conv_relu", "residual", "excite", "project"])
    activations = QuantType.QInt8 if seed % 2 else QuantType.QUInt8
    graph = load(quantized_by_ort(model, feed, activation_type=activations, per_channel=True))
    assert_reproduced(graph, feed)
    for form in FORMS:
        again = load(exported(graph, form=form))
        assert_same(interpret(again, feed), interpret(graph, feed))


def test_dynamic_quantization():
    model, feed = random_network(0, ["conv", "project", "project"])
    graph = load(quantized_by_ort(model, weight_type=QuantType.QUInt8))
    assert operators(exported(graph)).count("DynamicQuantizeLinear") == 3
    assert_reproduced(graph, feed, tolerance=1e-5)


def recurrent_graph(kind, extras=(), **options):
    rng = np.random.default_rng(0)

    def weights(*shape):
        return qnn.const(rng.standard_normal(shape) / 2, "float32")

    x = qnn.input("x", ("time", "batch", 5), "float32")
    layer = kind(extras=extras, **options)
    rows = layer.gates * 4
    start = qnn.op.prim.Broadcast((x.shape[1], 4))(weights(4))
    shapes = layer.shapes(x.shape[1], 4, 4)
    given = [weights(rows, 5), weights(rows, 4), weights(rows), *[start] * len(layer.states)]
    return qnn.Graph([x], layer.apply(x, *given, *(weights(*shapes[name]) for name in extras)))


RECURRENT = {
    "RNN": (nn.Rnn, {"activations": (("relu",),)}),
    "GRU": (nn.Gru, {"reverse": True}),
    "GRU-linear": (nn.Gru, {"extras": ("reset_bias",)}),
    "LSTM": (nn.Lstm, {}),
    "LSTM-peephole": (nn.Lstm, {"extras": ("peephole",), "reverse": True}),
    "Scan-coupled": (nn.Lstm, {"coupled": True, "clip": 1.0}),
    "Scan-projected": (nn.Lstm, {"extras": ("norm_scale", "projection")}),
}


@pytest.mark.parametrize("case", RECURRENT)
def test_float_recurrent_layers(case):
    kind, options = RECURRENT[case]
    graph, rng = recurrent_graph(kind, **options), np.random.default_rng(1)
    assert case.partition("-")[0] in operators(exported(graph))
    feeds = random_feed(graph, rng, time=6, batch=3), random_feed(graph, rng, time=2, batch=1)
    assert_reproduced(graph, *feeds, forms=["qdq"], tolerance=2e-5)


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize("case", ["GRU", "GRU-linear", "LSTM", "LSTM-peephole"])
def test_quantized_recurrent_layers(case, precision):
    kind, options = RECURRENT[case]
    graph, rng = recurrent_graph(kind, **options), np.random.default_rng(1)
    feeds = random_feed(graph, rng, time=6, batch=3), random_feed(graph, rng, time=2, batch=1)
    assert_reproduced(quantize(graph, feeds[0], precision=precision), *feeds)


def transformer_block():
    rng, net = np.random.default_rng(0), Net(20)

    def weights(*shape):
        return (rng.standard_normal(shape) / np.sqrt(shape[0])).astype(np.float32)

    def project(x, inputs=16, outputs=16):
        return net("Add", net("MatMul", x, weights(inputs, outputs)), weights(outputs))

    def heads(x, perm):
        return net("Transpose", net("Reshape", project(x), np.array([0, 0, 2, 8])), perm=perm)

    x = net("Gather", weights(1, 50, 16)[0], net.input(np.zeros((1, 1), np.int64)))
    for axis, name in zip(net.inputs[0].type.tensor_type.shape.dim, ("n", "t"), strict=True):
        axis.dim_param = name
    scores = net("MatMul", heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1]))
    mixed = net("MatMul", net("Softmax", net("Div", scores, 3.0)), heads(x, [0, 2, 1, 3]))
    mixed = net("Reshape", net("Transpose", mixed, perm=[0, 2, 1, 3]), np.array([0, 0, 16]))
    x = net("LayerNormalization", net("Add", x, project(mixed)), weights(16), weights(16))
    return load(net.model(project(net("Gelu", project(x, 16, 32)), 32, 16)))


def test_a_transformer_at_several_lengths():
    graph, rng = transformer_block(), np.random.default_rng(0)
    feeds = [{"x0": rng.integers(0, 50, shape)} for shape in [(2, 7), (1, 3)]]
    assert_reproduced(graph, *feeds, forms=["qdq"], tolerance=1e-5)
    assert_reproduced(quantize(graph, feeds[0]), *feeds, tolerance=1e-5)


def test_an_open_image_size_under_same_padding():
    rng, net = np.random.default_rng(0), Net()
    x = net.input(np.zeros((1, 2, 1, 1), np.float32))
    for axis, name in zip(net.inputs[0].type.tensor_type.shape.dim[2:], "hw", strict=True):
        axis.dim_param = name
    window = {"auto_pad": "SAME_UPPER", "strides": [2, 2]}
    y = net("Conv", x, rng.standard_normal((4, 2, 3, 3)).astype(np.float32), **window)
    graph = load(net.model(net("MaxPool", y, kernel_shape=[3, 3], **window)))
    feeds = random_feed(graph, rng, h=9, w=8), random_feed(graph, rng, h=6, w=11)
    assert_reproduced(graph, *feeds, forms=["qdq"], tolerance=1e-5)
    assert_reproduced(quantize(graph, feeds[0]), *feeds)


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize(
    "name", ["mnist_float.onnx", "micro_kws_float.onnx", "mlperf_resnet8_float.tflite"]
)
def test_real_models_under_every_schema(corpus, name, precision):
    graph, rng = qnn.load(corpus / "models" / name), np.random.default_rng(0)
    feed = random_feed(graph, rng, batch=2)
    profile = qnn.ptq.profile(graph, [feed], engine="interpreter")
    for schema in SCHEMAS:
        # Integer ports keep the last softmax in integers, where the two runtimes agree to the bit.
        quantized = qnn.ptq.quantize(graph, profile, schema=schema, precision=precision, io="int8")
        (x,) = quantized.inputs
        assert_reproduced(quantized, {x.name: x.qtype.from_real(feed[x.name])})


@pytest.mark.parametrize("name", ["mlperf_kws_int8.tflite", "mlperf_ad01_int8.tflite"])
def test_a_tflite_model_stays_close(corpus, name):
    graph = qnn.load(corpus / "models" / name)
    feed = random_feed(graph, np.random.default_rng(0), batch=1)
    with pytest.warns(UserWarning, match="cannot express the rounding rule"):
        (got,) = session(exported(graph)).run(None, feed)
    (wanted,) = interpret(graph, feed)
    assert got.dtype == wanted.dtype
    assert np.abs(got.astype(int) - wanted).max() <= 2

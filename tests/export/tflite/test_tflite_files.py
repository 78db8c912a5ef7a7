"""The form of a TFLite file that qnn writes, and what it refuses to write."""

import attrs
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import qnn
from qnn.export.tflite import export_tflite
from qnn.op import nn, prim
from tests.support import float_networks as nets
from tests.support.onnx.random_networks import random_network
from tests.support.tflite.export import assert_litert_agrees, operators, quantized, versions

BYTE = qnn.QType("int8", 0.5)


def test_a_network_is_ordinary_operators_with_their_versions():
    data = export_tflite(quantized(nets.cnn(), nets.data(nets.cnn())))
    layers = ["CONV_2D"] * 3 + ["ADD", "MAX_POOL_2D", "RESHAPE", "FULLY_CONNECTED"]
    assert operators(data) == layers
    assert versions(data) == dict(zip(layers[2:], (6, 2, 2, 1, 4), strict=True))


def test_the_signature_has_the_names_of_the_ports(tmp_path):
    graph = quantized(nets.attention(), nets.data(nets.attention()), io="float")
    qnn.save(graph, path := tmp_path / "m.tflite")
    model = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    ports = {"inputs": ["mask", "x"], "outputs": ["y"]}
    assert model.get_signature_list() == {"serving_default": ports}
    ((x, mask),) = nets.data(graph, 1)
    got = model.get_signature_runner()(mask=mask, x=x)["y"]
    np.testing.assert_array_equal(got, qnn.interpret(graph, x, mask))
    np.testing.assert_array_equal(got, qnn.interpret(qnn.load(path), x, mask))


def test_weights_are_aligned():
    graph = quantized(nets.cnn(), nets.data(nets.cnn()))
    data = export_tflite(graph)
    weights = [x.data.tobytes() for x in graph.values() if x.data is not None and x.rank > 1]
    assert len(weights) == 4 and [data.index(each) % 16 for each in weights] == [0] * 4


@pytest.mark.parametrize("seed", range(10))
def test_a_float_graph_is_written_too(seed):
    model, feed = random_network(
        seed, ["conv", ("pool", "deconv", "interpolate")[seed % 3], "attend"]
    )
    assert_litert_agrees(qnn.load(model.SerializeToString()), list(feed.values()), tolerance=1e-4)


def test_outputs_that_no_operator_makes():
    x = qnn.input("x", (2,), BYTE)
    y = qnn.op.relu(x).named("y")
    assert_litert_agrees(qnn.Graph([x], [x, y, qnn.const([1, 2], BYTE), y.named("again")]))


@pytest.mark.parametrize(
    "name",
    [
        "mlperf_kws_int8",
        "yunet_face_int8",
        "mlperf_streaming_wakeword_int8",
        "derived_mlperf_resnet8_int16x8",
        "coral_mobilenet_v1_025_128_uint8",
    ],
)
def test_an_imported_model_is_written_back(corpus, name):
    assert_litert_agrees(qnn.load(corpus / f"models/{name}.tflite"))


def test_a_plugin_op_is_written_through_its_lowering():
    @qnn.define_op("test.tflite_twice")
    @attrs.frozen
    class Twice(qnn.Op):
        def infer(self, x):
            return x

    @qnn.lowering(Twice)
    def add_to_itself(b, op, x):
        return qnn.op.add(x, x, x.qtype, rounding=qnn.Rounding.TFLITE_DOUBLE)

    x = qnn.input("x", (5,), BYTE)
    assert operators(assert_litert_agrees(qnn.Graph([x], [Twice()(x)]))) == ["ADD"]


@pytest.mark.parametrize(
    ("dtype", "build", "message"),
    [
        ("float32", nn.Erf(), "nn.erf 'y' to TFLite: no builtin operator"),
        ("float32", prim.Cast("int8"), "prim.cast 'y' .* cannot saturate"),
        ("uint32", lambda x: prim.Min()(x, x), "prim.min 'y' .* signed integers"),
        ("float32", lambda x: nn.NonZero().apply(qnn.op.reshape(x, (4,)))[0], "nn.non_zero 'y'"),
        (BYTE, lambda x: qnn.op.add(x, x, BYTE), "qnn.add 'y' .* arithmetic=\"tflite\""),
        (qnn.QType("int8", 0.1), qnn.op.dequantize, "scales as float32"),
        (BYTE, lambda x: qnn.op.dense(x, qnn.const(np.eye(4), BYTE)), "qnn.dense 'y'"),
    ],
)
def test_what_tflite_cannot_compute_is_refused_by_name(dtype, build, message, tmp_path):
    x = qnn.input("x", (1, 4), dtype)
    with pytest.raises(qnn.UnsupportedError, match=message):
        qnn.save(qnn.Graph([x], [build(x).named("y")]), tmp_path / "m.tflite")
    assert not list(tmp_path.iterdir())


def test_the_other_arithmetic_is_refused_with_the_cure():
    with pytest.raises(qnn.UnsupportedError, match='quantize with arithmetic="tflite"'):
        export_tflite(qnn.ptq.quantize(*nets.profiled(nets.mlp)))


def test_an_open_size_other_than_the_batch_must_be_pinned():
    x = qnn.input("x", (1, "length"), "float32")
    with pytest.raises(qnn.InputError, match="'x' has the open shape"):
        export_tflite(qnn.Graph([x], [nn.Relu()(x)]))


def test_an_onnx_classifier_transposes_only_its_input():
    x = qnn.input("x", (2, 3, 4, 5), "float32")
    features = nets.conv("conv", prim.Transpose((0, 2, 3, 1))(x), 6)
    rows = prim.Reshape((2, -1))(prim.Transpose((0, 3, 1, 2))(features))
    graph = qnn.Graph([x], [nets.dense("fc", rows, 7).named("y")])
    data = assert_litert_agrees(quantized(graph, nets.data(graph)))
    assert operators(data) == ["TRANSPOSE", "CONV_2D", "RESHAPE", "FULLY_CONNECTED"]


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("taps", [1, 2, 3, 4])
def test_a_transposed_convolution_with_any_padding(stride, taps):
    x = qnn.input("x", (1, 6, 5, 2), "float32")
    w = qnn.const(np.random.default_rng(0).normal(size=(3, taps, taps, 2)), "float32")
    cuts = [(top, 0, bottom, -bottom) for top in (0, 1, 2) for bottom in (-3, -1, 0, 1, 2)]
    cuts += [(cut, cut, cut, cut) for cut in (1, 2)]
    layers = (nn.Conv2dTranspose((stride, stride), each) for each in cuts)
    graph = qnn.Graph([x], [layer(x, w, qnn.const([1, 2, 3], "float32")) for layer in layers])
    assert_litert_agrees(quantized(graph, nets.data(graph)))

"""What `quantize(arithmetic="tflite")` makes is integers only, and LiteRT gives the same ones."""

import re

import numpy as np
import pytest

import qnn
from qnn.op import nn, prim
from tests.support import float_networks as nets
from tests.support.onnx.random_networks import LAYERS
from tests.support.tflite import oracle
from tests.support.tflite.export import (
    as_ports,
    assert_litert_agrees,
    check_random_network,
    float_values,
    operators,
    quantized,
)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_each_layer(layer, precision):
    result, error = check_random_network(len(layer), ["conv", layer], precision=precision)
    assert error < 0.06 and not float_values(result)


@pytest.mark.parametrize("seed", range(24))
def test_random_networks(seed):
    io = ("int8", "uint8", "float")[seed % 3]
    precision = "int16" if seed % 4 == 3 else "int8"
    result, error = check_random_network(seed, io=io, precision=precision, per_channel=seed % 5 > 0)
    assert error < 0.1 and (io == "float" or not float_values(result))


def positive(x):
    return nn.Add()(nn.Abs()(x), qnn.const(1, "float32"))


FUNCTIONS = {
    "ADD": nn.HardSigmoid(),
    "ARG_MAX": nn.ArgMax(1),
    "DIV": lambda x: nn.Div()(x, positive(x)),
    "EXP": nn.Exp(),
    "GATHER": nn.Erf(),
    "GELU": nn.Gelu(),
    "LOG": lambda x: nn.Log()(positive(x)),
    "LOG_SOFTMAX": nn.LogSoftmax(0),
    "MAXIMUM": lambda x: nn.Maximum()(x, nets.dense("other", x, 8)),
    "MIRROR_PAD": nn.Pad([(0, 0), (2, 3)], "reflect"),
    "MUL": lambda x: nn.Neg()(nn.Div()(nn.Square()(x), qnn.const(3, "float32"))),
    "PADV2": nn.Pad([(1, 0), (0, 2)], value=0.5),
    "REDUCE_MIN": nn.ReduceMin([1]),
    "RSQRT": nn.LayerNorm(),
    "SQUARED_DIFFERENCE": lambda x: nn.SquaredDifference()(x, nets.dense("other", x, 8)),
    "STRIDED_SLICE": prim.Slice((0, 7), (16, 4), (1, -2)),
    "SUM": nn.Sum([1], keepdims=True),
}


@pytest.mark.parametrize("operator", FUNCTIONS)
def test_each_function(operator):
    x = qnn.input("x", (16, 8), "float32")
    graph = qnn.Graph([x], [FUNCTIONS[operator](nets.dense("fc", x, 8))])
    (batch,) = nets.data(graph, 1)
    result = quantized(graph, [batch])
    assert operator in operators(assert_litert_agrees(result, batch)) and not float_values(result)
    exact, got = qnn.interpret(graph, *batch), qnn.interpret(result, *as_ports(result, batch))
    got = result.outputs[0].qtype.to_real(got) if result.outputs[0].qtype else got
    assert np.linalg.norm(got - exact) <= 0.05 * np.linalg.norm(exact)
    if operator != "GATHER":  # TFLite has no erf of floats
        assert_litert_agrees(graph, batch, tolerance=1e-5)


@pytest.mark.parametrize("operator", FUNCTIONS)
def test_each_function_in_16_bits(operator):
    x = qnn.input("x", (16, 8), "float32")
    graph = qnn.Graph([x], [FUNCTIONS[operator](nets.dense("fc", x, 8))])
    (batch,) = nets.data(graph, 1)
    result = quantized(graph, [batch], io="float", precision="int16")
    assert_litert_agrees(result, batch)
    exact, got = qnn.interpret(graph, *batch), qnn.interpret(result, *batch)
    assert np.linalg.norm(got - exact) <= 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize("op", [nn.Lstm(), nn.Lstm(reverse=True, extras=("lengths",)), nn.Gru()])
def test_a_recurrent_layer_is_unrolled(op):
    graph = nets.recurrent(op)
    batches = nets.data(graph, 8)
    result = quantized(graph, batches)
    assert "WHILE" not in operators(assert_litert_agrees(result, batches[0]))
    got = result.outputs[0].qtype.to_real(qnn.interpret(result, *as_ports(result, batches[0])))
    exact = qnn.interpret(graph, *batches[0])
    assert np.linalg.norm(got - exact) < 0.03 * np.linalg.norm(exact) and not float_values(result)


@pytest.mark.parametrize("reference", ["litert", "tflite-micro"])
def test_state_is_integers_and_becomes_a_variable(reference):
    x, past = qnn.input("x", (1, 1, 2, 4), "float32"), qnn.input("past", (1, 1, 2, 4), "float32")
    update = nets.conv("a", x, 4)
    y = nets.conv("y", prim.Concat(1)(past, update), 3)
    graph = qnn.Graph([x], [y], [qnn.ir.State(past, update, np.ones(past.shape, "f"))])
    result = quantized(graph, nets.data(graph))
    assert not float_values(result)
    assert "READ_VARIABLE" in operators(assert_litert_agrees(result, reference=reference))


@pytest.mark.parametrize("options", [{"keep_int16": ["grouped"]}, {"lower": ["conv2d", "dense"]}])
def test_mixed_and_lowered_layers(options):
    graph = nets.cnn()
    result = quantized(graph, nets.data(graph), **options)
    assert_litert_agrees(result)
    assert not float_values(result)


def test_a_layer_kept_in_float_is_a_float_operator():
    graph = nets.mlp()
    result = quantized(graph, nets.data(graph), io="float", keep_float=["y"])
    data = assert_litert_agrees(result, tolerance=1e-5)
    assert operators(data) == ["QUANTIZE", "FULLY_CONNECTED", "DEQUANTIZE", "FULLY_CONNECTED"]


def test_a_masked_softmax_stays_in_float():
    b, x, ids = qnn.Builder(), qnn.input("x", (4, 8), "float32"), qnn.input("ids", (4, 8), "int64")
    ignored = b.cast(b.lt(ids + 1, 1) | b.eq(ids, 5), "float32")
    scores = nn.Add()(nets.dense("fc", x, 8), nn.Mul()(ignored, qnn.const(-1e9, "float32")))
    graph = qnn.Graph([x, ids], [nets.dense("y", nn.Softmax()(scores), 3)])
    rng = np.random.default_rng(0)
    batch = rng.normal(size=(4, 8)).astype("f"), rng.integers(-2, 9, (4, 8))
    result = quantized(graph, [batch], io="float")
    assert nets.float_ops(result) == ["nn.add", "nn.mul", "nn.softmax"]
    assert nets.error(graph, result, [batch]) < 0.03
    assert_litert_agrees(result, batch, tolerance=0.01)


@pytest.mark.parametrize("arithmetic", ["onnxruntime", "tflite"])
@pytest.mark.parametrize("io", ["int8", "uint8"])
@pytest.mark.parametrize("build", [nets.cnn, nets.attention])
def test_ports_keep_their_names_and_hold_their_parameters(build, io, arithmetic):
    graph, profile = nets.profiled(build)
    result = qnn.ptq.quantize(graph, profile, io=io, arithmetic=arithmetic)
    ports = zip((*graph.inputs, *graph.outputs), (*result.inputs, *result.outputs), strict=True)
    assert all((x.name, x.shape, io) == (y.name, y.shape, y.qtype.dtype) for x, y in ports)
    (batch,) = nets.data(graph, 1)
    got = result.outputs[0].qtype.to_real(qnn.interpret(result, *as_ports(result, batch)))
    exact = qnn.interpret(graph, *batch)
    assert np.linalg.norm(got - exact) < 0.08 * np.linalg.norm(exact)


def classifier():
    x = qnn.input("x", (1, 8, 8, 3), "float32")
    stem = nn.HardSwish()(nets.conv("stem", x, 8))
    total = nn.Relu()(nn.Add()(stem, nets.conv("depthwise", stem, 8, groups=8)))
    pooled = nn.Mean((1, 2))(nn.AveragePool2d((3, 3), (2, 2))(total))
    return qnn.Graph([x], [nn.Softmax()(nets.dense("logits", pooled, 10))])


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize("triple", ["thumbv7em-none-eabi", "thumbv7em-none-eabihf"])
def test_a_microcontroller_build_has_no_float_arithmetic(triple, precision, tmp_path, monkeypatch):
    from qnn.codegen.aot import objects

    texts, module = [], objects.module
    monkeypatch.setattr(objects, "module", lambda bundle: texts.append(module(bundle)) or texts[-1])
    result = quantized(classifier(), nets.data(classifier()), precision=precision)
    built = qnn.build(result, tmp_path, triple=triple)
    assert texts and not re.findall(r".*\b(?:float|double)\b.*", texts[0])
    assert not re.findall(rb"__aeabi_(?:[fd]\w+|\w+2[fd])", built.object_file.read_bytes())


def test_compiled_code_and_both_runtimes_agree():
    result = quantized(classifier(), batches := nets.data(classifier()))
    data, inputs = assert_litert_agrees(result), as_ports(result, batches[0])
    np.testing.assert_array_equal(qnn.compile(result)(*inputs), oracle.run(data, inputs)[0])
    micro = qnn.interpret(qnn.load(data, reference="tflite-micro"), *inputs)
    np.testing.assert_array_equal(micro, oracle.run(data, inputs, "tflite-micro")[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"io": "int16"}, "io is 'int16'; expected one of float, int8, uint8"),
        ({"arithmetic": "tvm"}, "arithmetic is 'tvm'; expected one of onnxruntime, tflite"),
        ({"arithmetic": "tflite", "schema": "symmetric_with_uint8"}, "no uint8 beside int8"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(qnn.InputError, match=message):
        qnn.ptq.quantize(*nets.profiled(nets.mlp), **options)


def test_the_graph_is_stored_and_goes_back_to_float(tmp_path):
    result = quantized(classifier(), batches := nets.data(classifier()))
    qnn.save(result, tmp_path / "m.qnn")
    assert str(qnn.load(tmp_path / "m.qnn")) == str(result)
    assert nets.error(classifier(), qnn.ptq.to_float(result), batches) < 0.02


def test_a_divisor_that_rounds_to_zero_does_not_stop_litert():
    x = qnn.input("x", (16, 8), "float32")
    norm = nn.Clip(1e-6)(nn.Sqrt()(nn.Sum([1], keepdims=True)(nn.Square()(x))))
    graph = qnn.Graph([x], [nn.Div()(x, norm)])
    result = quantized(graph, nets.data(graph))
    silence = as_ports(result, [np.zeros((16, 8), np.float32)])
    (expected,) = oracle.run(assert_litert_agrees(result), silence)
    np.testing.assert_array_equal(qnn.interpret(result, *silence), expected)
    assert not result.outputs[0].qtype.to_real(expected).any()

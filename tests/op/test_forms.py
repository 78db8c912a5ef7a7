"""The registry of quantized forms, and the key that says whose arithmetic an op follows."""

import numpy as np
import pytest

import qnn
from qnn import Rounding
from qnn.op import nn
from qnn.op.forms import remove_form
from qnn.op.lowering import remove_lowering
from qnn.op.quantized.arithmetic import Add
from qnn.op.quantized.layers.linear import Dense
from qnn.op.quantized.sigmoids import Tanh
from qnn.op.quantized.softmax import Softmax
from qnn.op.runtimes import arithmetic_of
from qnn.transform.qdq import QDQ

BYTE = qnn.QType("int8", 0.1)


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (Add(BYTE), None),
        (Add(BYTE, Rounding.UPWARD), None),
        (Add(BYTE, Rounding.FLOAT64_AWAY), None),
        (Add(BYTE, Rounding.FLOAT32_EVEN), "onnxruntime"),
        (Add(BYTE, Rounding.TFLITE_DOUBLE), "tflite"),
        (Dense(out=BYTE, rounding=Rounding.FLOAT64_AWAY), "tflite"),
        (Tanh(BYTE), None),
        (Tanh(BYTE, "litert"), "tflite"),
        (Tanh(BYTE, "tflite-micro"), "tflite-micro"),
        (Softmax(BYTE, rounding=Rounding.TFLITE_DOUBLE, float32_tables=True), "tflite-micro"),
        (qnn.op.ort.activation.Squash("tanh", BYTE), "onnxruntime"),
        (qnn.op.hybrid.HybridDense(), "tflite"),
    ],
)
def test_the_key_follows_from_the_attrs(op, expected):
    assert arithmetic_of(op) == expected


def test_a_lowering_sees_only_the_ops_of_its_arithmetic():
    seen = []

    @qnn.lowering(Tanh, arithmetic="tflite")
    def watch(b, op, x):
        seen.append(op.kernel)
        return b.decline("only watches")

    try:
        x = qnn.input("x", (2,), BYTE)
        results = [Tanh(BYTE, kernel)(x) for kernel in (None, "litert", "tflite-micro")]
        qnn.transform.canonicalize(qnn.Graph([x], results))
    finally:
        remove_lowering(watch)
    assert seen == ["litert", "tflite-micro"]


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: qnn.lowering(Add, arithmetic="tvm"), "arithmetic is 'tvm'"),
        (lambda: qnn.quantized_form(nn.Add, arithmetic="tvm"), "arithmetic is 'tvm'"),
        (lambda: qnn.quantized_form(nn.Add, role="dear"), "role is 'dear'"),
        (lambda: qnn.quantized_form("nn.ad"), "not an op class"),
    ],
)
def test_a_misspelt_registration_is_refused(register, message):
    with pytest.raises(qnn.GraphError, match=message):
        register()


@pytest.fixture
def form_of_neg():
    added = []

    def register(function, **options):
        added.append(qnn.quantized_form(nn.Neg, **options)(function))

    yield register
    for function in added:
        remove_form(function)


def subtract_from_zero(b, op, x):
    return qnn.op.sub(qnn.const(0, BYTE), x, b.out, rounding=b.rounding)


def quantized_kinds():
    x = qnn.input("x", (8,), "float32")
    graph = qnn.Graph([x], [nn.Neg()(x)])
    profile = qnn.ptq.profile(graph, [np.linspace(-1, 1, 8, dtype="f4")], engine="interpreter")
    return [node.op.name for node in qnn.ptq.quantize(graph, profile).nodes]


def test_one_form_serves_the_quantizer_and_qdq_recognition(form_of_neg):
    x = qnn.input("x", (8,), BYTE)
    y = qnn.op.quantize(nn.Neg()(qnn.op.dequantize(x)), BYTE, rounding=Rounding.FLOAT32_EVEN)
    assert quantized_kinds() == ["nn.neg"]
    form_of_neg(subtract_from_zero)
    assert "qnn.sub" in quantized_kinds()
    assert [node.op.name for node in QDQ(qnn.Graph([x], [y])).nodes] == ["qnn.sub"]


@pytest.mark.parametrize("options", [{"arithmetic": "tflite"}, {"role": "fragile"}])
def test_a_form_is_used_only_where_it_says(form_of_neg, options):
    form_of_neg(subtract_from_zero, **options)
    assert quantized_kinds() == ["nn.neg"]


def test_a_form_that_returns_another_shape_is_named(form_of_neg):
    form_of_neg(lambda b, op, x: b.reshape(x, (2, 4)))
    with pytest.raises(qnn.GraphError, match="the quantized form .*lambda.* of nn.neg"):
        quantized_kinds()

"""ONNX's integers have no scales of their own. Each reader says what they mean, if anything."""

import numpy as np
import onnx.parser
import pytest

import qnn
from tests.support.onnx.quantized import session


@pytest.mark.parametrize(
    ("body", "is_typed"),
    [
        ("y = DequantizeLinear(x, s, z)", True),
        ("t = Transpose(x) y = DequantizeLinear(t, s, z)", True),
        ("a = DequantizeLinear(x, s, z) b = DequantizeLinear(x, s, z) y = Sub(a, b)", True),
        ("a = DequantizeLinear(x, s, z) b = DequantizeLinear(x, s) y = Sub(a, b)", False),
        ("a = DequantizeLinear(x, s, z) b = Cast<to = 1>(x) y = Sub(a, b)", False),
        ("y = DequantizeLinear(x, scales)", False),
        ("y = Cast<to = 1>(x)", False),
    ],
)
def test_the_type_of_an_input(body, is_typed):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        g (uint8[2, 2] x) => (float[2, 2] y)
        <float s = {{0.5}}, uint8 z = {{3}}, float[2] scales = {{1, 2}}> {{ {body} }}""")
    graph, x = qnn.load(model.SerializeToString()), np.uint8([[0, 3], [200, 255]])
    assert graph.inputs[0].qtype == (qnn.QType("uint8", 0.5, 3) if is_typed else None)
    np.testing.assert_array_equal(qnn.interpret(graph, x), session(model).run(None, {"x": x})[0])


@pytest.mark.parametrize(
    "body",
    [
        "BitwiseNot(a)",
        "Neg(a)",
        "Mod(a, b)",
        "Max(a, b)",
        "ScatterElements(a, at, b)",
        'ScatterElements<reduction = "max">(a, at, b)',
        "ScatterND(a, at, b)",
    ],
)
def test_any_operator_takes_the_results_of_quantize(body):
    at = "int64[2, 1] at" if "ND" in body else "int64[2] at"
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 19]>
        g (float[2] x) => (int8[2] y)
        <float s = {{0.5}}, float t = {{0.25}}, int8 z = {{3}}, {at} = {{1, 0}}>
        {{ a = QuantizeLinear(x, s, z) b = QuantizeLinear(x, t, z) y = {body} }}""")
    x = np.float32([-20, 7])
    (expected,) = session(model).run(None, {"x": x})
    np.testing.assert_array_equal(qnn.interpret(model.SerializeToString(), x), expected)

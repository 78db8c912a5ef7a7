"""An integer input has a QType only where every reader agrees on one."""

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

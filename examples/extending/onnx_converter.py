"""Imports an ONNX operator of a custom domain, and overrides a built-in one where it can do better.

Run it with `python examples/extending/onnx_converter.py`.
"""

import numpy as np
import onnx.parser

import qnn
from qnn.frontend.onnx import converter
from qnn.op import nn


@converter("com.acme.Swish")
def swish(call):
    """x * sigmoid(beta * x)."""
    x, beta = call.value(0), call.number("beta", 1.0)
    return nn.Mul()(x, nn.Sigmoid()(nn.Mul()(x, qnn.const(beta, "float32"))))


@converter("Pow")
def fourth_power(call):
    x, exponent = call.value(0), call.value(1).data
    if x.dtype != np.float32 or exponent is None or exponent.shape != () or exponent != 4:
        return call.decline("the exponent is not 4")
    square = nn.Mul()(x, x)
    return nn.Mul()(square, square)


MODEL = """
<ir_version: 9, opset_import: ["": 18, "com.acme": 1]>
example (float[5] x) => (float[5] y, float[5] fourth, float[5] cube)
<float four = {4}, float three = {3}>
{
    y = com.acme.Swish<beta = 1.5>(x)
    fourth = Pow(x, four)
    cube = Pow(x, three)
}
"""


def main():
    graph = qnn.load(onnx.parser.parse_model(MODEL).SerializeToString())
    print(graph)
    assert graph.outputs[1].node.inputs[0].node.name == "fourth/mul"

    x = np.linspace(-2, 2, 5, dtype=np.float32)
    expected = [x / (1 + np.exp(-1.5 * x)), x**4, x**3]
    np.testing.assert_allclose(qnn.compile(graph)(x), expected, rtol=1e-5)
    print("The compiled model agrees with NumPy.")


if __name__ == "__main__":
    main()

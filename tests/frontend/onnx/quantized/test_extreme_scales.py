"""The QLinear kernels keep their float32 arithmetic over the whole range of scales."""

import numpy as np
import pytest

import qnn
from tests.support.onnx.quantized import Net, assert_same, run_ort

#: For the exponent e, those of each operand's scale and then of the result's; and the attributes.
OPERATORS = {
    "QLinearAdd": (lambda e: (e, e, e + 1), {}),
    "QLinearMul": (lambda e: (e, -5, e), {}),
    "QLinearGlobalAveragePool": (lambda e: (e, e), {}),
    "QLinearAveragePool": (lambda e: (e, e), {"kernel_shape": [2, 2]}),
    "QLinearLeakyRelu": (lambda e: (e, e + 1), {"alpha": 0.5}),
    "QLinearSoftmax": (lambda e: (e, -8), {"opset": 13, "axis": -1}),
    "QLinearSigmoid": (lambda e: (e, -8), {}),
}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("operator", OPERATORS)
def test_the_result_is_that_of_ort(operator, dtype):
    rng, net, outputs = np.random.default_rng(0), Net(), []
    exponents, attributes = OPERATORS[operator]
    for exponent in (-135, -100, -45, 45, 100):
        operands = []
        for each in exponents(exponent):
            data = rng.integers(0, 256, (2, 64, 2, 6)).astype(dtype)
            operands += [data, 1.25 * 2.0**each, dtype(rng.integers(50) * 2 + 1)]
        del operands[-3]
        operands[:-2:3] = map(net.input, operands[:-2:3])
        outputs.append(net(f"com.microsoft.{operator}", *operands, **attributes))
    model = net.model(*outputs)
    compiled = qnn.compile(qnn.load(model.SerializeToString()), threads=1)
    assert_same(compiled(*net.feed.values()), run_ort(model, net.feed))

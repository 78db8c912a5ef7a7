"""QDQ graphs as training frameworks write them, where ONNX Runtime's optimizer has a say."""

import numpy as np
import pytest

import qnn
from tests.support.onnx.quantized import Net, assert_same, interpret, run_ort


class Pairs(Net):
    def __init__(self, dtype):
        super().__init__(opset=19)
        self.rng, self.dtype = np.random.default_rng(0), dtype

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32) / 3

    def q(self, x, scale=0.02):
        """Round scales make ties common."""
        return self.pair(x, scale, self.dtype(131 if self.dtype is np.uint8 else 3))

    def weights(self, *shape):
        return self.pair(self.constant(self.floats(*shape)), 0.01, np.int8(0))

    def conv(self, x):
        return self("Conv", x, self.weights(4, 4, 1, 1), self.floats(4))

    def rows(self, x):
        return self.q(self("Reshape", x, np.array([-1, 8])))

    def cast_pair(self, x):
        parameters = self.constant(0.03), self.constant(self.dtype(5))
        q = self("QuantizeLinear", x, *parameters)
        q = self("Cast", q, to=2 if self.dtype is np.uint8 else 3)
        return self("DequantizeLinear", q, *parameters)

    def batch_norm(self, x):
        return self("BatchNormalization", x, *(self.floats(4) + 2 for _ in range(4)))


PATTERNS = {
    "float bias": lambda n, x: n.conv(x),
    "float weights": lambda n, x: n("Conv", x, n.floats(4, 4, 1, 1), n.floats(4)),
    "float weights, batch norm": lambda n, x: n.batch_norm(n("Conv", x, n.floats(4, 4, 1, 1))),
    "relu that clips": lambda n, x: n("Relu", n.conv(x)),
    "clip that does nothing": lambda n, x: n("Clip", n.conv(x), -9.0, 9.0),
    "pool before the quantize": lambda n, x: n("MaxPool", n.conv(x), kernel_shape=[2, 2]),
    "pool after the dequantize": lambda n, x: n.conv(n("MaxPool", x, kernel_shape=[2, 2])),
    "reshape before the quantize": lambda n, x: n("Reshape", n.conv(x), np.array([2, -1])),
    "gemm": lambda n, x: n("Gemm", n.rows(x), n.weights(5, 8), n.floats(5), transB=1),
    "gemm, float weights": lambda n, x: n("Gemm", n.rows(x), n.floats(8, 5), n.floats(5)),
    "matmul and bias": lambda n, x: n("Add", n("MatMul", n.rows(x), n.weights(8, 5)), n.floats(5)),
    "stacked matmul and bias": lambda n, x: n("Add", n("MatMul", x, n.weights(8, 5)), n.floats(5)),
    "transposed weights": lambda n, x: n("MatMul", x, n("Transpose", n.weights(5, 8))),
    "add": lambda n, x: n("Add", x, n.q(n.input(n.floats(2, 4, 16, 8)), 0.01)),
    "add, relu": lambda n, x: n("Relu", n("Add", x, n.q(n.input(n.floats(2, 4, 16, 8)), 0.01))),
    "add, cast": lambda n, x: n("Add", x, n.cast_pair(n.input(n.floats(2, 4, 16, 8)))),
    "add, float constant": lambda n, x: n("Add", x, n.floats(8)),
    "add of a branch": lambda n, x: n("Add", x, n.q(n("Neg", x), 0.01)),
    "mul": lambda n, x: n("Mul", x, n.q(n.input(n.floats(2, 4, 16, 8) * 3), 0.5)),
    "average pool": lambda n, x: n("AveragePool", x, kernel_shape=[2, 2]),
}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_result_is_that_of_ort(pattern, dtype):
    net = Pairs(dtype)
    x = net.q(net.input(net.floats(2, 4, 16, 8) * 2))
    model = net.model(net.q(PATTERNS[pattern](net, x)))
    graph = qnn.load(model.SerializeToString())
    assert_same(interpret(graph, net.feed), run_ort(model, net.feed))

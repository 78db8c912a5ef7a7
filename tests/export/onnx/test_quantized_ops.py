"""Each quantized op under ONNX's rounding, in each type, against ONNX Runtime."""

import numpy as np
import pytest

import qnn
from qnn import QType, op
from qnn.op.compat.onnxruntime.activation import Squash
from qnn.op.compat.onnxruntime.arithmetic import SignedAdd, SignedMul
from qnn.op.compat.onnxruntime.bilinear import Bilinear
from qnn.op.compat.onnxruntime.pooling import SignedAvgPool2d
from qnn.op.quantized.arithmetic import Add
from qnn.op.quantized.layers.conv_transpose import Conv2dTranspose
from qnn.op.quantized.layers.linear import Conv2d, Dense
from qnn.op.quantized.layers.matmul import BatchMatmul
from qnn.op.quantized.softmax import Softmax
from tests.support.onnx.export import assert_reproduced, random_feed

EVEN = qnn.Rounding.FLOAT32_EVEN


class Maker:
    """Random types and constants. Round scales make ties common."""

    def __init__(self, dtype, round_scales):
        self.dtype, self.round_scales = np.dtype(dtype), round_scales
        self.rng = np.random.default_rng(0)

    def scale(self, near, size=None):
        choices = [0.5, 1, 2, 0.75] if self.round_scales else self.rng.uniform(0.5, 2, 9)
        return np.float32(self.rng.choice(choices, size) * near)

    def qtype(self, span=8):
        limits = np.iinfo(self.dtype)
        zero = (limits.min + limits.max) // 2 + self.rng.integers(-9, 9)
        return QType(self.dtype, self.scale(span / 2**limits.bits), zero)

    def constant(self, *shape):
        limits = np.iinfo(self.dtype)
        return qnn.const(self.rng.integers(limits.min, limits.max, shape), self.qtype())

    def weights(self, *shape, axis=0, reach=127, zeros=0):
        scale = self.scale(2**-9, None if axis is None else shape[axis])
        return qnn.const(self.rng.integers(-reach, reach, shape), QType("int8", scale, zeros, axis))

    def bias(self, count):
        return qnn.const(self.rng.integers(-3000, 3000, count), "int32")

    def out(self):
        return {"out": self.qtype(), "rounding": EVEN}


def flat(x):
    return op.reshape(x, (-1, 8))


CASES = {
    "conv": lambda m, x: Conv2d(padding=(1, 0, 1, 2), **m.out())(
        x, m.weights(6, 3, 3, 8), m.bias(6)
    ),
    "conv_7_bit": lambda m, x: Conv2d(groups=8, **m.out())(x, m.weights(8, 2, 2, 1, reach=60)),
    "conv_zero_points": lambda m, x: Conv2d(**m.out())(x, m.weights(3, 1, 1, 8, zeros=[1, 2, 3])),
    "conv_transpose": lambda m, x: Conv2dTranspose(strides=(2, 2), **m.out())(
        x, m.weights(3, 3, 3, 8), m.bias(3)
    ),
    "dense": lambda m, x: Dense(**m.out())(x, m.weights(5, 8), m.bias(5)),
    "dense_plain": lambda m, x: Dense(**m.out())(x, m.weights(5, 8, axis=None, zeros=4)),
    "dense_zero_points": lambda m, x: Dense(**m.out())(x, m.weights(3, 8, zeros=[1, 2, 3])),
    "dense_sums": lambda m, x: op.dense(x, m.weights(5, 8), m.bias(5)),
    "dense_to_float": lambda m, x: op.dequantize(op.dense(x, m.weights(5, 8))),
    "conv_to_float": lambda m, x: op.dequantize(op.conv2d(x, m.weights(5, 1, 1, 8), m.bias(5))),
    "float_then_quantize": lambda m, x: op.quantize(
        op.dequantize(op.dense(flat(x), m.weights(5, 8), m.bias(5))), **m.out()
    ),
    "shared_weights": lambda m, x: op.add(
        Dense(**m.out())(x, w := m.weights(8, 8)), Dense(**m.out())(op.relu(x), w), **m.out()
    ),
    "attention": lambda m, x: BatchMatmul(**m.out())(x, op.transpose(x, (0, 1, 3, 2))),
    "attention_to_float": lambda m, x: op.dequantize(
        op.batch_matmul(x, op.transpose(x, (0, 1, 3, 2)))
    ),
    "matmul_stack": lambda m, x: BatchMatmul(**m.out())(x, m.weights(6, 8, 3, axis=2)),
    "add": lambda m, x: op.add(x, m.constant(6, 7, 8), **m.out()),
    "add_to_row": lambda m, x: Add(**m.out())(m.constant(8), op.max_pool2d(x, (2, 2))),
    "add_to_column": lambda m, x: Add(**m.out())(m.constant(7, 1), x),
    "signed_add": lambda m, x: SignedAdd(**m.out())(x, m.constant(7, 8)),
    "sub": lambda m, x: op.sub(x, m.constant(8), **m.out()),
    "mul": lambda m, x: op.mul(x, m.constant(8), **m.out()),
    "signed_mul": lambda m, x: SignedMul(**m.out())(x, x),
    "concatenate": lambda m, x: op.concatenate([x, m.constant(2, 6, 7, 3)], -1, **m.out()),
    "avg_pool": lambda m, x: op.avg_pool2d(x, (2, 3), padding=(1, 1, 0, 1), **m.out()),
    "avg_pool_counted": lambda m, x: op.avg_pool2d(
        x, (2, 2), padding=(1, 1, 0, 0), count_padding=True, **m.out()
    ),
    "signed_avg_pool": lambda m, x: SignedAvgPool2d((2, 2), **m.out())(x),
    "mean": lambda m, x: op.mean(x, (1, 2), **m.out()),
    "mean_apart": lambda m, x: op.mean(x, (-1, 1), keepdims=True, **m.out()),
    "softmax": lambda m, x: Softmax(m.qtype(2), axis=1, beta=0.5, rounding=EVEN)(x),
    "requantize": lambda m, x: op.requantize(x, **m.out()),
    "requantize_per_axis": lambda m, x: op.requantize(
        x, QType("int8", m.scale(0.05, 8), 0, 3), rounding=EVEN
    ),
    "clip": lambda m, x: op.relu(op.clip(x, -1.3, 2.2)),
    "pad": lambda m, x: op.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)], 0.7),
    "gelu": lambda m, x: op.unary(x, "gelu", m.qtype()),
    "sigmoid": lambda m, x: Squash("sigmoid", m.qtype(2))(x),
    "tanh": lambda m, x: Squash("tanh", m.qtype(2))(x),
    "float_add": lambda m, x: op.quantize(
        op.nn.Add()(op.dequantize(x), op.dequantize(m.constant(8))), **m.out()
    ),
    "float_activation": lambda m, x: op.quantize(op.nn.HardSigmoid()(op.dequantize(x)), **m.out()),
    "bilinear": lambda m, x: Bilinear((2, 12, 21, 8), axes=(1, 2), out=x.qtype)(x),
}


@pytest.mark.parametrize("round_scales", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("case", CASES)
def test_ort_gives_the_same_integers(case, dtype, round_scales):
    """Between floats, or else with quantized inputs and outputs."""
    maker = Maker(dtype, round_scales)
    if round_scales:
        source = qnn.input("x", (2, 6, 7, 8), "float32")
        y = CASES[case](maker, op.quantize(source, **maker.out()))
        y = op.dequantize(y) if y.qtype else y
    else:
        source = qnn.input("x", (2, 6, 7, 8), maker.qtype())
        y = CASES[case](maker, source)
    graph = qnn.Graph([source], [y])
    assert_reproduced(graph, random_feed(graph, maker.rng))

"""Ops whose arithmetic depends on a length give the same integers when that length is open."""

import numpy as np
import pytest

import qnn
from qnn import interpreter
from qnn.op.quantized.pooling import AvgPool2d, Mean
from qnn.op.quantized.reduction import Sum
from qnn.op.quantized.softmax import Softmax
from qnn.transform import canonicalize

GIVEN, OUT = qnn.QType("uint8", 0.05, 120), qnn.QType("uint8", 0.025, 131)
OPS = {
    "mean": lambda rounding: Mean((2,), OUT, rounding=rounding),
    "sum": lambda rounding: Sum((2,), OUT, rounding=rounding),
    "softmax": lambda rounding: Softmax(qnn.QType("uint8", 1 / 256), 2, rounding=rounding),
    "pool": lambda rounding: AvgPool2d((1, 4), (1, 2), out=GIVEN, rounding=rounding),
    "wide pool": lambda rounding: AvgPool2d(
        (1, 70), (1, 9), (0, 35, 0, 35), out=GIVEN, rounding=rounding
    ),
    "padded pool": lambda rounding: AvgPool2d(
        (1, 4), (1, 1), (0, 2, 0, 1), out=GIVEN, rounding=rounding
    ),
}


@pytest.mark.parametrize("rounding", ["HALF_AWAY", "FLOAT32_EVEN", "TFLITE_DOUBLE"])
@pytest.mark.parametrize("name", OPS)
def test_an_open_length_changes_no_integer(name, rounding):
    """The fixed lengths' results are held to each runtime's elsewhere."""
    x = qnn.input("x", (2, 1, "length", 40), GIVEN)
    graph = qnn.Graph([x], [OPS[name](qnn.Rounding[rounding])(x)])
    lowered = canonicalize(graph)
    for length in (4, 5, 6, 64, 100, *[20_000] * (name == "mean")):
        data = np.random.default_rng(length).integers(0, 256, (2, 1, length, 40), np.uint8)
        (got,) = interpreter.run(lowered, [data], {"length": length})
        np.testing.assert_array_equal(got, qnn.interpret(graph, data), strict=True)

"""The passes over float layers, which must keep ONNX Runtime's results."""

import numpy as np
import pytest

from tests.support.onnx.text import assert_agrees, kinds, model

CONSTANTS = {
    "w": (4, 4),
    "row": (4,),
    "column": (3, 1),
    "variance": np.full(4, 2.0),
    "last": [-1],
    "one": 1.0,
    "half": 0.5,
    "three": 3.0,
    "cubic": 0.044715,
    "slope": (2 / np.pi) ** 0.5,
}
TANH_GELU = """
    a = Pow(x, three) b = Mul(a, {}) c = Add(x, b) d = Mul(c, slope)
    e = Tanh(d) f = Add(e, one) g = Mul(x, half) y = Mul(g, f)
"""
RMS_NORM = """
    a = Mul(x, x) b = ReduceMean(a, last) c = Add(b, cubic) d = Sqrt(c)
    e = Reciprocal(d) f = Mul(x, e) y = Mul(row, f)
"""


def imported(body, outputs="y"):
    source = model("float[3, 4] x", body, outputs, **CONSTANTS)
    return kinds(assert_agrees(source, [(3, 4)], compiled=False))


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("a = MatMul(x, w) b = Add(row, a) c = Mul(b, row) y = Sub(half, c)", "nn.dense"),
        ("a = Gemm(x, w, row) y = BatchNormalization(a, row, row, row, variance)", "nn.dense"),
        (TANH_GELU.format("cubic"), "nn.gelu"),
        (RMS_NORM, "nn.layer_norm"),
    ],
)
def test_what_becomes_one_op(body, kind):
    assert imported(body) == [kind]


def test_what_only_looks_alike_stays():
    assert "nn.gelu" not in imported(TANH_GELU.format("half"))
    assert "nn.mul" in imported("a = MatMul(x, w) y = Mul(a, column)")
    assert "nn.mul" in imported("a = MatMul(x, w) y = Mul(a, row)", "y, a")
    assert "nn.mul" in imported(RMS_NORM, "y, f")

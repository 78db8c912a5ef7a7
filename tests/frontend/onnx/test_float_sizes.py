"""Float arithmetic on open sizes rounds as the file's types do."""

import numpy as np
import pytest

import qnn
from tests.support.onnx.export import exported
from tests.support.onnx.quantized import session
from tests.support.onnx.text import assert_agrees, load, model

CONSTANTS = {"a": 1.3, "b": 0.7, "c": 41.0, "half": 0.5, "zero": 0.0, "first": 0}
SIZES = (1, 10, 30, 41, 47, 49, 90, 170, 360)


def sized(steps):
    """A model whose output is as long as the float r, which `steps` make of the length n."""
    body = f"s = Shape(x) n = Cast<to=1>(s) {steps} t = Cast<to=7>(r) y = ConstantOfShape(t)"
    return model("float[w] x", body, **CONSTANTS)


@pytest.mark.parametrize(
    "steps",
    [
        "r = Mul(n, a)",
        "p = Mul(b, n) r = Ceil(p)",
        "p = Div(n, b) r = Floor(p)",
        "p = Div(c, n) r = Mul(p, n)",
        "p = Reciprocal(n) r = Mul(p, n)",
        "p = Mul(n, half) r = Round(p)",
        "p = Mul(n, half) r = Ceil(p)",
        "p = Mul(n, a) q = Sub(p, c) r = Abs(q)",
        "p = Mul(n, a) r = Clip(p, a, c)",
        "p = Div(n, c) r = Ceil(p)",
        "p = Mul(n, half) q = Sub(p, c) u = Max(q, half) r = Add(u, n)",
        "r = Sqrt(n)",
        "r = Pow(n, half)",
        "p = Cast<to=11>(n) q = Cast<to=11>(b) r = Mul(p, q)",
        "p = Div(c, n) q = Mul(p, n) r = Less(q, c)",
        "p = Div(c, n) q = Mul(p, n) r = Equal(q, c)",
        "p = Gather(n, first) q = Mul(p, b) u = Range(a, q, b) r = Shape(u)",
    ],
)
def test_open_pinned_and_saved_sizes_agree(steps, tmp_path):
    source = sized(steps)
    graph = assert_agrees(source, *([(size,)] for size in SIZES), compiled=False)
    qnn.save(graph, tmp_path / "model.qnn")
    stored, oracle, saved = (
        qnn.load(tmp_path / "model.qnn"),
        session(source),
        session(exported(graph)),
    )
    assert stored.outputs[0].shape == graph.outputs[0].shape
    for size in SIZES:
        feed = {"x": np.zeros(size, np.float32)}
        shape = oracle.run(None, feed)[0].shape
        assert load(source, shapes={"x": (size,)}).outputs[0].shape == shape
        assert saved.run(None, feed)[0].shape == shape


def test_a_power_of_two_keeps_a_size_plain():
    assert str(load(sized("p = Div(n, half) r = Floor(p)")).outputs[0].shape) == "(2*w,)"

"""A dimension name on several axes does not make them equal."""

import pytest

import qnn
from tests.support.onnx.export import assert_reproduced
from tests.support.onnx.text import assert_agrees, load, model, normal

LAYERS = "a = Add(x, z) b = Mul(a, z) c = Add(b, x) d = Mul(c, z) y = Add(d, a)"


@pytest.mark.parametrize(
    ("inputs", "body", "shapes"),
    [
        ("float[d, 2, d, d] x", "a = Conv(x, w) y = Flatten(a)", [(2, 2, 5, 7)]),
        ("float[n, 3] x, float[n, 3] z", "y = Concat<axis=0>(x, z)", [(2, 3), (5, 3)]),
        ("float[n, n] x, float[n, n] z", "y = MatMul(x, z)", [(2, 3), (3, 5)]),
        ("float[n, 3] x, float[n, 3] z", "y = Add(x, z)", [(1, 3), (4, 3)]),
        ("float[d, d] x, float[d, d] z", LAYERS, [(2, 5), (2, 5)]),
    ],
)
def test_namesakes_may_differ(inputs, body, shapes):
    source = model(inputs, body, w=(3, 2, 3, 3))
    assert_agrees(source, shapes)
    assert_agrees(source, shapes, compiled=False, shapes=dict(zip("xz", shapes, strict=False)))


def test_axes_that_meet_in_every_layer_keep_their_name():
    source = model("float[n, 3] x, float[n, 3] z", LAYERS)
    graph = load(source)
    assert {str(value.shape) for value in (*graph.inputs, *graph.outputs)} == {"(n, 3)"}
    assert_agrees(source, [(4, 3), (1, 3)], compiled=False, shapes={"x": (4, 3), "z": (1, 3)})


def test_sizes_that_an_operator_cannot_take_are_refused():
    graph = load(model("float[n] x, float[n] z", "y = Add(x, z)"))
    with pytest.raises(qnn.InputError, match="do not broadcast"):
        qnn.interpret(graph, normal(2), normal(3))


def test_a_quantized_sum_of_namesakes_can_be_saved():
    body = "a = MatMul(x, w) b = Add(a, z) y = MatMul(b, w)"
    graph = load(model("float[n, 8] x, float[n, 8] z", body, w=(8, 8)))
    x, z = normal(32, 8), normal(32, 8, seed=1)
    quantized = qnn.ptq.quantize(graph, qnn.ptq.profile(graph, [(x, z)]))
    assert_reproduced(quantized, {"x": x, "z": z}, {"x": x[:1], "z": z})

"""Finding attention where it is spelled out, and what becomes of the op outside the compiler."""

import numpy as np
import pytest

import qnn
from qnn.op import nn
from qnn.op.builder import Builder
from qnn.transform.attention import FIND_ATTENTION
from tests.support.native import Case
from tests.support.onnx.export import assert_reproduced

b, add, mul, softmax, times = Builder(), nn.Add(), nn.Mul(), nn.Softmax(), nn.MatMul()


def f(number):
    return qnn.const(number, "float32")


def guarded(weights):
    return b.select(b.ne(weights, weights), 0, weights)


FOUND = {
    "bare": lambda s, keep, bias: softmax(s),
    "scale and biases": lambda s, keep, bias: softmax(add(bias, add(nn.Div()(s, f(3)), bias))),
    "guard": lambda s, keep, bias: guarded(softmax(b.select(keep, mul(f(-2), s), -np.inf))),
    "masked fill": lambda s, keep, bias: softmax(b.select(keep, -1e9, add(s, bias))),
    "bias after -inf": lambda s, keep, bias: softmax(add(b.select(keep, s, -np.inf), bias)),
    "cap": lambda s, keep, bias: softmax(add(mul(nn.Tanh()(mul(s, f(0.1))), f(5)), bias)),
}
LEFT = {
    "other axis": lambda s, keep, bias: nn.Softmax(-2)(s),
    "scaled bias": lambda s, keep, bias: softmax(mul(add(s, bias), f(2))),
    "bias after a fill": lambda s, keep, bias: softmax(add(b.select(keep, s, -4), bias)),
    "two fills": lambda s, keep, bias: softmax(b.select(keep, -1, b.select(keep, s, -4))),
    "scores read twice": lambda s, keep, bias: softmax(add(s, nn.Abs()(s))),
    "tensor of scales": lambda s, keep, bias: softmax(mul(s, bias)),
}


@pytest.mark.parametrize("name", [*FOUND, *LEFT])
def test_spelled_out_forms(name):
    case = Case()
    q, k = case.input((2, 3, 7, 4), "float32"), case.input((3, 4, 9), "float32")
    v, keep = case.input((2, 1, 9, 5), "float32"), case.input((7, 9), "bool")
    case.arrays[-1][2], case.arrays[-1][3] = False, True
    weights = (FOUND | LEFT)[name](times(q, k), keep, case.input((2, 1, 1, 9), "float32"))
    output = times(weights, v)
    ops = [node.op.name for node in FIND_ATTENTION(qnn.Graph(case.values, [output])).nodes]
    assert ("nn.attention" in ops) == (name in FOUND) != ("nn.softmax" in ops)
    case.check([output], "avx2", sums=True)


@pytest.mark.parametrize("finish", [lambda weights: weights, guarded])
def test_weights_that_are_an_output_stay(finish):
    x = qnn.input("x", (4, 4), "float32")
    weights = softmax(times(x, x))
    graph = FIND_ATTENTION(qnn.Graph([x], [times(finish(weights), x), weights]))
    assert not any(isinstance(node.op, nn.Attention) for node in graph.nodes)


def layer(cache="float32"):
    case = Case()
    q, k, v = case.input((1, 4, 3, 8), "f4"), *(case.input((1, 2, 5, 8), "f4") for _ in "kv")
    k, v, lengths = b.cast(k, cache), b.cast(v, cache), qnn.const([[3], [4], [5]])
    y = nn.Attention(0.5, 9.0, guard="masked")(q, k, v, lengths).named("y")
    return qnn.Graph(case.values, [y]), {f"x{at}": x for at, x in enumerate(case.arrays)}


@pytest.mark.parametrize("cache", ["float32", "float16"])
def test_it_is_saved_and_exported(cache, tmp_path):
    graph, feed = layer(cache)
    assert_reproduced(graph, feed, forms=["qdq"], tolerance=1e-5)
    qnn.save(graph, tmp_path / "layer.qnn")
    assert qnn.load(tmp_path / "layer.qnn").nodes[-1].op == graph.nodes[-1].op


def test_it_is_quantized_by_the_names_of_its_layers():
    graph, feed = layer()
    profile = qnn.ptq.profile(graph, [feed], progress=False)
    kinds = ("matmul", "mul", "div", "tanh", "mul1", "add", "softmax", "matmul1")
    assert {f"y/{kind}" for kind in kinds} <= set(profile.tensors)
    with pytest.warns(UserWarning, match="too few samples"):
        quantized = qnn.ptq.quantize(graph, profile)
    assert sum(node.op.name == "qnn.batch_matmul" for node in quantized.nodes) == 2
    found, wanted = (qnn.interpret(each, *feed.values()) for each in (quantized, graph))
    np.testing.assert_allclose(found, wanted, atol=0.1)


@pytest.mark.parametrize(
    ("k", "v", "mask"),
    [((3, 5, 8), (3, 5, 8), ()), ((2, 5, 7), (2, 5, 8), ()), ((2, 5, 8), (2, 6, 8), ())]
    + [((2, 5, 8), (2, 5, 8), shape) for shape in [(3, 4), (2, 4, 3, 5)]],
)
def test_shapes_that_do_not_fit(k, v, mask):
    shapes = {"q": (4, 3, 8), "k": k, "v": v, "mask": mask}
    with pytest.raises(qnn.GraphError, match="nn.attention"):
        nn.Attention()(*(qnn.input(name, shape, "float32") for name, shape in shapes.items()))

"""Long float32 sums against float64. Terms of one sign and like size are the worst case."""

import numpy as np
import pytest

import qnn
from tests.support.onnx.text import load, model

b = qnn.Builder()


def terms(shape, seed=0):
    """Half of them are equal, since those round the same way each time."""
    x = np.random.default_rng(seed).uniform(0.5, 1.5, shape).astype(np.float32)
    return np.where(x < 1, np.float32(0.7), x)


def assert_close(graph, arrays, wanted, atol=0.0):
    first = qnn.compile(graph, threads=1)(*arrays)
    np.testing.assert_array_equal(qnn.compile(graph, threads=3)(*arrays), first)
    generic = qnn.compile(graph, target="generic")(*arrays)
    for found in (first, generic, qnn.interpret(graph, *arrays)):
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, np.reshape(wanted, found.shape), rtol=1e-5, atol=atol)


def check(function, arrays, wanted):
    inputs = [qnn.input(f"x{at}", x.shape, "float32") for at, x in enumerate(arrays)]
    assert_close(qnn.Graph(inputs, [function(*inputs)]), arrays, wanted)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1, 1500, 2000, 3), (1, 2)),
        ((3, 3_000_017), (1,)),
        ((300_007, 17), (0,)),
        ((401, 2, 1009, 5), (0, 2)),
        ((20_011, 3, 7, 2), (0, 2)),
        ((100_003, 2, 9), (0, 2)),
        ((65, 8), (0,)),
        ((4097, 8), (0,)),
    ],
    ids=str,
)
def test_reductions(shape, axes):
    x = terms(shape)
    check(lambda value: b.reduce("sum", value, axes), [x], x.sum(axes, np.float64))


def test_a_large_window():
    x = terms((1, 301, 300, 2))
    wanted = [x[:, top : top + 300].sum((1, 2), np.float64) for top in (0, 1)]
    check(lambda value: b.reduce_window("sum", value, (300, 300)), [x], wanted)


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("shape", [(1, 500_003, 1), (7, 100_003, 19), (3, 1025, 40)], ids=str)
def test_matmuls(shape, constant):
    x, w = terms(shape[:2]), terms(shape[1:], 1)
    wanted = x.astype(np.float64) @ w
    if constant:
        check(lambda value: b.matmul(value, qnn.const(w)), [x], wanted)
    else:
        check(b.matmul, [x, w], wanted)


@pytest.mark.parametrize(
    ("filters", "groups"), [((5, 61, 67, 23), 1), ((8, 1, 30_011, 1), 8)], ids=["full", "depthwise"]
)
def test_convolutions(filters, groups):
    x, w = terms((1, *filters[1:3], filters[3] * groups)), terms(filters, 1)
    products = (x if groups == 1 else x.swapaxes(0, 3)).astype(np.float64) * w
    check(lambda value: b.conv(value, qnn.const(w), groups=groups), [x], products.sum((1, 2, 3)))


def test_softmax_of_a_long_row():
    x = terms((2, 2_000_003))
    powers = np.exp(x.astype(np.float64))
    graph = load(model("float[2, 2000003] x", "y = Softmax(x)", "y"))
    assert_close(graph, [x], powers / powers.sum(1, keepdims=True))


def test_instance_normalization_of_a_video_frame():
    x, w = terms((1, 1, 1080, 1920)), np.float32([0.5, -2]).reshape(2, 1, 1, 1)
    body = "c = Conv(x, w) y = InstanceNormalization(c, scale, bias)"
    source = model("float[1, 1, 1080, 1920] x", body, "y", w=w, scale=[1.0, 1.0], bias=[0.0, 0.0])
    c = x[0].astype(np.float64) * w[:, 0]
    wanted = (c - c.mean((1, 2), keepdims=True)) / np.sqrt(c.var((1, 2), keepdims=True) + 1e-5)
    assert_close(load(source), [x], wanted, atol=1e-5)


@pytest.mark.parametrize("length", [512, 513, 1024])
def test_equal_terms_around_the_length_where_blocks_begin(length):
    x, row = np.ones((2, length), np.float32), np.linspace(1, 2, 999, dtype=np.float32)
    w = qnn.const(np.tile(row, (length, 1)))
    check(lambda value: b.matmul(value, w), [x], [row.astype(np.float64) * length] * 2)

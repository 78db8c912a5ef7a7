import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qnn
from qnn.op.quantized.layers.conv_transpose import Conv2dTranspose


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def scattered(x, w, strides, padding, output_padding, dilation, groups):
    """The definition, one tap of one pixel at a time."""
    size = [
        (x.shape[a + 1] - 1) * strides[a] + (w.shape[a + 1] - 1) * dilation[a] + 1 for a in (0, 1)
    ]
    full = np.zeros((len(x), *np.add(size, output_padding), len(w)), np.int64)
    for i, j, r, c, f in itertools.product(*map(range, (*x.shape[1:3], *w.shape[1:3], len(w)))):
        first = f // (len(w) // groups) * w.shape[3]
        cell = i * strides[0] + r * dilation[0], j * strides[1] + c * dilation[1]
        full[:, cell[0], cell[1], f] += x[:, i, j, first : first + w.shape[3]] @ w[f, r, c]
    top, left, bottom, right = padding
    return full[:, top : max(full.shape[1] - bottom, 0), left : max(full.shape[2] - right, 0)]


@settings(max_examples=120)
@given(
    image=pairs(1, 4),
    window=pairs(1, 4),
    strides=pairs(1, 3),
    before=pairs(0, 3),
    after=pairs(0, 3),
    output_padding=pairs(0, 2),
    dilation=pairs(1, 3),
    groups=st.integers(1, 2),
)
def test_sums_are_exact(image, window, strides, before, after, output_padding, dilation, groups):
    rng = np.random.default_rng([*image, *window, *strides])
    geometry = {
        "strides": strides,
        "padding": before + after,
        "output_padding": output_padding,
        "dilation": dilation,
        "groups": groups,
    }
    data = rng.integers(-128, 128, (2, *image, 3 * groups))
    weights = rng.integers(0, 256, (2 * groups, *window, 3))
    zeros, bias = rng.integers(0, 256, 2 * groups), rng.integers(-999, 999, 2 * groups)
    x = qnn.input("x", ("n", "h", "w", 3 * groups), qnn.QType("int8", 0.5, 7))
    w = qnn.const(weights, qnn.QType("uint8", 0.25, zeros, axis=0))
    y = qnn.op.conv2d_transpose(x, w, qnn.const(bias, "int32"), **geometry)
    centered = data - 7, weights - zeros.reshape(-1, 1, 1, 1)
    expected = scattered(*centered, **geometry) + bias
    if expected.size == 0:
        with pytest.raises(qnn.InputError, match="padding is"):
            qnn.interpret(qnn.Graph([x], [y]), data.astype("int8"))
        return
    np.testing.assert_array_equal(qnn.interpret(qnn.Graph([x], [y]), data.astype("int8")), expected)
    np.testing.assert_array_equal(y.node.op.reference(*centered, bias), expected)


def test_a_fused_rescale_equals_a_separate_one():
    rng = np.random.default_rng(0)
    x = qnn.input("x", (1, 3, 4, 5), qnn.QType("int8", 0.1, -3))
    scales = qnn.QType("int8", [0.01, 0.02, 0.03], axis=0)
    w = qnn.const(rng.integers(-127, 128, (3, 3, 3, 5)), scales)
    out = qnn.QType("int8", 0.9, 4)
    fused = Conv2dTranspose((2, 2), out=out)(x, w)
    separate = qnn.op.requantize(qnn.op.conv2d_transpose(x, w, strides=(2, 2)), out)
    data = rng.integers(-128, 128, x.shape).astype("int8")
    np.testing.assert_array_equal(*qnn.interpret(qnn.Graph([x], [fused, separate]), data))


def test_inserted_zeros_are_not_multiplied():
    x = qnn.input("x", (1, 8, 8, 4), qnn.QType("int8", 0.1))
    w = qnn.const(np.ones((6, 4, 4, 4)), qnn.QType("int8", 0.1))
    y = qnn.op.conv2d_transpose(x, w, strides=(2, 2), padding=(1, 1, 1, 1))
    nodes = qnn.transform.canonicalize(qnn.Graph([x], [y])).nodes
    (conv,) = [node for node in nodes if node.op.name == "prim.conv"]
    assert [value.shape for value in conv.inputs[:2]] == [(1, 8, 8, 4), (24, 2, 2, 4)]


def test_a_wrong_channel_count_is_refused():
    x = qnn.input("x", (1, 8, 8, 3), qnn.QType("int8", 0.1))
    w = qnn.const(np.ones((6, 4, 4, 4)), qnn.QType("int8", 0.1))
    with pytest.raises(qnn.GraphError, match=r"qnn.conv2d_transpose: x is .* takes 4 channels"):
        qnn.op.conv2d_transpose(x, w)

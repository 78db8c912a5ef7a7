"""Depthwise layers as products of pairs of pixels."""

import numpy as np
import pytest

import qnn
from tests.support import random_layers
from tests.support.native import TARGETS, Case, Guarded, run_here

b = qnn.Builder()


def direct(x, w, strides, dilation):
    reach = [(size - 1) * each + 1 for size, each in zip(w.shape[1:3], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.int64), reach, (1, 2))
    windows = windows[:, :: strides[0], :: strides[1], :, :: dilation[0], :: dilation[1]]
    return (windows * w[..., 0]).sum((-2, -1))


def takes_pairs(case, outputs):
    return all("pairs" in each for each in case.algorithms(outputs, "avx2") if "depthwise" in each)


@pytest.mark.parametrize(
    ("image", "window", "strides", "dilation"),
    [
        ((2, 9, 19, 8), (3, 3), (1, 1), (1, 1)),
        ((1, 9, 9, 51), (3, 3), (1, 1), (1, 1)),
        ((1, 15, 21, 20), (3, 3), (2, 2), (1, 1)),
        ((1, 17, 31, 16), (3, 3), (1, 1), (2, 3)),
        ((1, 11, 13, 264), (5, 5), (1, 1), (1, 1)),
        ((1, 13, 13, 24), (5, 5), (2, 2), (1, 1)),
        ((1, 30, 1, 40), (9, 1), (1, 1), (1, 1)),
        ((1, 1, 41, 32), (1, 7), (1, 1), (1, 2)),
        ((1, 8, 17, 16), (3, 2), (1, 2), (1, 1)),
    ],
)
def test_pairs_give_the_direct_sums(image, window, strides, dilation):
    case, channels = Case(), image[-1]
    x, w = case.random(image, "uint8"), case.random((channels, *window, 1), "int8")
    x[..., 0], w[0], w[1, ::2], w[1, 1::2] = 255, -128, 127, -128
    options = {"strides": strides, "dilation": dilation, "groups": channels}
    total = b.conv(case.given(x), qnn.const(w), **options)
    assert takes_pairs(case, [total])
    case.check([total], "avx2", [direct(x, w, strides, dilation)])
    case.check([random_layers.epilogue(case, total)], "avx2")


@pytest.mark.parametrize("size", [2**14 - 1, 2**14])
def test_weights_on_both_sides_of_a_difference_that_fits_16_bits(size):
    case = Case()
    x, w = case.random((1, 10, 10, 16), "uint8"), np.full((16, 3, 3, 1), size, np.int16)
    w[:, ::2] *= -1
    total = b.conv(case.given(x), qnn.const(w), groups=16, dtype="int32")
    assert takes_pairs(case, [total]) == (size < 2**14)
    (found,) = run_here(qnn.Graph(case.values, [total]), case.arrays, TARGETS["avx2"].twin())
    np.testing.assert_array_equal(found, direct(x, w, (1, 1), (1, 1)))


def test_pairs_take_an_open_batch():
    x, w = qnn.input("x", ("batch", 8, 9, 24), "uint8"), Case().random((24, 3, 3, 1), "int8")
    graph = qnn.Graph([x], [b.conv(x, qnn.const(w), groups=24)])
    run = Guarded(graph, TARGETS["avx2"] if "avx2" in qnn.targets() else TARGETS["avx2"].twin())
    assert any("pairs" in step.algorithm for step in run.program.steps)
    for batch in (0, 1, 3):
        given = Case(batch).random((batch, 8, 9, 24), "uint8")
        np.testing.assert_array_equal(run([given])[0], direct(given, w, (1, 1), (1, 1)))


def test_a_length_with_no_lower_bound_stays_open():
    case, x = Case(), qnn.input("x", (1, "rows", "columns", 16), "uint8")
    w, data = case.random((16, 1, 3, 1), "int8"), case.random((1, 5, 7, 16), "uint8")
    inner = b.slice(b.slice(x, 1, 2, x.shape[1] - 2), 2, 2, x.shape[2] - 2)
    total = b.conv(b.reshape(inner, (1, 1, -1, 16)), qnn.const(w), groups=16)
    (found,) = Guarded(qnn.Graph([x], [total]), TARGETS["avx2"].twin())([data])
    expected = direct(data[:, 2:, 2:].reshape(1, 1, -1, 16), w, (1, 1), (1, 1))
    np.testing.assert_array_equal(found, expected)

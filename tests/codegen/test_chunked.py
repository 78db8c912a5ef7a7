"""Paired and sparse float products, against float64."""

import attrs
import numpy as np
import pytest

import qnn
from qnn.api.binaries import program_for
from tests.support.native import TARGETS, Case, Guarded, every_family

b = qnn.Builder()
WITH_ADDERS = attrs.evolve(TARGETS["avx2"], spare_adders=True)
PAIRING = WITH_ADDERS if "avx2" in qnn.targets() else WITH_ADDERS.twin()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def pruned(w, kept=0.15):
    return w * (np.random.default_rng(1).random(w.shape) < kept)


def matmul(w, rows):
    x = qnn.input("x", (rows, len(w)), "float32")
    return qnn.Graph([x], [b.matmul(x, qnn.const(w))])


def uses(name, graph, target=PAIRING):
    return any(name in step.algorithm for step in program_for(graph, target).steps)


def paired(x, w, target=PAIRING):
    assert uses("paired", graph := matmul(w, len(x)), target)
    return Guarded(graph, target)([x])[0]


def assert_close(found, x, w):
    """Each result is right to float32's digits of the root of its own squared products."""
    x, w = x.astype(np.float64), w.astype(np.float64)
    size = np.sqrt(x**2 @ w**2)
    assert (np.abs(found - x @ w) <= 1e-5 * size).all()


def convolved(x, w, stride, dilation):
    reach = [(size - 1) * dilation + 1 for size in w.shape[1:3]]
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.float64), reach, (1, 2))
    return np.einsum(
        "nyxcij,oijc->nyxo", windows[:, ::stride, ::stride, :, ::dilation, ::dilation], w
    )


@pytest.mark.parametrize("shape", [(53, 512, 256), (430, 240, 375), (30, 768, 1130)], ids=str)
@pytest.mark.parametrize("target", [PAIRING, WITH_ADDERS.twin()], ids=["host", "twin"])
def test_paired_sums(shape, target):
    x, w = normal(*shape[:2]), normal(*shape[1:], seed=1)
    assert_close(paired(x, w, target), x, w)


def test_pixels_terms_and_filters_of_very_different_sizes_keep_their_digits():
    rng = np.random.default_rng(2)
    pixels, terms, filters = (
        np.float32(10 ** rng.uniform(-most, most, count))
        for count, most in ((60, 20), (512, 4), (256, 4))
    )
    x = normal(60, 512) * pixels[:, None] * terms
    w = normal(512, 256, seed=1) / terms[:, None] * filters
    assert_close(paired(x, w), x, w)


def test_zeros_stay_exact_and_unused_terms_do_no_harm():
    x, w = normal(60, 512), normal(512, 256, seed=1)
    x[7], w[:, 9], w[100], x[8:, 100] = 0, 0, 0, 1e30
    found = paired(x, w)
    assert not found[7].any()
    assert not found[:, 9].any()
    assert_close(found, x, w)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e25])
def test_a_pixel_does_not_disturb_its_neighbours(value):
    x, w = normal(60, 512), normal(512, 256, seed=1)
    before, x[12, 300] = paired(x, w), value
    after = paired(x, w)
    np.testing.assert_array_equal(np.delete(after, 12, 0), np.delete(before, 12, 0))
    assert (np.isfinite(after[12]) == np.isfinite(value)).all()


def test_weights_that_ignore_terms_or_are_not_finite_are_not_paired():
    dense = normal(512, 256)
    distance = np.arange(512)[:, None] - 2 * np.arange(256)
    one_narrow, infinite = dense.copy(), dense.copy()
    one_narrow[100:, 77], infinite[301, 5] = 0, np.inf
    bells, triangle = np.exp(-((distance / 40) ** 2)), dense * (distance < 0)
    assert uses("paired", matmul(dense, 60))
    for w in (bells, triangle, one_narrow, infinite, dense * 1e30, dense * 0):
        assert not uses("paired", matmul(np.float32(w), 60))


def test_a_row_has_the_same_bits_at_any_open_length_and_thread_count():
    x, w = normal(417, 512), normal(512, 320, seed=1)
    graph = matmul(w, "rows")
    assert uses("paired", graph)
    model = Guarded(graph, PAIRING)
    (whole,) = model([x])
    assert_close(whole, x, w)
    for rows in (0, 1, 4, 6, 196):
        np.testing.assert_array_equal(model([x[:rows]])[0], whole[:rows])
    for rows in (40, 417):
        np.testing.assert_array_equal(
            qnn.compile(graph, target=PAIRING, threads=3)(x[:rows]), whole[:rows]
        )


@pytest.mark.parametrize(("kernel", "depth", "kept"), [("paired", 128, 1), ("sparse", 37, 0.05)])
@pytest.mark.parametrize(("size", "stride", "dilation"), [((2, 2), 1, 2), ((1, 5), 2, 1)])
def test_convolutions_with_an_epilogue(kernel, depth, kept, size, stride, dilation):
    case, w, bias = Case(), pruned(normal(250, *size, depth), kept), normal(250)
    x = case.input((2, 11, 13, depth), "float32")
    sums = convolved(case.arrays[0], w, stride, dilation)
    other = case.input(sums.shape, "float32")
    y = b.conv(x, qnn.const(w), strides=(stride, stride), dilation=(dilation, dilation))
    y = b.max(y + qnn.const(bias) + other, 0.0)
    assert uses(kernel, qnn.Graph(case.values, [y]))
    case.check([y], PAIRING, [np.maximum(sums + bias + case.arrays[1], 0)], sums=True)


@every_family
@pytest.mark.parametrize("shape", [(49, 423, 70), (131, 30, 45), (100, 200, 7)], ids=str)
def test_sparse_sums(target, shape):
    case, w = Case(), pruned(normal(*shape[1:]), 0.05)
    w[:, 3] = 0
    y = b.matmul(case.input(shape[:2], "float32"), qnn.const(w))
    assert any("sparse" in name for name in case.algorithms([y], target))
    case.check([y], target, [case.arrays[0].astype(np.float64) @ w], sums=True)


def test_sparse_sums_of_an_open_batch_on_threads():
    w, x = pruned(normal(300, 1100)), qnn.input("x", ("batch", 49, 300), "float32")
    graph = qnn.Graph([x], [b.matmul(x, qnn.const(w))])
    assert uses("sparse", graph)
    model = qnn.compile(graph, target=PAIRING, threads=3)
    for batch in (1, 3):
        assert_close(model(data := normal(batch, 49, 300)), data, w)


def test_pixels_whose_count_has_no_lower_bound_keep_their_sizes_open():
    data, w = normal(2, 1, 9, 12), normal(7, 1, 3, 12)
    x = qnn.input("x", ("batch", 1, "length", 12), "float32")
    model = Guarded(qnn.Graph([x], [b.conv(x, qnn.const(w))]), PAIRING)
    np.testing.assert_allclose(model([data])[0], convolved(data, w, 1, 1), 1e-4, 1e-4)

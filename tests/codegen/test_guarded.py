"""Long 16-bit sums are exact whatever the activations, on both sides of the guard's bounds."""

import itertools

import numpy as np
import pytest

import qnn
from qnn.api import inspection
from qnn.codegen.kernel.guarded import weights
from tests.support.native import TARGETS, Case, Guarded

b = qnn.Builder()
#: The terms of a record that meet in the low half of a lane.
LOW_HALF = np.arange(weights.TERMS) % 4 < 2


def product(case, x, w, zero):
    """Its zero point is an input, as under dynamic quantization, unless it is 0."""
    x_zero = case.given(np.uint8(zero)) if zero else qnn.const(np.uint8(0))
    return b.matmul(case.given(x.astype(np.uint8)), qnn.const(w), x_zero=x_zero)


def check_exact(x, w, zero, target="avx2"):
    case = Case()
    total = product(case, x, w, zero)
    assert any("guarded" in name for name in case.algorithms([total], target))
    case.check([total], target, [(x.astype(np.int64) - zero) @ w.astype(np.int64)])


@pytest.mark.parametrize("zero", [0, 3, 128, 255])
def test_every_size_of_activation_against_weights_of_its_sign(zero):
    """Cauchy and Schwarz are tight here, so a limit that is too high overflows a sum."""
    signs = np.array([[1] * 32, [-1] * 32, [1, -1] * 16, [1, 1, 0, 0] * 8, [0, 0, -1, -1] * 8]).T
    w = np.concatenate([np.clip(signs * size, -128, 127) for size in (128, 100, 64, 9)])
    w = np.tile(w, 26).astype(np.int8)
    rows = [np.tile(size * each, 4) for each in signs.T for size in range(256)]
    check_exact(np.clip(zero + np.array(rows), 0, 255), w, zero)


@pytest.mark.parametrize("zero", [0, 128])
@pytest.mark.parametrize("span", weights.SPANS)
def test_the_last_sums_that_fit_16_bits_and_the_first_that_do_not(span, zero):
    """Whole strips are of one size, and so take the longest span that the guard lets them."""
    w = np.tile(np.int8([127, -127]), (64, 64))
    last = 32767 // (127 * 2 * span)
    sizes = np.repeat([last - 1, last, last + 1, -last, -last - 1], 192)
    check_exact(np.clip(zero + sizes[:, None] * np.tile(LOW_HALF, 2), 0, 255), w, zero)


@pytest.mark.parametrize("zero", [0, 128])
def test_lone_pairs_on_both_sides_of_saturation(zero):
    """Only one pair of weights is large, so the norms alone would let the pair pass."""
    w = np.zeros((32, 128), np.int8)
    w[:2] = np.tile([[127, -128, 127, 0], [127, -128, -128, 0]], 32)
    edges = [0, 1, 63, 64, 65, 126, 127, 128, 129, 130, 181, 182, 191, 192, 193, 254, 255]
    x = np.full((len(edges) ** 2 * 10, 32), zero)
    x[::10, :2] = list(itertools.product(edges, edges))
    check_exact(x, w, zero)


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize("zero", [0, 100])
def test_rare_outliers_dense_noise_and_a_ragged_run(zero, target):
    case = Case(zero)
    spread = np.repeat([3, 20, 40, 70, 1000], 101)[:, None]
    x = zero + case.rng.normal(size=(len(spread), 123)) * spread
    x[case.rng.random(x.shape) < 0.002] = 255
    x, w = np.clip(x, 0, 255).astype(np.uint8), case.random((123, 139), "int8")
    # An input may not be read past its end, so a producer comes first.
    total = b.matmul(case.given(x ^ 1) ^ 1, qnn.const(w), x_zero=qnn.const(np.uint8(zero)))
    assert any("guarded" in name for name in case.algorithms([total], target))
    case.check([total], target, [(x.astype(np.int64) - zero) @ w.astype(np.int64)])


@pytest.mark.parametrize(("zero", "dilation"), [(-128, 1), (5, 2)])
def test_a_padded_and_strided_convolution(zero, dilation):
    case = Case()
    x, w = case.input((2, 9, 11, 60), "int8"), case.random((72, 2, 4, 60), "int8")
    options = {"strides": (2, 3), "dilation": (dilation, dilation), "padding": (1, 0, 2, 1)}
    total = b.conv(x, qnn.const(w), x_zero=qnn.const(np.int8(zero)), **options)
    assert any("guarded" in name for name in case.algorithms([total], "avx2"))
    case.check([total], "avx2")


def test_one_program_takes_any_number_of_rows_and_any_zero_point():
    case = Case()
    x, zero = qnn.input("x", ("batch", "rows", 96), "uint8"), qnn.input("zero", (), "uint8")
    w = case.random((96, 80), "int8")
    graph = qnn.Graph([x, zero], [b.matmul(x, qnn.const(w), x_zero=zero)])
    run = Guarded(graph, TARGETS["avx2"] if "avx2" in qnn.targets() else TARGETS["avx2"].twin())
    assert any("guarded" in step.algorithm for step in run.program.steps)
    for shape in [(1, 0), (1, 1), (1, 5), (2, 3), (1, 7), (1, 96), (1, 97), (3, 67)]:
        center = case.random((), "uint8")
        given = np.clip(center + case.rng.laplace(0, 12, (*shape, 96)), 0, 255).astype(np.uint8)
        (found,) = run([given, center])
        np.testing.assert_array_equal(found, (given.astype(np.int64) - center) @ w)


@pytest.mark.parametrize(("rows", "dtype"), [(203, "uint8"), ("rows", "int8")])
def test_a_zero_point_for_each_row(rows, dtype):
    case, limits = Case(), np.iinfo(dtype)
    x, zero = qnn.input("x", (rows, 763), dtype), qnn.input("zero", (rows, 1), dtype)
    w = case.random((763, 768), "int8")
    graph = qnn.Graph([x, zero], [b.matmul(x ^ 1, qnn.const(w), x_zero=zero)])
    run = Guarded(graph, TARGETS["avx2"] if "avx2" in qnn.targets() else TARGETS["avx2"].twin())
    assert any("guarded" in step.algorithm for step in run.program.steps)
    for count, spread in itertools.product([203] if rows == 203 else [0, 1, 203], [3, 40, 1000]):
        zeros = case.random((count, 1), dtype)
        given = zeros + case.rng.normal(size=(count, 763)) * spread
        given[case.rng.random(given.shape) < 0.002] = limits.max
        given = given.clip(limits.min, limits.max).astype(dtype)
        expected = (given.astype(float) - zeros) @ w
        np.testing.assert_array_equal(run([given ^ 1, zeros])[0], expected)


def test_threads_that_start_within_a_strip_guard_it_again():
    case = Case()
    x, w = case.random((200, 256), "uint8", 0, 50), case.random((256, 1024), "int8")
    total = product(case, x, w, 20)
    model = qnn.compile(qnn.Graph(case.values, [total]), threads=3)
    for _ in range(5):
        np.testing.assert_array_equal(model(*case.arrays), (x.astype(np.int64) - 20) @ w)


@pytest.mark.parametrize("zero", [0, 128])
@pytest.mark.parametrize("terms", [72, 80, 88])
def test_a_short_last_record_at_every_span(terms, zero):
    case = Case(terms)
    spread = np.repeat([3, 25, 45, 70, 1000], 96)[:, None]
    x = np.clip(zero + case.rng.normal(size=(len(spread), terms)) * spread, 0, 255).astype(np.uint8)
    w, bias = case.random((terms, 200), "int8"), case.random((len(x), 200), "int32", -999, 999)
    total = b.matmul(case.given(x ^ 1) ^ 1, qnn.const(w), x_zero=qnn.const(np.uint8(zero))) + bias
    assert any("guarded" in name for name in case.algorithms([total], "avx2"))
    case.check([total], "avx2", [(x.astype(np.int64) - zero) @ w.astype(np.int64) + bias])


@pytest.mark.parametrize("sign", [1, -1])
def test_full_inputs_against_pairs_of_weights_on_both_sides_of_128(sign):
    w = np.full((128, 128), 64 * sign, np.int8)
    w[33, 5] += sign
    w[64:] = np.int8([127, -128]).repeat(128).reshape(2, 128)[np.arange(64) % 2]
    check_exact(np.full((96, 128), 255), w, 0)


def test_the_greatest_activation_beside_the_limit_of_its_norm():
    """The guard's square of 255 is a little short."""
    sizes = list(itertools.product(range(125, 128), range(28)))
    w = np.zeros((32 * len(sizes), 64), np.int8)
    w[::32], w[4::32] = np.transpose(sizes)[..., None]
    x = np.zeros((30, 96, len(sizes), 32), int)
    x[..., 0], x[..., 4] = 255, np.arange(30)[:, None, None]
    check_exact(x.reshape(30 * 96, -1), w, 0)


@pytest.mark.parametrize("zero", [0, 120])
def test_a_few_weights_that_do_not_fit_int8_once_centred(zero):
    case = Case()
    x, w = case.input((1, 12, 13, 40), "uint8"), case.random((76, 2, 2, 40), "uint8", 20, 255)
    w[0, 0, 0, 0], w[70, 1, 1, 39], w[75, 0, 1, 33], w[75, 0, 1, 34], w[17, 1, 0, 2] = 0, 1, 2, 3, 4
    zeros = {"x_zero": qnn.const(np.uint8(zero)), "w_zero": qnn.const(np.uint8(140))}
    total = b.conv(x, qnn.const(w), padding=(1, 1, 0, 0), **zeros)
    assert any("guarded" in name for name in case.algorithms([total], "avx2"))
    case.check([total], "avx2")


@pytest.mark.parametrize("target", ["avx2", "avx512"])
def test_mostly_zero_activations_on_both_sides_of_a_chunk_s_bound(target):
    """Each strip has another density, from none to too much for a list, and another size."""
    case, rows = Case(), 102
    density = np.repeat([0, 0.02, 0.1, 0.1, 0.3, 0.45], rows)[:, None]
    sizes = np.repeat([1, 256, 30, 256, 9, 3], rows)[:, None]
    x = (case.rng.random((len(sizes), 512)) < density) * case.rng.integers(
        0, sizes, (len(sizes), 512)
    )
    for row, total in enumerate(range(254, 261), rows):
        x[row], x[row, [0, 5, 2, 7]] = 0, [200, total - 200] * 2
    w = case.random((512, 500), "int8")
    w[:, 0], w[:, 1] = 127, -128
    case = Case()
    total = product(case, x, w, 0) + np.arange(500, dtype=np.int32)
    assert "@listed" in inspection.llvm_ir(qnn.Graph(case.values, [total]), target)
    case.check([total], target, [x @ w.astype(np.int64) + np.arange(500)])

import attrs
import numpy as np
import pytest

from tests.support.tflite.operators import Operand, check, kernels, like, result, sample

AXES = [([3], False), ([1, 2], True), ([-1, 0, 0], False), ([0, 1, 2, 3], False)]
NUMBERS = "float32 int8 uint8 int16 int32 int64"


@pytest.mark.parametrize("reference, dtype", kernels(NUMBERS, "int8 int16"))
def test_sum(rng, reference, dtype):
    x = sample(rng, (4, 5, 6, 7), dtype)
    for axes, keep in AXES:
        for out in (x, like(rng, x, 30)):
            options = {"keep_dims": keep, "reference": reference, "tolerance": 1e-4}
            check("SUM", [x, axes], out, "Reducer", **options)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int16", "int32"])
def test_prod(rng, dtype):
    x = sample(rng, (30, 2, 2, 3), dtype, 1.5)
    for axes in ([3], [2, 1], [-2]):
        check("REDUCE_PROD", [x, axes], like(rng, x), "Reducer", tolerance=1e-6)


@pytest.mark.parametrize("dtype", [*NUMBERS.split(), "bool"])
def test_extremes(rng, dtype):
    x = sample(rng, (2, 3, 2, 3), dtype)
    for name in ("ANY", "ALL") if dtype == "bool" else ("MAX", "MIN"):
        for axes, keep in AXES:
            check(f"REDUCE_{name}", [x, axes], x, "Reducer", keep_dims=keep)


@pytest.mark.parametrize("name", ["Max", "Min"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "int32", "bool"])
def test_the_first_of_equal_extremes_wins(rng, name, dtype):
    x = sample(rng, (3, 300, 37), dtype)
    x = x.holding(x.data // 2) if dtype == "float32" else x
    for axis, (index, code) in zip((1, -1), (("int32", 2), ("int64", 4)), strict=True):
        check(f"ARG_{name.upper()}", [x, axis], result(index), f"Arg{name}", output_type=code)


@pytest.mark.parametrize("dtype", NUMBERS.split())
def test_top_k(rng, dtype):
    x = sample(rng, (2, 3, 40), dtype)
    for k in (1, 5, 40):
        check("TOPK_V2", [x, k], [x, result("int32")])


@pytest.mark.parametrize("reference, dtype", kernels("float32 int32 int64", "int8"))
def test_cumsum(rng, reference, dtype):
    x = sample(rng, (3, 4, 5), dtype)
    for axis, exclusive, reverse in [(0, 0, 0), (1, 1, 0), (-1, 0, 1), (2, 1, 1)]:
        options = {"exclusive": exclusive, "reverse": reverse, "reference": reference}
        check("CUMSUM", [x, axis], like(rng, x, 12), "Cumsum", **options)


@pytest.mark.parametrize("reference, dtype", kernels("float32 int8 uint8", "int8"))
def test_log_softmax(rng, reference, dtype):
    out = result(dtype) if dtype == "float32" else result(dtype, 1 / 16, np.iinfo(dtype).max)
    for reach, length in ((0.5, 1000), (4, 3), (8, 40), (30, 10), (3000, 300), (2, 1)):
        x = sample(rng, (20000 // length, length), dtype, reach)
        check("LOG_SOFTMAX", [x], out, reference=reference, tolerance=1e-6)


@pytest.mark.parametrize("reference, dtype", kernels("float32 int8 uint8", "int8"))
def test_l2_normalization(rng, reference, dtype):
    out = result(dtype) if dtype == "float32" else result(dtype, 1 / 128, 128 * (dtype == "uint8"))
    for length in (1, 2, 5, 64, 20000):
        x = sample(rng, (20000 // length, length), dtype)
        check("L2_NORMALIZATION", [x], out, "L2Norm", reference=reference, tolerance=1e-5)
    faint = attrs.evolve(x, zero_point=3).holding(rng.integers(2, 6, (200, 3)))
    for rows in (faint, x.holding(np.full((1, 4), x.zero_point))):
        check("L2_NORMALIZATION", [rows], out, "L2Norm", reference=reference, tolerance=1e-6)


@pytest.mark.parametrize("padding", [0, 1])
def test_l2_pool(rng, padding):
    x = sample(rng, (2, 7, 6, 3), "float32")
    window = {"filter_height": 3, "filter_width": 2, "stride_h": 2, "stride_w": 1}
    check("L2_POOL_2D", [x], x, "Pool2D", padding=padding, **window, tolerance=1e-6)


@pytest.mark.parametrize("radius, beta", [(1, 1.0), (2, 0.75), (20, 0.5)])
def test_local_response_normalization(rng, radius, beta):
    x = Operand(rng.normal(size=(2, 3, 2, 9)).astype("float32"))
    options = {"radius": radius, "bias": 2.0, "alpha": 0.3, "beta": beta, "tolerance": 1e-6}
    check("LOCAL_RESPONSE_NORMALIZATION", [x], x, "LocalResponseNormalization", **options)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_segments(rng, dtype):
    x = sample(rng, (5, 3), dtype)
    check("SEGMENT_SUM", [x, [0, 0, 1, 2, 2]], x, tolerance=1e-6)
    for kind in ("SUM", "PROD", "MAX", "MIN"):
        inputs = [x, Operand(np.int32([2, -1, 0, 2, 3])), [4]]
        check(f"UNSORTED_SEGMENT_{kind}", inputs, x, tolerance=1e-6 * (kind in ("SUM", "PROD")))

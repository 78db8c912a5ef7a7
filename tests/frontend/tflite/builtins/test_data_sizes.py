"""Operators whose sizes depend on data."""

import numpy as np
import pytest

from tests.support.tflite.operators import Operand, check, result, sample

FLOAT, INT = result("float32"), result("int32")


def given(*numbers):
    return Operand(np.array(numbers, np.int32))


@pytest.mark.parametrize("dtype", ["bool", "float32", "int32"])
@pytest.mark.parametrize("shape", [(7,), (3, 4, 20)])
def test_where(rng, shape, dtype):
    check("WHERE", [Operand(rng.integers(0, 2, shape).astype(dtype))], result("int64"))


@pytest.mark.parametrize("dtype", ["float32", "int32", "int8"])
def test_unique(rng, dtype):
    x = Operand(rng.integers(-9, 9, 50).astype(dtype))
    check("UNIQUE", [x], [result(dtype), INT], "Unique", idx_out_type=2)


@pytest.mark.parametrize("sigma", [None, 0.0, 0.3])
@pytest.mark.parametrize("most", [np.int32(60), Operand(np.int32(4))], ids=["fixed", "given"])
def test_non_max_suppression(rng, sigma, most):
    data = [Operand(rng.random(shape, np.float32)) for shape in ((50, 4), (50,))]
    limits = [Operand(np.float32(each)) for each in (0.4, 0.2, sigma) if each is not None]
    name, outputs = ("V4", [INT, INT]) if sigma is None else ("V5", [INT, FLOAT, INT])
    check(f"NON_MAX_SUPPRESSION_{name}", [*data, most, *limits], outputs, tolerance=1e-6)


@pytest.mark.parametrize(
    ("name", "operands"),
    [
        ("RESHAPE", [given(-1, 2, 3)]),
        ("TILE", [given(2, 3)]),
        ("BROADCAST_TO", [given(3, 4, 6)]),
        ("PAD", [Operand(np.int32([[1, 0], [2, 3]]))]),
        ("SLICE", [given(1, 2), given(-1, 3)]),
        ("SEGMENT_SUM", [given(0, 0, 1, 2)]),
    ],
)
def test_operands_at_run_time(rng, name, operands):
    check(name, [sample(rng, (4, 6), "float32"), *operands], FLOAT)


@pytest.mark.parametrize("masks", [{}, {"begin_mask": 2, "end_mask": 2}, {"shrink_axis_mask": 1}])
def test_strided_slice(rng, masks):
    operands = [given(-3, 9), given(4, -5), given(1, -2)]
    x = sample(rng, (4, 6), "float32")
    check("STRIDED_SLICE", [x, *operands], FLOAT, "StridedSlice", **masks)


def test_others(rng):
    x = sample(rng, (4, 6), "float32")
    check("TOPK_V2", [x, Operand(np.int32(3))], [FLOAT, INT])
    check("SPLIT_V", [x, given(2, -1), np.int32(1)], [FLOAT, FLOAT], "SplitV", num_splits=2)
    check("FILL", [given(2, 3), np.float32(1.5)], FLOAT)
    check("RANGE", [Operand(np.int32(each)) for each in (9, -2, -3)], INT)
    check("RANGE", [Operand(np.float32(each)) for each in (0.5, 3, 0.75)], FLOAT)

"""Integer operators, compiled, at the ends of their types and in their rarer forms."""

import itertools

import numpy as np
import pytest

import qnn
from tests.support.tflite import oracle
from tests.support.tflite.checks import assert_same
from tests.support.tflite.models import random_array
from tests.support.tflite.operators import Operand, arrays, build, check, result

UNIT_STRIDES = {"stride_h": 1, "stride_w": 1}


def whole_range(rng, shape, dtype, *parameters):
    return Operand(random_array(rng, shape, dtype), *parameters)


def check_compiled(name, inputs, output):
    data = build(name, inputs, output)
    y = qnn.compile(data, threads=1)(*arrays(inputs))
    assert_same([[y]], [oracle.run(data, arrays(inputs))])


@pytest.mark.parametrize(
    "old, new", list(itertools.permutations(["int8", "uint16", "float32", "int64"], 2))
)
def test_a_bitcast_to_another_width(rng, old, new):
    count = max(np.dtype(new).itemsize // np.dtype(old).itemsize, 1)
    check_compiled("BITCAST", [whole_range(rng, (5, count), old)], result(new))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64"])
def test_a_cast_from_float_saturates(dtype):
    x = Operand(np.float32([-1.5, 300.7, -300.7, 7e4, 3e9, -3e9, 1e20, -np.inf, np.nan]))
    check_compiled("CAST", [x], result(dtype))


@pytest.mark.parametrize("bounds", [(0, 2**62 + 1, 2**62), (3, -(2**60) - 1, -(2**59))])
def test_the_length_of_a_range_is_exact(bounds):
    check("RANGE", list(map(np.int64, bounds)), result("int64"))


@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_pools_need_no_scale(rng, name, dtype):
    x = whole_range(rng, (1, 5, 6, 3), dtype)
    check(name, [x], x, "Pool2D", filter_height=3, filter_width=2, **UNIT_STRIDES)


def test_a_product_of_plain_int8_matrices(rng):
    matrices = [whole_range(rng, shape, "int8") for shape in ((2, 3, 40), (2, 40, 5))]
    check("BATCH_MATMUL", matrices, result("int32"), "BatchMatMul")


def test_an_unsigned_product_with_a_negative_bound(rng):
    x = Operand(np.uint32([0, 1, 7]))
    graph = qnn.load(build("MUL", [x, x], x, "Mul", fused_activation_function=2))
    assert qnn.interpret(graph, x.data, x.data).tolist() == [0, 1, 1]


def test_the_parameters_of_int32_do_not_count(rng):
    x = whole_range(rng, (2, 4, 6, 3), "int32", 0.05, 3)
    check("MEAN", [x, [1, 2]], x, "Reducer")
    check("PAD", [x, [[0, 0], [1, 2], [1, 0], [0, 1]]], x)
    check("SPACE_TO_BATCH_ND", [x, [2, 2], [[1, 1], [0, 2]]], x)


@pytest.mark.parametrize("bias", [None, "int32", "int64"])
@pytest.mark.parametrize("scales", [0.01, [0.01, 0.013, 0.017, 0.011]])
def test_int16_weights(rng, bias, scales):
    x, w = whole_range(rng, (150, 4), "int16", 0.02), whole_range(rng, (4, 4), "int16", scales)
    biases = [whole_range(rng, (4,), "int16").data.astype(bias)] if bias else []
    biases = [Operand(each, 0.02 * np.array(scales)).fixed for each in biases]
    check("FULLY_CONNECTED", [x, w.fixed, *biases], result("int16", 20.3), "FullyConnected")


@pytest.mark.parametrize("kind", [0, 2, 4], ids=["unset", "int32", "int64"])
def test_the_type_of_an_absent_bias_picks_the_rounding(rng, kind):
    x = whole_range(rng, (1, 12, 12, 4), "int16", 0.02)
    inputs = [[1, 12, 12, 4], whole_range(rng, (4, 1, 1, 4), "int8", 0.01).fixed, x]
    options = {"quantized_bias_type": kind, **UNIT_STRIDES}
    check("TRANSPOSE_CONV", inputs, result("int16", 0.079), "TransposeConv", **options)


def test_long_int16_sums_do_not_wrap():
    """LiteRT's do, so the expected values are what the operators mean."""
    x = Operand(np.full((1, 300, 300, 1), 32767, "int16"), 0.01)
    window = {"padding": 1, "filter_height": 300, "filter_width": 300, **UNIT_STRIDES}
    for data in (
        build("MEAN", [x, [1, 2]], x, "Reducer"),
        build("SUM", [x, [1, 2]], result("int16", 900.0), "Reducer"),
        build("AVERAGE_POOL_2D", [x], x, "Pool2D", **window),
    ):
        assert qnn.interpret(qnn.load(data), x.data).item() == 32767

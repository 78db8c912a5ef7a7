import numpy as np
import pytest

import qnn
from tests.support.tflite import oracle
from tests.support.tflite.operators import Operand, build, check, kernels, like, result, sample

RELATIONS = ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]


def pairs(rng, dtype, reach=4.0):
    """Operands that broadcast, and then operands that need not."""
    for shapes in (((200, 1), (200,)), ((2, 3, 50), (2, 3, 50))):
        yield [sample(rng, shape, dtype, reach) for shape in shapes]


def without_zeros(x):
    return x.holding(np.where(x.data == x.zero_point, x.zero_point + 1, x.data))


@pytest.mark.parametrize("name", ["MAXIMUM", "MINIMUM"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "int16", "int32", "int64"])
def test_extremes(rng, name, dtype):
    for x, y in pairs(rng, dtype):
        check(name, [x, y], x)


@pytest.mark.parametrize("reference, dtype", kernels("float32 int8 int32", "int8 int16"))
def test_squared_difference(rng, reference, dtype):
    for x, y in pairs(rng, dtype):
        check("SQUARED_DIFFERENCE", [x, y], like(rng, x, 40), reference=reference)


@pytest.mark.parametrize("reference, dtype", kernels("float32 int8 uint8 int16", "int8 int16"))
def test_prelu(rng, reference, dtype):
    x = sample(rng, (2, 20, 20, 16), dtype)
    for shape in ((1, 1, 16), x.data.shape):
        slope = sample(rng, shape, dtype.replace("16", "8"), 0.5).fixed
        check("PRELU", [x, slope], like(rng, x), reference=reference)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_div(rng, dtype):
    for activation, (x, y) in zip((0, 3), pairs(rng, dtype), strict=True):
        check("DIV", [x, without_zeros(y)], x, "Div", fused_activation_function=activation)


@pytest.mark.parametrize("reference, dtype", kernels("int8 uint8 int16", "int8"))
def test_quantized_div(rng, reference, dtype):
    for x, y in pairs(rng, dtype):
        y, out = without_zeros(y), like(rng, x)
        shape = np.broadcast_shapes(x.data.shape, y.data.shape)
        data = build("DIV", [x, y], out, "Div", [shape])
        (expected,) = oracle.run(data, [x.data, y.data], reference)
        got = qnn.interpret(qnn.load(data, reference=reference), x.data, y.data)
        # Where the quotient rounds to zero, the kernels may shift by more than a word.
        top, bottom = ((v.data.astype(int) - v.zero_point) * v.scale for v in (x, y))
        tiny = np.abs(top / bottom / out.scale) < 0.5
        np.testing.assert_array_equal(got[~tiny], expected[~tiny])
        assert ((got == out.zero_point) | (got == expected))[tiny].all()


def test_quantized_division_by_zero_saturates():
    inputs = [Operand(np.int8([-5, 0, 5]), 0.1), Operand(np.int8([7]), 0.1, 7)]
    graph = qnn.load(build("DIV", inputs, result("int8", 0.1, 3), "Div"))
    assert qnn.interpret(graph, *(x.data for x in inputs)).tolist() == [-128, 3, 127]


@pytest.mark.parametrize("name", ["FLOOR_DIV", "FLOOR_MOD"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "int16", "int32"])
def test_flooring_division(rng, name, dtype):
    for x, y in pairs(rng, dtype):
        y = y.holding(np.where(y.data == 0, 3, y.data))
        check(name, [x, y], x)


def test_pow(rng):
    base = sample(rng, (50,), "float32")
    check("POW", [base.holding(abs(base.data)), base], base, tolerance=1e-6)
    check("POW", [base, 2.0], base)
    base, exponent = Operand(np.arange(-6, 7, dtype="int32")), Operand(np.int32([[0], [1], [7]]))
    check("POW", [base, exponent], base)
    check("POW", [base, exponent.fixed], base)


@pytest.mark.parametrize("reference, dtype", kernels("float32 int32", "int8"))
def test_add_n(rng, reference, dtype):
    first = sample(rng, (500,), dtype)
    terms = [first.holding(rng.permutation(first.data)) for _ in range(3)]
    check("ADD_N", terms, like(rng, first, 12), reference=reference)


@pytest.mark.parametrize("name", RELATIONS)
@pytest.mark.parametrize(
    "reference, dtype", kernels("float32 int8 uint8 int16 int32 int64", "int8")
)
def test_comparisons(rng, name, reference, dtype):
    for x, y in pairs(rng, dtype, 0.5):
        check(name, [x, y], result("bool"), reference=reference)


def test_logic(rng):
    for x, y in pairs(rng, "bool"):
        for name in ("LOGICAL_AND", "LOGICAL_OR", "EQUAL", "NOT_EQUAL"):
            check(name, [x, y], x)
        check("LOGICAL_NOT", [x], x)
    for x, y in pairs(rng, "int32"):
        check("BITWISE_XOR", [x, y], x)
        check("RIGHT_SHIFT", [x, y.holding(y.data % 9)], x)


def test_atan2(rng):
    edges = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, 1e-30])
    y, x = (np.append(rng.standard_normal(999), grid) for grid in np.meshgrid(edges, edges))
    y, x = Operand(np.float32(y)), Operand(np.float32(x))
    check("ATAN2", [y, x], x, tolerance=3e-7)


def test_fake_quant(rng):
    x = sample(rng, (999,), "float32")
    for low, high, bits in [(-1.3, 2.1, 8), (0.2, 1.0, 4), (-2.0, -1.0, 16)]:
        check("FAKE_QUANT", [x], x, "FakeQuant", min=low, max=high, num_bits=bits)


@pytest.mark.parametrize("kind", ["float32", "int32", "int8", "bool"])
def test_scatter_nd(rng, kind):
    updates = sample(rng, (4, 3), kind)
    for places in ([[0, 1], [1, 4], [1, 0], [0, 3]], [[1, 1], [0, 2], [1, 1], [0, 0]]):
        for given in (places, Operand(np.int32(places))):
            check("SCATTER_ND", [given, updates, [2, 5, 3]], updates)

import numpy as np
import pytest

import qnn
from qnn.op.quantized.table import every_integer
from tests.support.tflite.operators import Operand, build, check, kernels, like, result, sample

QUANTIZED = {
    "ABS": kernels("int8 int16", "int8 int16"),
    "ELU": kernels("int8", "int8"),
    "EXP": kernels("int8 int16"),
    "HARD_SWISH": kernels("int8 uint8", "int8"),
    "LOG": kernels("int8 int16"),
    "NEG": kernels("int8 int16"),
    "RSQRT": kernels("int8 int16", "int8 int16"),
    "SQRT": kernels("int8 int16"),
}


def every_value(rng, dtype, reach):
    return sample(rng, (), dtype, reach).holding(every_integer(np.dtype(dtype)))


@pytest.mark.parametrize(
    "name, reference, dtype", [(name, *each) for name in QUANTIZED for each in QUANTIZED[name]]
)
def test_quantized_functions_on_every_input(rng, name, reference, dtype):
    for reach in (0.5, 3, 7) if name == "EXP" else (0.3, 4, 60):
        x = every_value(rng, dtype, reach)
        if "SQRT" in name:
            x = x.holding(np.maximum(x.data, x.zero_point))
        check(name, [x], like(rng, x, reach), reference=reference)


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_gelu(rng, dtype, approximate):
    for reach in (1, 4, 10):
        x = every_value(rng, dtype, reach)
        check("GELU", [x], like(rng, x, reach), "Gelu", approximate=approximate)


@pytest.mark.parametrize("reference, dtype", kernels("int8 uint8 int16", "int8 int16"))
def test_leaky_relu(rng, reference, dtype):
    for alpha in (0.0, 0.2, 0.5, -0.25, *rng.uniform([0, -2], [3, 0])):
        x = every_value(rng, dtype, 4)
        for out in (x, like(rng, x)):
            check("LEAKY_RELU", [x], out, "LeakyRelu", alpha=alpha, reference=reference)


@pytest.mark.parametrize("name", ["ABS", "CEIL", "FLOOR", "NEG", "ROUND", "SIGN", "SQUARE"])
def test_exact_float_functions(name):
    x = Operand(np.arange(-4, 4, 0.25, "float32"))
    check(name, [x], x)


@pytest.mark.parametrize("name", ["COS", "ELU", "EXP", "HARD_SWISH", "LOG", "RSQRT", "SIN", "SQRT"])
def test_rounded_float_functions(rng, name):
    x = Operand(rng.uniform(-5, 5, 200).astype("float32"))
    check(name, [x], x, tolerance=1e-6)


def test_float_functions_with_options(rng):
    x = sample(rng, (200,), "float32")
    check("LEAKY_RELU", [x], x, "LeakyRelu", alpha=0.3)
    for approximate in (False, True):
        check("GELU", [x], x, "Gelu", approximate=approximate, tolerance=1e-6)


@pytest.mark.parametrize("name", ["ABS", "NEG", "SIGN"])
def test_plain_integers(name):
    x = Operand(np.int32([-7, 0, 9]))
    check(name, [x], x)


def test_casts(rng):
    names = ["bool", "int8", "uint8", "int16", "int32", "int64", "float32"]
    for source in names:
        x = Operand(np.array([0, 0.5, 1, 2.75, 100] + [-3.5] * (source[0] == "i")).astype(source))
        for target in names:
            check("CAST", [x], result(target))
    check("CAST", [sample(rng, (9,), "uint8")], result("float32"))
    check("BITCAST", [sample(rng, (9,), "int32")], result("uint32"))


def test_roots_take_negative_numbers_as_zero():
    x = Operand(np.int8([-9, 0]), 0.1)
    for name, expected in (("SQRT", 3), ("RSQRT", 127)):
        graph = qnn.load(build(name, [x], result("int8", 0.1, 3)))
        assert qnn.interpret(graph, x.data).tolist() == [expected] * 2


def test_a_table_needs_the_same_dtype_on_both_sides():
    data = build("EXP", [Operand(np.int8([1]), 0.1)], result("int16", 0.1))
    with pytest.raises(qnn.ModelError, match="EXP 't1': .* out is .* takes int8"):
        qnn.load(data)


@pytest.mark.parametrize("reference", ["litert", "tflite-micro"])
def test_scales_that_show_the_precision_of_a_multiplier(reference):
    steps = np.arange(-128, 128, dtype="int8")
    x, out = Operand(steps, 0.079653904, -128), result("int8", 0.02256823, -128)
    check("RSQRT", [x], out, reference=reference)
    # These ratios lie on a tie of the 16-bit multiplier, but for the rounding to float32.
    for tie in np.arange(20000.5, 32000, 300):
        x, out = Operand(steps, 0.05, -20), result("int8", 0.05 * 2**14 / tie, -120)
        check("HARD_SWISH", [x], out, reference=reference)

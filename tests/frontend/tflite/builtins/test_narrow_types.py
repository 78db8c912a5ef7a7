"""Tensors that are computed in types which qnn holds in wider ones."""

import numpy as np
import pytest

import qnn
from tests.support.tflite import oracle
from tests.support.tflite.checks import assert_matches_oracle
from tests.support.tflite.models import Model, random_array

#: Ties, the ends of the subnormal and the finite numbers, and what lies beyond.
EDGES = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 2**-25, 3 * 2**-25, 65519, 65520, 3.4e38, np.inf]


def through(x, middle, there="CAST", back="CAST", *parameters):
    model = Model()
    narrow = model.tensor(x.shape, middle, *parameters)
    model.op(there, [model.input(x.shape, x.dtype)], narrow)
    return model.build(model.op(back, [narrow], model.tensor(x.shape, "float32")))


@pytest.mark.parametrize("middle", ["float16", "bfloat16"])
@pytest.mark.parametrize("source", ["float32", "float64", "int16", "int32", "int64"])
def test_a_cast_rounds_and_overflows(rng, source, middle):
    if source.startswith("float"):
        spread = rng.standard_normal(500) * 10.0 ** rng.uniform(-9, 6, 500)
        x = np.concatenate([spread, EDGES, np.negative(EDGES), [np.nan]]).astype(source)
    else:
        x = random_array(rng, 500, source) >> rng.integers(0, 16, 500).astype(source)
    data = through(x, middle)
    assert_matches_oracle(data, [x])
    np.testing.assert_array_equal(qnn.compile(data, threads=1)(x), *oracle.run(data, [x]))


def test_float16_is_dequantized(rng):
    x = rng.standard_normal(99, "float32")
    assert_matches_oracle(through(x, "float16", back="DEQUANTIZE"), [x])


def test_a_constant_is_rounded_too():
    model = Model()
    half = model.op("CAST", [model.const([0.1, 2049.0])], model.tensor((2,), "float16"))
    whole = model.op("CAST", [half], model.tensor((2,), "float32"))
    x, y = model.input((2,), "float32"), model.tensor((2,), "float32")
    assert_matches_oracle(model.build(model.op("ADD", [x, whole], y)))


@pytest.mark.parametrize("name", ["ADD", "MUL"])
def test_float16_arithmetic_takes_and_gives_float32(rng, name):
    model, reach = Model(), 400 if name == "MUL" else 60000
    halves = list(rng.uniform(-reach, reach, (2, 500)).astype("float16"))
    operands = [model.input((500,), "float16") for _ in halves]
    data = model.build(model.op(name, operands, model.tensor((500,), "float16")))
    (expected,) = oracle.run(data, halves)
    y = qnn.interpret(qnn.load(data), *(x.astype("float32") for x in halves))
    np.testing.assert_array_equal(y, expected.astype("float32"), strict=True)


@pytest.mark.parametrize("middle", ["int4", "uint4", "int2"])
def test_packed_integers_saturate(middle):
    x = np.arange(-20, 20, 0.25, "float32")
    assert_matches_oracle(through(x, middle), [x])
    if middle != "int2":
        assert_matches_oracle(through(x, middle, "QUANTIZE", "DEQUANTIZE", 0.5, 2), [x])


def test_an_input_of_packed_integers_is_refused():
    model = Model()
    y = model.op("CAST", [model.input((4,), "int4", name="x")], model.tensor((4,), "float32"))
    with pytest.raises(qnn.UnsupportedError, match="'x' has the type INT4"):
        qnn.load(model.build(y))

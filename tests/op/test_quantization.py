"""quantize, dequantize and requantize against Python's integers and fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest

import qnn
from qnn import QType, Rounding
from qnn.testing import assert_native_equals_interpreter

DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32"]
HALF = Fraction(1, 2)


def away(x):
    return math.floor(abs(x) + HALF) * (-1 if x < 0 else 1)


def up(x):
    return math.floor(x + HALF)


def split(ratio):
    fraction, exponent = math.frexp(ratio)
    multiplier = away(Fraction(fraction) * 2**31)
    if multiplier == 2**31:
        multiplier, exponent = 2**30, exponent + 1
    return (0, 0) if exponent < -31 else (multiplier, exponent)


def product(x, top, bottom, rounding):
    """x * top / bottom, rounded as the rule's documentation says."""
    multiplier, exponent = split(top / bottom)
    power = Fraction(2) ** exponent
    match rounding:
        case Rounding.HALF_AWAY:
            return away(x * Fraction(top) / Fraction(bottom))
        case Rounding.HALF_EVEN:
            return round(x * Fraction(top) / Fraction(bottom))
        case Rounding.UPWARD:
            return up(x * multiplier * power / 2**31)
        case Rounding.TONEAREST:
            return away(x * multiplier * power / 2**31)
        case Rounding.TFLITE_DOUBLE:
            return away(up(x * multiplier * Fraction(max(power, 1)) / 2**31) * min(power, 1))
        case Rounding.TFLITE_INT16:
            return up(x * min((multiplier + 2**15) >> 16, 32767) * power / 2**15)
        case Rounding.FLOAT64_AWAY:
            return away(Fraction(x * (top / bottom)))
        case Rounding.FLOAT32_EVEN:
            return round(float(np.float32(x) * (np.float32(top) / np.float32(bottom))))


def limits(dtype):
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def saturate(x, dtype):
    return min(max(x, limits(dtype)[0]), limits(dtype)[1])


def zero_point(rng, dtype):
    low, high = limits(dtype)
    return int(rng.choice([low, high, 0, rng.integers(low, high)]))


def integers(rng, dtype, zero):
    """The edges of the type, the neighbours of the zero point, and values of every size."""
    low, high = limits(dtype)
    sizes = (rng.choice([-1, 1], 24) * 2 ** rng.uniform(0, np.iinfo(dtype).bits, 24)).astype(int)
    offsets = [*range(-6, 7), *sizes.tolist()]
    return [low, low + 1, high - 1, high, *(saturate(zero + each, dtype) for each in offsets)]


def ratios(rng):
    """Pairs of scales: ties, near ties, and ratios from tiny to huge."""
    fixed = [
        (1.0, 2.0),
        (0.5, 2.0),
        (3.0, 2.0),
        (1.0, 6.0),
        (0.1, 0.2),
        (0.3, 0.3),
        (1 - 2**-40, 1),
    ]
    return fixed + [(2 ** rng.uniform(-p, p), 2 ** rng.uniform(-p, p)) for p in (1, 4, 10, 20, 30)]


def run(op, x, source, *args, **kwargs):
    value = qnn.input("x", x.shape, source)
    return qnn.interpret(qnn.Graph([value], [op(value, *args, **kwargs)]), x)


@pytest.mark.parametrize("rounding", Rounding)
@pytest.mark.parametrize("source", DTYPES)
def test_requantize(source, rounding):
    rng = np.random.default_rng(DTYPES.index(source))
    for dtype in DTYPES:
        pairs = ratios(rng)
        rows = [(*pair, zero_point(rng, source), zero_point(rng, dtype)) for pair in pairs]
        x = np.array([integers(rng, source, row[2]) for row in rows], source)
        expected = [
            [saturate(product(q - zx, top, bottom, rounding) + zy, dtype) for q in entries]
            for entries, (top, bottom, zx, zy) in zip(x.tolist(), rows, strict=True)
        ]
        tops, bottoms, zx, zy = zip(*rows, strict=True)
        types = QType(source, tops, zx, axis=0), QType(dtype, bottoms, zy, axis=0)
        assert run(qnn.op.requantize, x, *types, rounding=rounding).tolist() == expected
        # One scale at a time takes other paths, in narrower integers.
        for at in rng.permutation(len(rows))[:4]:
            types = QType(source, tops[at], zx[at]), QType(dtype, bottoms[at], zy[at])
            assert run(qnn.op.requantize, x[at], *types, rounding=rounding).tolist() == expected[at]


@pytest.mark.parametrize("rounding", Rounding)
@pytest.mark.parametrize("dtype", DTYPES)
def test_quantize(dtype, rounding):
    rng = np.random.default_rng(DTYPES.index(dtype))
    tie = {"HALF_EVEN": round, "FLOAT32_EVEN": round, "UPWARD": up, "TFLITE_INT16": up}
    for scale in (1.0, 0.25, float(np.float32(0.1)), float(np.float32(rng.uniform(1e-6, 1e3)))):
        zero = zero_point(rng, dtype)
        ties = ((np.array(integers(rng, dtype, zero)) - zero + 0.5) * scale).astype(np.float32)
        x = np.concatenate([ties, -ties, np.nextafter(ties, 0), np.float32([0, 3e30, -3e30])])
        quotients = x.astype(np.float64) / scale if "32" in dtype else x / np.float32(scale)
        nearest = [tie.get(rounding.name, away)(Fraction(q)) for q in quotients.tolist()]
        y = run(qnn.op.quantize, x, "float32", QType(dtype, scale, zero), rounding=rounding)
        assert y.tolist() == [saturate(steps + zero, dtype) for steps in nearest]


@pytest.mark.parametrize("dtype", DTYPES)
def test_quantize_of_nan_and_infinities(dtype):
    low, high = limits(dtype)
    x = np.float32([np.nan, -np.inf, np.inf])
    for zero in (low, high):
        y = run(qnn.op.quantize, x, "float32", QType(dtype, 0.5, zero))
        assert y.tolist() == [low, low, high]


@pytest.mark.parametrize("dtype", DTYPES)
def test_dequantize(dtype):
    rng = np.random.default_rng(0)
    scales, zeros = np.float32([1, 0.1, 3e-9, 7e8]), [*limits(dtype), 0, zero_point(rng, dtype)]
    x = np.array([integers(rng, dtype, zero) for zero in zeros], dtype)
    expected = [
        [np.float32(q - zero) * scale for q in row]
        for row, scale, zero in zip(x.tolist(), scales, zeros, strict=True)
    ]
    y = run(qnn.op.dequantize, x, QType(dtype, scales, zeros, axis=0))
    np.testing.assert_array_equal(y, np.float32(expected), strict=True)


@pytest.mark.parametrize("rounding", Rounding)
def test_native_code_rounds_as_the_interpreter_does(rounding):
    rng = np.random.default_rng(0)
    inputs, outputs, arrays = [], [], []
    for source, dtype in zip(DTYPES, np.roll(DTYPES, list(Rounding).index(rounding)), strict=True):
        tops, bottoms = zip(*ratios(rng), strict=True)
        zero = zero_point(rng, source)
        arrays.append(np.array([integers(rng, source, zero) for _ in tops], source))
        inputs.append(qnn.input(source, arrays[-1].shape, QType(source, tops, zero, axis=0)))
        out = QType(dtype, bottoms, zero_point(rng, dtype), axis=0)
        outputs.append(qnn.op.requantize(inputs[-1], out, rounding=rounding))
        outputs.append(qnn.op.quantize(qnn.op.dequantize(inputs[-1]), out, rounding=rounding))
    assert_native_equals_interpreter(qnn.Graph(inputs, outputs), *arrays, targets=qnn.targets()[:1])


@pytest.mark.parametrize(("dtype", "out"), [("int32", "int8"), ("int64", "int16")])
def test_the_float64_rule_in_integers_agrees_at_every_near_tie(dtype, out):
    """Each ratio puts one product within a few units in the last place of a tie."""
    rng, most = np.random.default_rng(0), np.iinfo(out).max
    x = rng.integers(1, 2 ** rng.integers(1, 19, 4000), endpoint=True)
    ties = np.maximum(rng.integers(0, 2 ** rng.integers(0, most.bit_length(), 4000)), x >> 17)
    ratios = ((ties + 0.5) / x).view(np.int64) + rng.integers(-2, 3, 4000)
    limits = np.iinfo(dtype)
    sums = np.stack([x, -x, 0 * x, 0 * x + limits.min, 0 * x + limits.max]).astype(dtype)
    given = qnn.input("x", sums.shape, dtype)
    rule = qnn.Rounding.FLOAT64_AWAY
    y = qnn.Builder().rescale(given, ratios.view(float), qnn.QType(out, 1.0), rule)
    graph = qnn.Graph([given], [y])
    assert all(value.dtype.kind != "f" for value in graph.values())
    products = sums * ratios.view(float)
    whole = np.trunc(products)
    expected = whole + np.sign(products) * (np.abs(products - whole) >= 0.5)
    np.testing.assert_array_equal(qnn.interpret(graph, sums), expected.clip(-most - 1, most))

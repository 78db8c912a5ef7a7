"""The cheaper epilogues, tried on both sides of every step of the function that they replace."""

from fractions import Fraction

import numpy as np
import pytest

import qnn
from qnn.api import inspection
from qnn.op.rounding import double_round, multiply, split_multiplier
from tests.support.native import Case, every_family

b = qnn.Builder()


def exact(x, multiplier, shift):
    high = (x * multiplier + 2**30) >> 31
    return (abs(high) + 2 ** (shift - 1) >> shift) * (1 if high >= 0 else -1)


def around_steps(multiplier, shift, limit):
    unit = Fraction(2 ** (31 + shift), multiplier)
    centres = [round((level + Fraction(1, 2)) * unit) for level in range(-258, 258)]
    near = [centre + offset for centre in centres for offset in range(-3, 4)]
    return np.clip([*near, 0, -limit, limit], -limit, limit).tolist()


def rescaled(case, multipliers, shifts, zero, low, limit):
    columns = [around_steps(m, s, limit) for m, s in zip(multipliers, shifts, strict=True)]
    x = b.clamp(case.given(np.array(columns, np.int32).T.copy()), -limit, limit)
    y = b.clamp(double_round(x, np.array(multipliers), -np.array(shifts)) + zero, low, 127)
    wanted = [
        [min(max(exact(value, m, s) + zero, low), 127) for value in column]
        for column, m, s in zip(columns, multipliers, shifts, strict=True)
    ]
    return b.cast(y, "int8"), np.array(wanted).T


@every_family
@pytest.mark.parametrize("zero, low", [(-128, -128), (7, 7), (-3, -128)])
def test_double_rounding(zero, low, target):
    case, pairs = Case(zero + 128), []
    # Past a shift of 16 the steps lie beyond float32's integers, and past 2^30 x cannot double.
    for shifts, limit in [
        ((1, 4), 2**20),
        ((5, 12), 2**24),
        ((14, 19), 2**30 - 1),
        ((21, 23), 2**30),
    ]:
        multipliers = [2**30, 2**31 - 1, *case.random((9,), "int64", 2**30, 2**31 - 1).tolist()]
        counts = case.random((11,), "int64", *shifts).tolist()
        pairs.append(rescaled(case, multipliers, counts, zero, low, limit))
    outputs, expected = zip(*pairs, strict=True)
    case.check(outputs, target, expected)


def test_a_kernel_with_other_floats_keeps_rounding_to_nearest():
    case = Case()
    y, _ = rescaled(case, [1518500250] * 8, [9] * 8, -128, -128, 2**24)
    real = b.cast(y, "float32") * 0.1 + case.input(y.shape, "float32")
    changes_mode = [
        "ldmxcsr" in inspection.llvm_ir(qnn.Graph(case.values, [each]), "avx2")
        for each in (y, real)
    ]
    assert changes_mode == [True, False]
    case.check([real], "avx2")
    case.check([y, case.input((40,), "float32") / 3], "avx2")


@every_family
def test_a_sum_of_two_rescaled_tensors_on_every_pair(target):
    case = Case()
    x, y = (case.given(each.astype(np.int8)) for each in np.mgrid[-128:128, -128:128])

    def scaled(value, zero):
        multiplier = case.random((), "int64", 2**30, 2**31 - 1)
        return double_round((b.cast(value, "int32") - zero) << 20, multiplier, np.array(-1))

    totals = [scaled(x, 5) + scaled(y, -128), scaled(x, 0) - scaled(y, 9), scaled(x, 1) + 3]
    outputs = [
        b.saturate(double_round(t, np.array(1518500250), np.array(-18)), "int8") for t in totals
    ]
    case.check(outputs, target)


@pytest.mark.parametrize("target", ["avx2", "avx512vnni"])
@pytest.mark.parametrize("limit", [2**20, 2**22 + 1])
def test_a_biased_sum_is_read_as_a_float_if_it_spans_23_bits_at_most(limit, target):
    case, bias = Case(), np.int32([0, 5, -70_000, 999, -(2**29), 3, -1, 2**29])
    multipliers, shifts = case.random((8,), "int64", 2**30, 2**31 - 1), [2, 5, 7, 8, 25, 6, 9, 24]
    columns = [around_steps(int(m), s, 2**30) for m, s in zip(multipliers, shifts, strict=True)]
    sums = np.clip(np.transpose(columns) - bias, -limit, limit)
    x = b.clamp(case.given(sums.astype(np.int32, order="C")), -limit, limit) + bias
    y = b.cast(b.clamp(double_round(x, multipliers, -np.array(shifts)), 0, 255), "uint8")
    wanted = np.vectorize(exact)((sums + bias).astype(object), multipliers.astype(object), shifts)
    case.check([y], target, [wanted.clip(0, 255)])
    assert ("sitofp" in inspection.llvm_ir(qnn.Graph(case.values, [y]), target)) == (limit > 2**22)


@every_family
@pytest.mark.parametrize("low", [0, -128])
def test_channels_whose_ratios_are_near_one_or_above(low, target):
    case, ratios = Case(), np.array([0.003, 0.3, 0.5, 0.77, 1.0, 1.9, 5.3, 0.04])
    sums = np.arange(-45_000, 45_000, dtype=np.int32)[:, None].repeat(8, 1)
    x = b.clamp(case.given(sums), -(2**20), 2**20)
    y = b.clamp(multiply(x, ratios, 1, qnn.Rounding.TFLITE_DOUBLE), low, 127)
    multipliers, exponents = split_multiplier(ratios)
    high = ((sums << exponents.clip(0)) * multipliers + 2**30) >> 31
    right = (-exponents).clip(0)
    wanted = np.sign(high) * ((np.abs(high) + (1 << right >> 1)) >> right)
    case.check([b.cast(y, "int8")], target, [wanted.clip(low, 127)])


@pytest.mark.parametrize("target", ["avx2", "avx512vnni"])
@pytest.mark.parametrize("low", [0, -100])
def test_a_float64_rescale_in_float32(low, target):
    case, ratios = Case(), np.array([0.1, 0.25, 1 / 3, 0.003, 0.0123, 0.9, 1 / 255, 0.05])
    centres = np.rint((np.arange(-130, 130)[:, None] + 0.5) / ratios)
    sums = np.concatenate([centres + each for each in range(-2, 3)]).astype(np.int32)
    x = b.clamp(case.given(sums - 7), -(2**20), 2**20) + np.full(8, 7, np.int32)
    y = b.cast(b.clamp(multiply(x, ratios, 1, qnn.Rounding.FLOAT64_AWAY), low, 127), "int8")
    products = sums * ratios
    wanted = np.sign(products) * (np.floor(np.abs(products)) + (np.abs(products) % 1 >= 0.5))
    case.check([y], target, [wanted.clip(low, 127)])
    assert "double" not in inspection.llvm_ir(qnn.Graph(case.values, [y]), target)
    unclamped = multiply(x, ratios, 1, qnn.Rounding.FLOAT64_AWAY)
    both = b.clamp(unclamped, low, 127) + unclamped
    case.check([both], target, [wanted.clip(low, 127) + wanted])

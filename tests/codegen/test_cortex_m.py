"""Random layers on the kernels for the DSP extension and for Helium, under qemu."""

import numpy as np
import pytest

import qnn
from qnn.api.binaries import program_for
from tests.codegen import test_rescale
from tests.support.native import TARGETS, Case

both_targets = pytest.mark.parametrize("target", ["dsp", "helium"])
both_dtypes = pytest.mark.parametrize("dtype", ["int8", "int16"])
ROUNDINGS = [qnn.Rounding.TFLITE_DOUBLE, qnn.Rounding.UPWARD]


def pick(case, *choices):
    return choices[case.rng.integers(len(choices))]


def activations(case, shape, dtype):
    zero = pick(case, -128, 0, 5) if dtype == "int8" else 0
    return case.input(shape, qnn.QType(dtype, 1 / np.iinfo(dtype).max, zero))


def weights(case, shape):
    scales = case.rng.uniform(0.5, 1, shape[0]) / (64 * np.prod(shape[1:]) ** 0.5)
    return qnn.const(case.random(shape, "int8"), qnn.QType("int8", scales, axis=0))


def rescaled(case, total, dtype):
    zero = pick(case, -128, 0, 9) if dtype == "int8" else 0
    out = qnn.QType(dtype, 2 / np.iinfo(dtype).max, zero)
    return qnn.op.requantize(total, out, rounding=pick(case, *ROUNDINGS))


def convolution(case, dtype, channels, filters, groups):
    size = pick(case, (1, 1), (1, 1), (3, 3), (3, 3), (5, 3), (1, 4), (2, 1))
    dilation, padding = pick(case, 1, 1, 1, 2), pick(case, 0, 0, 1)
    image = [(side - 1) * dilation + pick(case, 1, 2, 3, 5, 8) for side in size]
    total = qnn.op.conv2d(
        activations(case, (pick(case, 1, 1, 2), *image, channels), dtype),
        weights(case, (filters, *size, channels // groups)),
        strides=(pick(case, 1, 1, 2), pick(case, 1, 1, 2)),
        dilation=(dilation, dilation),
        padding=(padding,) * 4,
        groups=groups,
    )
    return rescaled(case, total, dtype)


def random_layer(case, kind, dtype):
    channels = pick(case, 1, 2, 3, 5, 8, 13, 16, 21, 32, 50)
    filters = pick(case, 1, 3, 4, 7, 16, 33, 67, 130)
    if kind == "depthwise":
        return convolution(case, dtype, channels + 1, channels + 1, channels + 1)
    if kind == "conv":
        groups = pick(case, 1, 1, 1, 2)
        return convolution(case, dtype, groups * channels, groups * filters, groups)
    terms = channels * pick(case, 1, 3, 7)
    x = activations(case, (pick(case, 1, 1, 2, 7), terms), dtype)
    return rescaled(case, qnn.op.dense(x, weights(case, (filters, terms))), dtype)


@both_targets
@both_dtypes
@pytest.mark.parametrize("kind", ["conv", "depthwise", "dense"])
def test_random_layers(kind, dtype, target, seed=0):
    case = Case([seed, *f"{kind} {dtype} {target}".encode()])
    outputs = [random_layer(case, kind, dtype) for _ in range(6)]
    case.check(outputs, target)
    assert sum("strip" in name for name in case.algorithms(outputs, target)) >= 4


@both_targets
@both_dtypes
def test_weights_take_a_byte_each(dtype, target):
    case = Case()
    total = qnn.op.conv2d(activations(case, (1, 9, 9, 36), dtype), weights(case, (256, 1, 1, 36)))
    program = program_for(qnn.Graph(case.values, [rescaled(case, total, dtype)]), TARGETS[target])
    assert program.constants.size < 256 * (36 + 13) + 512  # 13 bytes of bias and scale


@both_targets
@pytest.mark.parametrize("zero, low", [(-128, -128), (-3, -128)])
def test_rescales_in_words_around_every_step(zero, low, target):
    test_rescale.test_double_rounding(zero, low, target)


@both_targets
def test_an_add_on_every_pair(target):
    test_rescale.test_a_sum_of_two_rescaled_tensors_on_every_pair(target)


def test_helium_selects_wide_lanes_by_narrow_floats():
    case, b = Case(), qnn.Builder()
    x, y = case.input((9,), "float32"), case.input((9,), "int64")
    case.check([b.select(b.lt(x, 0.0), y, y * 3), b.cast(x * 1e19, "int64")], "helium")

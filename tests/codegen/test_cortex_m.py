"""Random layers on the microcontrollers' kernels, under qemu."""

import re

import numpy as np
import pytest

import qnn
from qnn.api import inspection
from qnn.api.binaries import program_for
from tests.codegen import test_rescale
from tests.support.native import Case, target_of
from tests.support.tflite import layers

every_core = pytest.mark.parametrize("target", ["dsp", "helium", "cortex-m0", "cortex-m3"])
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


@every_core
@both_dtypes
@pytest.mark.parametrize("kind", ["conv", "depthwise", "dense"])
def test_random_layers(kind, dtype, target, seed=0):
    case = Case([seed, *f"{kind} {dtype} {target}".encode()])
    outputs = [random_layer(case, kind, dtype) for _ in range(6)]
    case.check(outputs, target)
    assert sum("strip" in name for name in case.algorithms(outputs, target)) >= 4


@every_core
@both_dtypes
def test_weights_take_a_byte_each(dtype, target):
    case = Case()
    total = qnn.op.conv2d(activations(case, (1, 9, 9, 36), dtype), weights(case, (256, 1, 1, 36)))
    program = program_for(qnn.Graph(case.values, [rescaled(case, total, dtype)]), target_of(target))
    assert program.constants.size < 256 * (36 + 13) + 512  # 13 bytes of bias and scale


@every_core
def test_weights_with_a_zero_point_take_a_byte_each(target):
    case, outputs = Case(), []
    for zero, size, channels, dtype in [
        (3, 1, 37, "uint8"),
        (255, 3, 5, "int8"),
        (99, 2, 8, "int8"),
    ]:
        w = case.random((70, size, size, channels), "uint8")
        x = case.input((1, 4, 5, channels), qnn.QType(dtype, 0.01, 7))
        outputs.append(qnn.op.conv2d(x, qnn.const(w, qnn.QType("uint8", 0.01, zero))))
    case.check(outputs, target)
    assert sum(name.startswith("strip int8") for name in case.algorithms(outputs, target)) == 3


@every_core
def test_a_depth_multiplier_repeats_no_channel(target):
    case = Case()
    outputs = [convolution(case, "int8", 5, 5 * times, 5) for times in (2, 3, 8)]
    case.check(outputs, target)
    assert sum(name.startswith("strip") for name in case.algorithms(outputs, target)) == 3


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_extremes_a_word_at_a_time(dtype):
    case, b, outputs = Case(), qnn.Builder(), []
    for kind, size, channels in [("max", 2, 6), ("min", 3, 35), ("max", 4, 16)]:
        x, y = (case.input((1, 5, 6, channels), dtype) for _ in range(2))
        outputs += [b.reduce_window(kind, x, (size, size), (1, 2), (1, 1)), b.min(b.max(x, y), 9)]
    case.check(outputs, "dsp")
    assert "\tsel\t" in inspection.assembly(qnn.Graph(case.values, outputs), target_of("dsp"))


def test_thumb1_multiplies_wide_without_the_library():
    case, ends = Case(), [-(2**31), -(2**31) + 1, -65536, -1, 0, 65535, 2**30, 2**31 - 1]
    values = np.array([*ends, *case.random(40, "int32")], np.int32)
    x, y = (case.given(each) for each in np.meshgrid(values, values))
    outputs = [qnn.op.prim.MulhRound()(x, y)]
    case.check(outputs, "cortex-m0")
    assert "lmul" not in inspection.assembly(qnn.Graph([x, y], outputs), target_of("cortex-m0"))


@every_core
@pytest.mark.parametrize("zero, low", [(-128, -128), (-3, -128)])
def test_rescales_in_words_around_every_step(zero, low, target):
    test_rescale.test_double_rounding(zero, low, target)


@every_core
def test_an_add_on_every_pair(target):
    test_rescale.test_a_sum_of_two_rescaled_tensors_on_every_pair(target)


def test_helium_selects_wide_lanes_by_narrow_floats():
    case, b = Case(), qnn.Builder()
    x, y = case.input((9,), "float32"), case.input((9,), "int64")
    case.check([b.select(b.lt(x, 0.0), y, y * 3), b.cast(x * 1e19, "int64")], "helium")


@pytest.mark.parametrize("target", ["dsp", "helium"])
def test_an_add_that_is_defined_in_floats_takes_none(target):
    case, every = Case(), np.arange(-128, 128, dtype=np.int8)
    outputs = []
    for scales in case.rng.uniform(0.01, 0.1, (6, 3)):
        a, b, out = (qnn.QType("int8", scale, pick(case, -128, 3)) for scale in scales)
        x, y = map(case.given, np.meshgrid(every, every), (a, b))
        outputs.append(qnn.op.add(x, y, out))
    case.check(outputs, target)
    assert "float" not in program_for(qnn.Graph(case.values, outputs), target_of(target)).llvm_ir


@pytest.mark.parametrize("layer, kind, reference", [x for x in layers.FAMILIES if "int" in x[1]])
def test_an_integer_operator_computes_with_no_float(layer, kind, reference):
    graph = qnn.load(layers.random_layer(layer, kind, reference, 0), reference=reference)
    floats = re.search("float|double", program_for(graph, target_of("cortex-m0")).llvm_ir)
    assert bool(floats) == any(port.dtype.kind == "f" for port in (*graph.inputs, *graph.outputs))

"""Randomly built layers against LiteRT's reference kernels and tflite-micro."""

import os

import numpy as np
import pytest

import qnn
from tests.support.tflite import oracle
from tests.support.tflite.checks import (
    assert_matches_oracle,
    assert_same,
    interpret_calls,
    random_calls,
)
from tests.support.tflite.layers import FAMILIES, LAYERS, random_layer
from tests.support.tflite.models import Model, pack, unpack


@pytest.mark.parametrize(("layer", "kind", "reference"), FAMILIES)
def test_a_random_layer_matches_its_oracle(layer, kind, reference):
    tolerance = 1e-5 if kind in ("float32", "hybrid") else 0
    calls = 5 if layer in ("lstm", "svdf") else 1
    for seed in range(4 * int(os.environ.get("QNN_TEST_SEEDS", "1"))):
        data = random_layer(layer, kind, reference, seed)
        assert_matches_oracle(data, reference=reference, calls=calls, tolerance=tolerance)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_compiled_random_layer_matches_litert(layer):
    data = random_layer(layer, "int16" if layer == "shifted_sum" else "int8", "litert", 8)
    graph = qnn.load(data)
    model, calls = qnn.compile(graph, threads=1), random_calls(graph, 3)
    assert_same([[model(*inputs)] for inputs in calls], oracle.run_calls(data, calls))


def test_micro_clips_a_saturated_cell_symmetrically():
    data = random_layer("lstm", "int16", "tflite-micro", 17)
    assert_matches_oracle(data, reference="tflite-micro", calls=4)


@pytest.mark.parametrize("reference", ["litert", "tflite-micro"])
@pytest.mark.parametrize("name", ["FULLY_CONNECTED", "CONV_2D"])
@pytest.mark.parametrize(
    ("dtype", "bias_dtype"), [("int8", "int32"), ("int16", "int32"), ("int16", "int64")]
)
def test_accumulators_next_to_a_tie(reference, name, dtype, bias_dtype):
    """Only these show the precision in which the multiplier is formed."""
    rng, count = np.random.default_rng(0), 2000
    x_scale, w_scale = rng.uniform(0.001, 0.002, 2).astype(np.float32).tolist()
    steps, ratio = (1, 2**22 * 1.3) if dtype == "int8" else (200, 2**14 * 1.3)
    out_scale = float(np.float32(x_scale * w_scale * ratio))
    ties = (rng.integers(20, 120, count) * steps + 0.5) * out_scale / (x_scale * w_scale)
    image = (1, 1) if name == "CONV_2D" else ()
    model = Model()
    inputs = [
        model.input((1, *image, 1), dtype, x_scale),
        model.const(np.ones((count, *image, 1)), "int8", w_scale),
        model.const(np.round(ties) + rng.integers(-30, 30, count), bias_dtype, x_scale * w_scale),
    ]
    y = model.tensor((1, *image, count), dtype, out_scale)
    if image:
        model.op(name, inputs, y, "Conv2DOptions", stride_h=1, stride_w=1)
    else:
        model.op(name, inputs, y, "FullyConnectedOptions")
    assert_matches_oracle(model.build(y), [np.zeros((1, *image, 1), dtype)], reference=reference)


@pytest.mark.parametrize("reference", ["litert", "tflite-micro"])
@pytest.mark.parametrize("name", ["LOGISTIC", "TANH"])
@pytest.mark.parametrize("scale", [2.0**-12, 2.0**-11, 1 / 4095, 3.1e-5, 7.7e-4])
def test_every_int16_through_a_sigmoid(reference, name, scale):
    model = Model()
    x = model.input((65536,), "int16", scale)
    data = model.build(model.op(name, [x], model.tensor((65536,), "int16", 2.0**-15)))
    assert_matches_oracle(data, [np.arange(-32768, 32768, dtype=np.int16)], reference=reference)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_plain_integer_arithmetic(dtype):
    model = Model()
    x, y = model.input((3, 4), dtype), model.input((4,), dtype)
    for name in ("ADD", "MUL", "SUB"):
        x = model.op(name, [x, y], model.tensor((3, 4), dtype), f"{name.capitalize()}Options")
    mean = model.op("MEAN", [x, model.const([1])], model.tensor((3,), dtype), "ReducerOptions")
    inputs = [np.arange(-9, 3, dtype=dtype).reshape(3, 4), np.array([5, -3, 0, 7], dtype)]
    assert_matches_oracle(model.build(x, mean), inputs)


def test_a_cell_too_fine_for_litert_has_the_integers_of_tflite_micro():
    """The converter gives 2^-16 to a cell that stays under 0.5, and LiteRT then skips the tanh."""
    root = unpack(random_layer("lstm", "int8", "tflite-micro", 0))
    main = root.subgraphs[0]
    main.tensors[main.operators[0].inputs[19]].quantization.scale = [2.0**-16]
    main.operators[0].builtinOptions.cellClip = 0.0
    graph = qnn.load(pack(root))
    calls = random_calls(graph, 3)
    expected = oracle.run_calls(pack(root), calls, "tflite-micro")
    assert_same(interpret_calls(graph, calls), expected)


@pytest.mark.parametrize("reference", ["litert", "tflite-micro"])
def test_svdf_forms_its_ratios_in_float64(reference):
    """One output in 100,000 shows it."""
    rng, count = np.random.default_rng(0), 3000
    for x_scale, w_scale, t_scale in rng.uniform(0.01, 0.02, (4, 3)):
        model, memory = Model(), x_scale * w_scale * 1.3
        inputs = [
            model.input((200, 2), "int8", x_scale),
            model.const(rng.integers(-127, 128, (count, 2)), "int8", w_scale),
            model.const(rng.integers(500, 1000, (count, 1)), "int16", t_scale),
            model.const(np.zeros(count), "int32", memory * t_scale),
            model.tensor((200, count), "int16", memory, is_variable=True),
        ]
        y = model.tensor((200, count), "int8", memory * t_scale * rng.uniform(5e4, 9e4))
        model.op("SVDF", inputs, y, "SVDFOptions", rank=1, fused_activation_function=1)
        assert_matches_oracle(model.build(y), reference=reference)

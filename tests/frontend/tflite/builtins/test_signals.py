"""Spectra, volumes and plain recurrences."""

import pytest

import qnn
from tests.support.tflite.checks import assert_matches_oracle
from tests.support.tflite.layers import Draw
from tests.support.tflite.models import Model
from tests.support.tflite.operators import check, sample


def spectrum(shape, lengths):
    model = Model()
    x = model.input(shape, "float32")
    y = model.op("RFFT2D", [x, model.const(lengths)], model.tensor((), "complex64"))
    return model, model.op("RESHAPE", [y, model.const([2, -1])], model.tensor((), "complex64"))


@pytest.mark.parametrize("shape", [(2, 1, 50), (2, 3, 7), (2, 1, 5, 70)])
@pytest.mark.parametrize("lengths", [[1, 64], [4, 16]])
def test_the_parts_of_a_spectrum(shape, lengths):
    model, y = spectrum(shape, lengths)
    names = ("REAL", "IMAG", "COMPLEX_ABS")
    parts = [model.op(name, [y], model.tensor((), "float32")) for name in names]
    assert_matches_oracle(model.build(*parts), tolerance=1e-6)


def test_other_uses_of_complex_numbers_are_refused():
    model, y = spectrum((2, 1, 8), [1, 8])
    with pytest.raises(qnn.UnsupportedError, match="is complex"):
        qnn.load(model.build(y))
    y = model.op("CAST", [y], model.tensor((), "float32"))
    with pytest.raises(qnn.UnsupportedError, match="CAST.*is complex"):
        qnn.load(model.build(y))


def per_axis(pattern, values):
    return {pattern.format(axis): int(value) for axis, value in zip("dhw", values, strict=True)}


@pytest.mark.parametrize("padding", [0, 1])
def test_conv_3d(rng, padding):
    for _ in range(4):
        size, strides, dilation = rng.integers(1, 4, (3, 3))
        x, w = sample(rng, (2, 7, 8, 9, 3), "float32"), sample(rng, (*size, 3, 4), "float32").fixed
        options = per_axis("stride_{}", strides) | per_axis("dilation_{}_factor", dilation)
        options |= {"padding": padding, "fused_activation_function": 1, "tolerance": 1e-5}
        check("CONV_3D", [x, w, sample(rng, (4,), "float32").fixed], x, "Conv3D", **options)


@pytest.mark.parametrize("padding", [0, 1])
def test_conv_3d_transpose(rng, padding):
    for _ in range(6):
        size, strides, image = rng.integers(1, 4, (3, 3))
        x, w = sample(rng, (2, *image, 3), "float32"), sample(rng, (*size, 4, 3), "float32").fixed
        grown = (image - 1) * strides + (size if padding else 1) + rng.integers(strides)
        inputs = [[2, *grown.tolist(), 4], w, x, sample(rng, (4,), "float32").fixed]
        options = per_axis("stride_{}", strides) | {"padding": padding, "tolerance": 1e-5}
        check("CONV_3D_TRANSPOSE", inputs, x, "Conv3D", **options)


@pytest.mark.parametrize("leading, time_major", [((2,), None), ((3, 2), True), ((2, 3), False)])
@pytest.mark.parametrize("activation", [1, 4])
def test_rnn(leading, time_major, activation):
    d = Draw("float32", "litert", 0)
    inputs = [d.data((*leading, 6)), d.weights((5, 6), 6), d.weights((5, 5), 5), d.bias(5)]
    inputs.append(d.tensor((2, 5), "float32", is_variable=True))
    y, options = d.result((*leading, 5)), {"fused_activation_function": activation}
    if time_major is None:
        d.op("RNN", inputs, y, "RNNOptions", **options)
    else:
        options["time_major"] = time_major
        d.op("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, y, "SequenceRNNOptions", **options)
    assert_matches_oracle(d.build(y), calls=3, tolerance=1e-5)

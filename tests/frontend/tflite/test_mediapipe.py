"""MediaPipe's transposed convolution, which LiteRT runs through XNNPACK."""

import struct

import numpy as np
import pytest

import qnn
from tests.support.tflite import oracle
from tests.support.tflite.checks import assert_same, random_calls
from tests.support.tflite.models import Model

SAME, VALID = 1, 2


def layer(options, window, image):
    model, rng = Model(), np.random.default_rng(0)
    x = model.input((1, 4, 5, 2), "float32", name="x")
    w, bias = (model.const(rng.standard_normal(s, "float32")) for s in ((3, *window, 2), 3))
    y, custom = model.tensor((1, *image, 3), "float32"), struct.pack(f"<{len(options)}i", *options)
    return model.build(model.op("Convolution2DTransposeBias", [x, w, bias], y, custom=custom))


def assert_agrees(data, tolerance, **options):
    graph = qnn.load(data, **options)
    (inputs,) = random_calls(graph)
    expected = oracle.run(data, inputs, "stock-litert")
    assert_same([[qnn.compile(graph, threads=1)(*inputs)]], [expected], tolerance)


@pytest.mark.parametrize(
    "options, window, image",
    [
        ((SAME, 2, 2), (2, 2), (8, 10)),
        ((SAME, 2, 2), (3, 4), (7, 10)),
        ((SAME, 1, 3), (4, 3), (12, 5)),
        ((VALID, 2, 2, 0), (3, 3), (9, 12)),
    ],
)
def test_a_layer(options, window, image):
    assert_agrees(layer(options, window, image), 1e-6)


def test_another_batch():
    assert_agrees(layer((SAME, 2, 2), (3, 3), (8, 10)), 1e-6, shapes={"x": (3, 4, 5, 2)})


@pytest.mark.parametrize(
    "options, message",
    [
        ((SAME, 2), "options have 8 bytes"),
        ((0, 2, 2), "padding is unknown"),
        ((SAME, 0, 2), "strides"),
        ((SAME, 3, 3), "do not lead from"),
        ((SAME, 2, 2, 1), "options past the padding"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(qnn.QnnError, match=message):
        qnn.load(layer(options, (3, 3), (8, 10)))


def test_selfie_segmentation(corpus):
    data = (corpus / "published" / "mp_selfie_segmentation.tflite").read_bytes()
    photos = np.load(corpus / "data" / "vww.npz")["x"][:4] / np.float32(255)
    model = qnn.compile(data, threads=1)
    inputs = [[x.repeat(3, 0).repeat(3, 1)[None, :256, :256].copy()] for x in photos]
    expected = np.stack(oracle.run_calls(data, inputs, "stock-litert"))[:, 0]
    assert expected.max() > 0.9, "some photo shows a person"
    np.testing.assert_allclose([model(*x) for x in inputs], expected, rtol=0, atol=1e-4)

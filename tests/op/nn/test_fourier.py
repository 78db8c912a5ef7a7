"""The phase of the bins that are real."""

import numpy as np
import pytest

import qnn
from qnn.op import nn


@pytest.mark.parametrize("op", [nn.Stft(20, 20), nn.Dft(20, onesided=True)], ids=["stft", "dft"])
def test_a_negative_real_bin_lies_above_the_axis(op):
    data = np.random.default_rng(0).standard_normal((50, 20, 1), np.float32)
    x = qnn.input("x", data.shape, "float32")
    found = qnn.compile(qnn.Graph([x], [op(x)]))(data).reshape(50, 11, 2)[:, [0, 10]]
    wanted = np.fft.rfft(data[..., 0].astype(np.float64))[:, [0, 10]]
    np.testing.assert_array_equal(found[..., 1] > 0, wanted.real < 0)
    np.testing.assert_allclose(found[..., 1], 0, atol=1e-10)
    np.testing.assert_allclose(found[..., 0], wanted.real, atol=1e-5)

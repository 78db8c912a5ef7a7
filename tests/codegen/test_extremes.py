"""Dynamic quantization's one pass over a large tensor."""

import numpy as np
import pytest

import qnn
from qnn.op.compat.onnxruntime.dynamic import DynamicQuantize
from tests.support.native import Case


@pytest.mark.parametrize("target", ["avx2", "avx512", "generic"])
def test_the_same_as_two_passes(target):
    case = Case()
    x = case.input((3, 1401), "float32")
    case.arrays[0][1, 7], case.arrays[0][2, -1] = np.nan, 9
    outputs = list(DynamicQuantize().apply(x))
    assert "extremes" in case.algorithms(outputs, target)
    case.check(outputs, target)


def test_every_entry_of_any_length_counts():
    x = qnn.input("x", ("n",), "float32")
    model = qnn.compile(qnn.Graph([x], DynamicQuantize().apply(x)[1:]), threads=1)
    assert model(np.float32([])) == (1, 0)
    for length in (2, 31, 64, 1100):
        for at in range(length):
            data = np.zeros(length, np.float32)
            data[at], data[at - 1] = 200, -55
            assert model(data) == (1, 55)

"""Ops that choose by value, pool regions or draw numbers, against their references."""

import numpy as np
import pytest

from qnn.op import nn
from qnn.op.nn.random import split_mix
from tests.support.op_files import assert_agrees_everywhere

rng = np.random.default_rng(5)
BOXES, SCORES = rng.random((3, 40, 4), np.float32), rng.random((3, 40), np.float32).round(1)
IMAGE = rng.normal(size=(2, 6, 7, 3)).astype(np.float32)
REGIONS = np.float32([[1, 0.5, 9.3, 7], [-6, 2, 20, 15], [4, 4, 4.2, 3], [0, 0, 13, 11]])
WHICH = np.array([1, 0, 0, 1])


def scalars(*numbers):
    return [np.array(number, np.float32) for number in numbers]


CASES = [
    (nn.NonZero(), [np.float32(rng.choice([0, -0.0, 2, np.nan], 200))]),
    (nn.NonZero(), [np.arange(70) > 2]),
    (nn.Unique(), [np.float32(rng.choice([0, -0.0, 2, -1, 7.5], (70, 1)))]),
    (nn.Unique(sorted=False), [rng.integers(-1, 2, (20, 3))]),
    (nn.NonMaxSuppression(50), [BOXES, SCORES, *scalars(0.3, 0.2)]),
    (nn.NonMaxSuppression(9, strict=True), [BOXES, SCORES, *scalars(0.5, 0.3, 0.1)]),
    (nn.RoiAlign((2, 3), scale=0.5), [IMAGE, REGIONS, WHICH]),
    (nn.RoiAlign((3, 2), 2, half_pixel=False, mode="max"), [IMAGE, REGIONS, WHICH]),
    (nn.Random((3, 50)), [np.array(-7)]),
    (nn.Random((100,), "normal"), [np.array(2**62)]),
]


@pytest.mark.parametrize(("op", "arrays"), CASES, ids=[op.name for op, _ in CASES])
def test_an_op_agrees_with_its_reference_everywhere(op, arrays, tmp_path):
    assert_agrees_everywhere(op, arrays, tmp_path)


def test_the_generator_is_split_mix_64():
    state, expected = 1234567, []
    for _ in range(5):
        bits = state = (state + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        expected.append(bits ^ bits >> 31)
    assert split_mix(np.array(1234567), np.arange(5)).view(np.uint64).tolist() == expected

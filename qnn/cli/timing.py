"""Timing whole calls from Python."""

import time
from collections.abc import Callable

import numpy as np

from qnn import dtypes
from qnn.dtypes import Array
from qnn.ir import Value, dims


def call_times(call: Callable[[], object], seconds: float) -> Array:
    """Milliseconds for each call made in about `seconds`, less the first third, which warm up."""
    marks = [time.perf_counter()]
    while len(marks) <= 3 or marks[-1] - marks[0] < seconds:
        call()
        marks.append(time.perf_counter())
    return np.diff(marks)[(len(marks) - 1) // 3 :] * 1e3


def random_input(value: Value, random: np.random.Generator) -> Array:
    """Data that any model takes. Plain integers may be indices or masks, so they are all 1."""
    shape = dims.static(value.shape)
    if value.dtype.kind == "f":
        return np.asarray(random.random(shape), value.dtype)
    if value.qtype is None and value.dtype not in (dtypes.INT8, dtypes.UINT8):
        return np.ones(shape, value.dtype)
    low, high = dtypes.int_range(value.dtype)
    return np.asarray(random.integers(low, high, shape, value.dtype, endpoint=True))

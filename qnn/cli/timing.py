"""Timing whole calls from Python."""

import time
from collections.abc import Callable

import numpy as np

from qnn.dtypes import Array


def call_times(call: Callable[[], object], seconds: float) -> Array:
    """Milliseconds for each call made in about `seconds`, less the first third, which warm up."""
    marks = [time.perf_counter()]
    while len(marks) <= 3 or marks[-1] - marks[0] < seconds:
        call()
        marks.append(time.perf_counter())
    return np.diff(marks)[(len(marks) - 1) // 3 :] * 1e3

"""What whole calls from Python take: their time, and the process's memory."""

import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from qnn.dtypes import Array


def call_times(call: Callable[[], object], seconds: float) -> Array:
    """Milliseconds for each call made in about `seconds`, less the first third, which warm up."""
    marks = [time.perf_counter()]
    while len(marks) <= 3 or marks[-1] - marks[0] < seconds:
        call()
        marks.append(time.perf_counter())
    return np.diff(marks)[(len(marks) - 1) // 3 :] * 1e3


def peak_memory() -> int | None:
    """From Linux's own count, since `getrusage` starts at the parent process's peak."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else None

"""How to time on a shared host, whose speed drifts within a second.

The contenders take turns in many short blocks. A ratio is formed within each round, and the median
of those is reported. Comparing each one's best time instead can put equals 50% apart.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from qnn.cli.timing import call_times

ROUNDS = 30
BLOCK_SECONDS = 0.01
#: Long enough for the last contender's worker threads to stop spinning.
PAUSE_SECONDS = 0.06


def alternate(calls, rounds=ROUNDS, threads=1):
    """Return, for each named call, its median milliseconds in each round."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if threads > 1:
                time.sleep(PAUSE_SECONDS)
            times[name].append(np.median(call_times(call, BLOCK_SECONDS)))
    return {name: np.array(each) for name, each in times.items()}


def ratio(times, over, under):
    return float(np.median(times[over] / times[under]))


def geometric_mean(numbers):
    return float(np.exp(np.mean(np.log(numbers)))) if numbers else None


def timed(function, *arguments):
    """Return the function's result and its milliseconds."""
    start = time.perf_counter()
    result = function(*arguments)
    return result, (time.perf_counter() - start) * 1e3


def in_new_process(function, *arguments):
    """Run where nothing is warm, and where an engine that aborts takes nothing else with it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()

"""How long each engine takes from a file to a model that is ready, in a process of its own.

The timer starts once the engine's package is imported. It covers all that the engine loads later,
such as its reader for the format.
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.support import engines, method

_IMPORT = """import sys, time, numpy
sys.modules["openvino_telemetry"] = None
start = time.perf_counter()
__import__(sys.argv[1])
print((time.perf_counter() - start) * 1e3)"""


def import_ms(name):
    """What the load times leave out. NumPy is imported already."""
    command = [sys.executable, "-c", _IMPORT, engines.package_of(name)]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def load_times(job, names, repeats):
    """Each engine's medians. They take turns, and qnn starts with an empty cache each time."""
    rounds = {name: [] for name in names}
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            for name in names:
                ms, cpu_ms = method.in_new_process(_load, name, job, cache)
                rounds[name].append(found := {"load_ms": ms, "load_cpu_ms": cpu_ms})
                if name == "qnn":
                    found["cached_load_ms"], _ = method.in_new_process(_load, name, job, cache)
    return {
        name: {key: float(np.median([each[key] for each in found])) for key in found[0]}
        for name, found in rounds.items()
    }


def _load(name, job, cache):
    """The milliseconds on the clock, and those of all threads, which one core would take."""
    os.environ["QNN_CACHE_DIR"] = cache
    __import__(engines.package_of(name))
    start = time.process_time()
    _, ms = method.timed(engines.ENGINES[name], job)
    return ms, (time.process_time() - start) * 1e3

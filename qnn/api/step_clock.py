"""Runs a timed binary, and gives the ticks of each of its steps."""

from collections.abc import Mapping, Sequence

import numpy as np

from qnn import dtypes
from qnn.codegen.jit import memory
from qnn.codegen.jit.call import Binary, Binding, Executable
from qnn.codegen.target import host
from qnn.dtypes import Array
from qnn.ir import Value, dims


class StepClock:
    def __init__(self, binary: Binary, sizes: Mapping[str, int], threads: int) -> None:
        self.executable = Executable(binary, min(threads, host.allowed_cores()))
        self._ticks = np.zeros(len(binary.program.steps), np.int64)
        state = memory.copy_of(binary.program.initial_state)
        self._function = Binding(self.executable, sizes).function(state, ticks=self._ticks)

    def run(self, arrays: Sequence[Array]) -> Array:
        self._ticks[:] = 0
        self._function(*arrays)
        return self._ticks.copy()


def random_input(value: Value, random: np.random.Generator) -> Array:
    """Data that any model takes. Plain integers may be indices or masks, so they are all 1."""
    shape = dims.static(value.shape)
    if value.dtype.kind == "f":
        return np.asarray(random.random(shape), value.dtype)
    if value.qtype is None and value.dtype not in (dtypes.INT8, dtypes.UINT8):
        return np.ones(shape, value.dtype)
    low, high = dtypes.int_range(value.dtype)
    return np.asarray(random.integers(low, high, shape, value.dtype, endpoint=True))

"""Packs the weights, and lays them out with each call's parameters in the order of use."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from qnn.codegen.emit.frame import Code
from qnn.codegen.plan.call import Call
from qnn.codegen.plan.packing import Packing, Weights
from qnn.codegen.plan.views import OVERREAD, aligned
from qnn.codegen.program import ALIGNMENT
from qnn.dtypes import Array


def aligned_zeros(size: int) -> Array:
    block = np.zeros(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


def filled(size: int, arrays: dict[int, Array]) -> Array:
    """A block with each array at its byte offset. It empties `arrays`, to free them as it goes."""
    block = aligned_zeros(size)
    while arrays:
        start, data = arrays.popitem()
        block[start : start + data.nbytes].view(data.dtype).reshape(data.shape)[...] = data
    return block


class Constants:
    def __init__(self, calls: Iterable[tuple[Call, Code]]) -> None:
        #: The byte offsets of packed weights, by their keys, and of each call's parameters.
        self.weights: dict[str, int] = {}
        self.parameters: dict[Call, int] = {}
        arrays: dict[int, Array] = {}
        size = 0
        for call, code in calls:
            results: dict[Packing, Any] = {}
            for argument in code.arguments:
                buffer = call.operands[argument].buffer
                if isinstance(buffer, Weights) and buffer.packing.key not in self.weights:
                    self.weights[buffer.packing.key] = size
                    arrays[size] = packed = buffer.packing.run(results)
                    assert buffer.size in (0, packed.nbytes)
                    size += aligned(packed.nbytes)
            self.parameters[call] = size
            for offset, content in code.parameters.items():
                data = call.operands[content].buffer.data if isinstance(content, int) else content
                assert data is not None
                arrays[size + offset] = data
            size += aligned(code.parameter_bytes)
        self.block = filled(size + OVERREAD, arrays)

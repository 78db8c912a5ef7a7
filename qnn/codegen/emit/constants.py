"""Lays out each call's parameters, and the packed weights or a table of their addresses."""

from collections.abc import Iterable

import numpy as np

from qnn.codegen.emit.frame import Code
from qnn.codegen.plan.call import Call
from qnn.codegen.plan.packing import Weights, pack
from qnn.codegen.plan.views import OVERREAD, aligned
from qnn.codegen.program import ALIGNMENT
from qnn.dtypes import Array
from qnn.ir.ownership import unbroadcast

#: Only the JIT keeps weights apart, and it runs in 64-bit processes.
_ADDRESS_BYTES = 8


def aligned_zeros(size: int) -> Array:
    block = np.zeros(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


def fill(block: Array, arrays: dict[int, Array]) -> Array:
    """Put each array at its byte offset. It empties `arrays`, to free them as it goes."""
    while arrays:
        start, data = arrays.popitem()
        block[start : start + data.nbytes].view(data.dtype).reshape(data.shape)[...] = data
    return block


def initial_state(states: dict[int, Array]) -> Array:
    """The states' bytes. If all are zero they take no memory, however many they are."""
    size = max((aligned(start + each.nbytes) for start, each in states.items()), default=0)
    nonzero = {start: each for start, each in states.items() if not _is_zero(each)}
    return fill(aligned_zeros(size), nonzero) if nonzero else np.broadcast_to(np.uint8(0), size)


def _is_zero(array: Array) -> bool:
    return not unbroadcast(array).view(f"u{array.itemsize}").any()


class Constants:
    """With `apart`, the block begins with a table for the addresses of `weights`."""

    def __init__(self, calls: Iterable[tuple[Call, Code]], apart: bool) -> None:
        codes = dict(calls)
        read = (call.operands[slot].buffer for call in codes for slot in codes[call].operands)
        distinct = {each.packing.key: each for each in read if isinstance(each, Weights)}
        #: In the order of their first use.
        self.weights = tuple(distinct.values()) if apart else ()
        #: The byte offsets of packed weights or their addresses, by key.
        self.places = {
            each.packing.key: at * _ADDRESS_BYTES for at, each in enumerate(self.weights)
        }
        self.parameters: dict[Call, int] = {}
        arrays: dict[int, Array] = {}
        size = aligned(len(self.weights) * _ADDRESS_BYTES)
        for call, code in codes.items():
            self.parameters[call] = size
            for offset, content in code.parameters.items():
                data = call.operands[content].buffer.data if isinstance(content, int) else content
                assert data is not None
                arrays[size + offset] = data
            size += aligned(code.parameter_bytes)
        for key, packed in () if apart else pack(distinct.values()):
            self.places[key], arrays[size] = size, packed
            size += aligned(packed.nbytes)
        self.block = fill(aligned_zeros(size + OVERREAD), arrays)

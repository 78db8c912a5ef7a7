"""Runs a graph's native code for any target, and compares it with the interpreter.

A target runs on this CPU if it can, else under qemu, else as its portable twin. On this CPU every
buffer lies between guard pages, and the arena starts out full of noise.
"""

import ctypes
import functools
import math
import mmap
import tempfile
from pathlib import Path

import numpy as np
import pytest

import qnn
from qnn.api.binaries import binary_of, program_for
from qnn.codegen import llvm
from qnn.codegen.jit.growth import Ranges
from qnn.codegen.program import ALIGNMENT, ENTRY
from qnn.codegen.target import host
from qnn.ir import dims
from qnn.target import target_names
from qnn.transform.specialization import bind_sizes
from tests.support.c_programs import PLATFORMS

TARGETS = {name: host.resolve(name) for name in target_names()}
TARGETS["armv7-neon"] = qnn.find_target("neon", "armv7-linux-gnueabihf")
every_target = pytest.mark.parametrize("target", TARGETS)
#: For code that does not depend on dot steps: one target of each vector width and architecture.
every_family = pytest.mark.parametrize(
    "target", ["avx512", "avx2", "neon", "armv7-neon", "rvv", "simd128", "generic"]
)

_PROTECT = ctypes.CDLL(None).mprotect
_RUN = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 6)


def guarded(data, at_end, alignment=1):
    """A copy of the bytes of `data` that touches a page which may not be read or written."""
    size, page = -(-data.nbytes // alignment) * alignment, mmap.PAGESIZE
    inner = -(-size // page) * page
    block = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        assert _PROTECT(ctypes.c_void_p(block.ctypes.data + start), ctypes.c_size_t(page), 0) == 0
    copy = block[page + (inner - size) * at_end :][: data.nbytes]
    copy[:] = np.frombuffer(data.tobytes(), np.uint8)
    return copy


class Guarded:
    """A graph's code, to be called on this CPU at any sizes."""

    def __init__(self, graph, target):
        self.graph, binary = graph, binary_of(program_for(graph, target), graph, target)
        self.program, self.library = binary.program, llvm.Library(binary.code, [ENTRY])

    def __call__(self, inputs):
        first, second = (self._run(inputs, at_end) for at_end in (False, True))
        same = all(x.tobytes() == y.tobytes() for x, y in zip(first, second, strict=True))
        assert same, "the result depends on what the memory held before"
        return first

    def _run(self, inputs, at_end):
        graph, program, sizes = self.graph, self.program, self.program.sizes
        if sizes is None:
            rooms = [math.prod(y.shape) for y in graph.outputs]
            status, outputs, _ = self._call(inputs, at_end, program.arena_bytes(1), rooms, ())
            assert status == 0
            return [y.reshape(value.shape) for y, value in zip(outputs, graph.outputs, strict=True)]
        given = bind_sizes(graph, [x.shape for x in inputs])
        start = {name: (n, n) for name, n in (dict.fromkeys(sizes.defined, 0) | given).items()}
        ranges = Ranges(sizes, start, functools.partial(sizes.layout, program.tensor_bytes))
        while True:
            layout = ranges.layout
            memory = (layout.arena_bytes(1), layout.outputs, layout.table)
            status, outputs, table = self._call(inputs, at_end, *memory)
            if status == 0:
                break
            if not ranges.widen(ranges.values(table)):
                raise qnn.InputError(program.errors[status - 1])
        shapes = [tuple(map(dims.Evaluation(ranges.values(table)), y)) for y in sizes.outputs]
        return [y[: math.prod(n)].reshape(n) for y, n in zip(outputs, shapes, strict=True)]

    def _call(self, inputs, at_end, arena_bytes, rooms, table):
        program, noise = self.program, np.random.default_rng(int(at_end)).integers
        blocks = (program.constants, noise(0, 256, arena_bytes, np.uint8), program.initial_state)
        own = [guarded(x, at_end, ALIGNMENT) for x in blocks]
        types = [y.dtype for y in self.graph.outputs]
        stale = [noise(0, 256, n * t.itemsize, np.uint8) for n, t in zip(rooms, types, strict=True)]
        io = [guarded(x, at_end) for x in (*inputs, *stale, np.array(table, np.int64))]
        addresses = np.array([x.ctypes.data for x in io], np.uintp)
        pointers = [x.ctypes.data for x in (*own, addresses)]
        status = _RUN(self.library.addresses[ENTRY])(*pointers, None, None)
        outputs = [y.copy().view(t) for y, t in zip(io[len(inputs) :], types, strict=False)]
        return status, outputs, io[-1].view(np.int64).tolist()


def run_here(graph, inputs, target):
    return Guarded(graph, target)(inputs)


def target_of(name):
    """By its own name, or by a platform's."""
    if name in TARGETS:
        return TARGETS[name]
    return qnn.find_target(PLATFORMS[name].target or "generic", PLATFORMS[name].triple)


def run(graph, inputs, target):
    if not isinstance(target, str):
        return run_here(graph, inputs, target)
    if target in qnn.targets():
        return run_here(graph, inputs, TARGETS[target])
    if target not in PLATFORMS or PLATFORMS[target].missing():
        return run_here(graph, inputs, target_of(target).twin())
    platform, like = PLATFORMS[target], [np.empty(v.shape, v.dtype) for v in graph.outputs]
    with tempfile.TemporaryDirectory() as folder:
        built = qnn.build(graph, Path(folder), target=platform.target, triple=platform.triple)
        return platform.outputs(platform.link(built), inputs, like)


class Case:
    """Collects inputs, with their data, for a graph to check."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.values, self.arrays = [], []

    def random(self, shape, dtype, low=None, high=None):
        dtype = np.dtype(dtype)
        if dtype.kind in "fb":
            normal = self.rng.normal(size=shape)
            return np.asarray(normal > 0 if dtype.kind == "b" else normal, dtype)
        limits = np.iinfo(dtype)
        bounds = limits.min if low is None else low, limits.max if high is None else high
        return np.asarray(self.rng.integers(*bounds, shape, dtype, endpoint=True))

    def given(self, array, qtype=None):
        self.arrays.append(np.asarray(array))
        self.values.append(qnn.input(f"x{len(self.values)}", array.shape, qtype or array.dtype))
        return self.values[-1]

    def input(self, shape, dtype, low=None, high=None):
        qtype = dtype if isinstance(dtype, qnn.QType) else None
        return self.given(self.random(shape, qtype.dtype if qtype else dtype, low, high), qtype)

    def algorithms(self, outputs, target):
        program = program_for(qnn.Graph(self.values, outputs), target_of(target))
        return [step.algorithm for step in program.steps]

    def check(self, outputs, target, expected=None, sums=False):
        """Demand equal values, or float32 accuracy of float `sums`, whose order is free."""
        graph = qnn.Graph(self.values, outputs)
        if expected is None:
            expected = qnn.interpret(graph, *self.arrays)
            expected = expected if isinstance(expected, tuple) else [expected]
        found = run(graph, self.arrays, target)
        for index, (ours, wanted) in enumerate(zip(found, expected, strict=True)):
            message = f"output {index}: {outputs[index].node and outputs[index].node.op}"
            if sums and ours.dtype.kind == "f":
                np.testing.assert_allclose(ours, wanted, 1e-4, 1e-4, err_msg=message)
            else:
                np.testing.assert_array_equal(ours, wanted, err_msg=message)

"""Runs a graph's native code for any target, and compares it with the interpreter.

A target runs on this CPU if it can, else under qemu, else as its portable twin. On this CPU every
buffer lies between guard pages, and the arena starts out full of noise.
"""

import ctypes
import mmap
import tempfile
from pathlib import Path

import numpy as np
import pytest

import qnn
from qnn.api.recipe import compile_binary
from qnn.codegen import llvm
from qnn.codegen.generate import generate
from qnn.codegen.program import ALIGNMENT, ENTRY
from qnn.codegen.target import host
from qnn.target import target_names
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


def run_here(graph, inputs, target):
    binary = compile_binary(graph, target)
    program, library = binary.program, llvm.Library(binary.code, [ENTRY])
    results = []
    for at_end in (False, True):
        noise = np.random.default_rng(int(at_end)).integers
        arena = noise(0, 256, program.arena_bytes(1), np.uint8)
        own = [
            guarded(x, at_end, ALIGNMENT) for x in (program.constants, arena, program.initial_state)
        ]
        sizes = [int(np.prod(v.shape)) * v.dtype.itemsize for v in graph.outputs]
        io = [guarded(x, at_end) for x in (*inputs, *(noise(0, 256, n, np.uint8) for n in sizes))]
        addresses = np.array([x.ctypes.data for x in io], np.uintp)
        pointers = [x.ctypes.data for x in (*own, addresses)]
        assert _RUN(library.addresses[ENTRY])(*pointers, None, None) == 0
        results.append([x.tobytes() for x in io[len(inputs) :]])
    assert results[0] == results[1], "the result depends on what the memory held before"
    pairs = zip(results[0], graph.outputs, strict=True)
    return [np.frombuffer(data, value.dtype).reshape(value.shape) for data, value in pairs]


def run(graph, inputs, target):
    if not isinstance(target, str):
        return run_here(graph, inputs, target)
    if target in qnn.targets():
        return run_here(graph, inputs, TARGETS[target])
    if target not in PLATFORMS or PLATFORMS[target].missing():
        return run_here(graph, inputs, TARGETS[target].twin())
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
        program = generate(qnn.Graph(self.values, outputs), TARGETS[target])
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

"""Loops whose addresses were made to step visit the same places as their indices say."""

import ctypes
import re

import numpy as np
import pytest

from qnn.codegen import llvm
from qnn.codegen.llvm.induction import reduce_strength
from qnn.codegen.llvm.text import Function, Pointer, splat
from qnn.codegen.target import host
from qnn.dtypes import INT32

HOST = host.machine_for(host.resolve("generic"))
SIZE = 2**16


class Numbers:
    """`Function`'s index arithmetic, on Python's integers."""

    add, times, at_most = map(staticmethod, (int.__add__, int.__mul__, min))


def place(math, steps, names):
    """An expression of the indices."""
    index = names["inner"]
    for method, operand in steps:
        index = getattr(math, method)(index, names.get(operand, operand))
    return index


def random_steps(random):
    operands = {
        "add": (3, -2, "outer", "given", "inner"),
        "times": (2, -1, "given", "outer", "inner"),
        "at_most": (4, "given"),
    }
    methods = random.choice(list(operands), random.integers(3), p=(0.45, 0.45, 0.1))
    return [(each, operands[each][random.integers(len(operands[each]))]) for each in methods]


@pytest.mark.parametrize("seed", range(40))
def test_random_addresses(seed):
    random, fn = np.random.default_rng(seed), Function()
    start, stop = (0, 1, "%given")[seed % 3], (6, "%stop")[seed % 2]
    shared = random_steps(random)
    reads = [
        (shared if seed % 4 == 0 else random_steps(random), int(random.integers(-3, 4)))
        for _ in range(random.integers(1, 6))
    ]
    with fn.loop(3, [splat(0, INT32, 1)]) as outer:
        with fn.loop(stop, outer.values, start) as inner:
            names = {"outer": outer.index, "inner": inner.index, "given": "%given"}
            for steps, row in reads:
                base = fn.advance(Pointer("%data", 4 * row), "%given", 40 * row)
                base = fn.advance(Pointer(fn.address(base)), place(fn, steps, names), 4)
                read = fn.load(fn.advance(base, outer.index, 8).plus(12), INT32, 1)
                inner.values = [fn.binary("add", fn.binary("mul", inner.values[0], 31), read)]
        outer.values = inner.values
    fn.do(f"ret i32 {fn.extract(outer.values[0], 0)}")
    text = f"define i32 @f(ptr %data, i64 %given, i64 %stop) {{\n{fn.body()}\n}}\n"
    library = llvm.Library(llvm.object_code(text + "\n".join(fn.declarations), HOST), ["f"])
    types = (ctypes.c_uint32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    data = random.integers(0, 2**31, 2 * SIZE, np.int32)
    for given in (0, 3):
        expected = 0
        for i in range(3):
            for j in range(given if start == "%given" else start, 6):
                for steps, row in reads:
                    at = place(Numbers, steps, {"outer": i, "inner": j, "given": given})
                    at += row + 10 * row * given + 2 * i + 3
                    expected = (31 * expected + int(data[SIZE + at])) % 2**32
        function = ctypes.CFUNCTYPE(*types)(library.addresses["f"])
        assert function(data[SIZE:].ctypes.data, given, 6) == expected


def test_a_plain_loop_keeps_neither_a_multiply_nor_its_index():
    fn = Function()
    with fn.loop(100) as loop:
        x = fn.load(fn.advance(Pointer("%x"), fn.times(loop.index, 3), 4), INT32, 8)
        fn.store(fn.advance(Pointer("%y"), loop.index, 32), x)
    text = reduce_strength(fn.body())
    assert re.findall(r"phi (\w+)", text) == ["ptr", "ptr"]
    assert "mul" not in text

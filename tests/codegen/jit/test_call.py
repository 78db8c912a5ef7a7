import gc
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest

import qnn
from qnn.codegen import llvm
from qnn.codegen.jit import memory, runtime
from qnn.codegen.jit.call import Executable
from qnn.codegen.machine import Machine
from tests.support.programs import tally_binary

NO_STATE = np.zeros(0, np.uint8)
CLEAN = np.array([1, 2, 0], np.int32)


@pytest.fixture(scope="module")
def function():
    return Executable(tally_binary(), 1).function(NO_STATE, lambda *given: ("fell back", given))


def test_clean_arrays_never_reach_python(function):
    read_only = np.frombuffer(CLEAN.tobytes(), np.int32)
    for array in (CLEAN, read_only, pickle.loads(pickle.dumps(CLEAN))):
        counts, places = function(array)
        assert counts[:3].tolist() == [1, 1, 0]
        assert (counts.flags.owndata, counts.flags.writeable, places.dtype) == (True, True, "int64")


@pytest.mark.parametrize(
    "given",
    [
        (),
        (CLEAN, CLEAN),
        (None,),
        ([1, 2, 0],),
        (CLEAN[::-1],),
        (CLEAN[:2],),
        (CLEAN[None],),
        (CLEAN.view(np.uint32),),
        (CLEAN.view(np.float32),),
        (CLEAN.astype(CLEAN.dtype.newbyteorder()),),
        (np.zeros(13, np.uint8)[1:].view(np.int32),),
        (np.ma.array(CLEAN),),
    ],
)
def test_anything_else_falls_back(function, given):
    answer, received = function(*given)
    assert answer == "fell back"
    assert list(map(id, received)) == list(map(id, given))


def test_a_status_becomes_its_message(function):
    with pytest.raises(qnn.InputError, match="^too many items$"):
        function(np.array([1, 999, 0], np.int32))
    assert function(CLEAN)[0][0] == 1


def test_calls_leak_no_objects(function):
    bad = np.array([1, 999, 0], np.int32)

    def counts_after(calls):
        for _ in range(calls):
            function(CLEAN)
            function(None)
            with pytest.raises(qnn.InputError):
                function(bad)
        gc.collect()
        return sys.getallocatedblocks(), sys.getrefcount(CLEAN), sys.getrefcount(CLEAN.dtype)

    before, after = counts_after(10), counts_after(2000)
    assert after[0] - before[0] < 200
    assert after[1:] == before[1:]


def test_the_gil_is_released(function):
    """Python runs during a call, and so a second call gets an arena of its own."""
    arenas = set()
    slow = threading.Thread(target=function, args=[np.array([1, 1, 2 * 10**8], np.int32)])
    arenas.add(function(CLEAN)[1][0])
    slow.start()
    while slow.is_alive():
        arenas.add(function(CLEAN)[1][0])
    assert len(arenas) == 2


def test_a_function_owns_its_code_and_frees_it_without_the_collector():
    executable = Executable(tally_binary(), 1)
    alive, function = weakref.ref(executable), executable.function(NO_STATE)
    del executable
    assert function(CLEAN)[0][0] == 1
    del function
    assert alive() is None


@pytest.mark.parametrize("size", [0, 1, 5000, 3 * 2**20 + 1])
def test_memory_is_aligned_and_zeroed(size):
    block = memory.allocate(size)
    assert (block.size, memory.address_of(block) % 64, block.any()) == (size, 0, False)


def test_too_much_memory_is_a_refusal():
    with pytest.raises(qnn.LimitError, match="out of memory"):
        memory.allocate(2**60)


def test_the_runtime_compiles_for_an_arm_host():
    text = llvm.assembly(runtime.llvm_ir("aarch64"), Machine("aarch64-unknown-linux-gnu", ""))
    assert "isb" in text
    assert "__aarch64_" not in text  # libgcc's atomics would not link

import ctypes
import gc
import inspect
import pickle
import sys
import threading
import weakref

import attrs
import numpy as np
import pytest

import qnn
from qnn.codegen import llvm
from qnn.codegen.jit import layouts, memory, runtime
from qnn.codegen.jit.call import Binding, Executable
from qnn.codegen.target.machine import Machine
from qnn.ir import Tensor
from tests.support.processes import finish, start_python
from tests.support.programs import tally_binary

NO_STATE = np.zeros(0, np.uint8)
CLEAN = np.array([1, 2, 0], np.int32)


@pytest.fixture(params=["native", "slow"])
def either_call(request, monkeypatch):
    runtime.read_ticks()  # links the runtime while NumPy is still known
    if request.param == "slow":
        monkeypatch.setattr(layouts, "array_constructor", lambda: None)


@pytest.fixture
def function(either_call):
    return Binding(Executable(tally_binary(), 1), {}).function(
        NO_STATE, lambda *given: ("fell back", given)
    )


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


def test_a_function_owns_its_code_and_frees_it_without_the_collector(either_call):
    executable = Executable(tally_binary(), 1)
    alive, function = weakref.ref(executable), Binding(executable, {}).function(NO_STATE)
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


@pytest.mark.parametrize("sizes", [[2**60], [1, 2**60], [2**62]])
def test_an_output_that_cannot_be_allocated_is_a_refusal(sizes, either_call):
    binary = attrs.evolve(tally_binary(), outputs=tuple(Tensor((n,), "int32") for n in sizes))
    with pytest.raises(qnn.LimitError, match=f"outputs need {4 * sum(sizes):,} bytes"):
        Binding(Executable(binary, 1), {}).function(NO_STATE)(CLEAN)


def test_an_arena_that_cannot_be_allocated_is_a_refusal(either_call, monkeypatch):
    monkeypatch.setattr(qnn.limits, "arena_bytes", 2**61)
    program = attrs.evolve(tally_binary().program, tensor_bytes=2**60)
    with pytest.raises(qnn.LimitError, match="out of memory"):
        Binding(Executable(attrs.evolve(tally_binary(), program=program), 1), {}).function(
            NO_STATE
        )(CLEAN)


def test_this_numpy_gets_the_native_call():
    assert inspect.isbuiltin(Binding(Executable(tally_binary(), 1), {}).function(NO_STATE))


@pytest.mark.parametrize("name", ["_Array", "_Dtype"])
def test_moved_fields_are_noticed(name, monkeypatch):
    fields = getattr(layouts, name)._fields_
    moved = type(name, (ctypes.Structure,), {"_fields_": fields[1:]})
    monkeypatch.setattr(layouts, name, moved)
    assert layouts.array_constructor.__wrapped__() is None


def test_another_abi_is_noticed(monkeypatch):
    monkeypatch.setattr(layouts, "_NUMPY_ABI", 0x03000000)
    assert layouts.array_constructor.__wrapped__() is None


def test_a_model_runs_without_numpys_c_api():
    script = """
        import numpy as np, qnn
        from tests.support.small_graphs import affine
        del np._core._multiarray_umath._ARRAY_API
        model = qnn.compile(affine(("n",)), threads=2)
        print(model([1, 2]), model(np.float32([3])), type(model.__call__).__name__)
    """
    assert finish(start_python(script)) == "[3. 5.] [7.] partial\n"


def test_code_for_windows_reaches_any_address_and_probes_its_stack():
    machine = Machine("x86_64-pc-windows-msvc", "x86-64").for_jit()
    text = runtime.call_ir() + runtime.pool_ir("x86_64")
    assert llvm.object_code(text, machine).startswith(b"\x7fELF")
    assembly = llvm.assembly(text, machine)
    assert "(%rip)" not in assembly
    assert "movabsq\t$__chkstk" in assembly


def test_the_runtime_compiles_for_an_arm_host():
    source = runtime.call_ir() + runtime.pool_ir("aarch64")
    text = llvm.assembly(source, Machine("aarch64-unknown-linux-gnu", ""))
    assert "isb" in text
    assert "__aarch64_" not in text  # libgcc's atomics would not link

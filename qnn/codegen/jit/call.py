"""Makes compiled code callable from Python, through call.ll."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import attrs
import numpy as np

from qnn import dtypes
from qnn.codegen import llvm
from qnn.codegen.jit import layouts, memory, pool, runtime
from qnn.codegen.jit.weights import Block, Place, WeightStore
from qnn.codegen.program import ENTRY, Program
from qnn.dtypes import Array
from qnn.errors import InputError, LimitError
from qnn.ir import Tensor, dims
from qnn.resources import limits

Function: TypeAlias = Callable[..., Any]


@attrs.frozen(eq=False)
class Binary:
    """A program after LLVM, with the types of its inputs and outputs. The cache holds these."""

    code: bytes
    #: Without its IR.
    program: Program
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    #: Where the weights lie that the program keeps apart, and the memory that holds them.
    places: tuple[Place, ...] = ()
    blocks: tuple[Block, ...] = ()

    @property
    def constant_bytes(self) -> int:
        return self.program.constants.size + sum(block.data.size for block in self.blocks)

    def record(self) -> tuple["Binary", int]:
        """The binary without its constants, and the size of a state that starts as all zeros."""
        empty, initial = np.empty(0, np.uint8), self.program.initial_state
        zeros = initial.size if initial.strides == (0,) else 0
        program = attrs.evolve(self.program, constants=empty, initial_state=initial[zeros:])
        return attrs.evolve(self, program=program, blocks=()), zeros

    @staticmethod
    def of_record(record: tuple["Binary", int], constants: Array) -> "Binary":
        binary, zeros = record
        initial = np.broadcast_to(np.uint8(0), zeros) if zeros else binary.program.initial_state
        program = attrs.evolve(binary.program, constants=constants, initial_state=initial)
        return attrs.evolve(binary, program=program)

    def linked(self, store: WeightStore) -> "Binary | None":
        """With the addresses of its weights in its constants. None if they are lost."""
        constants = memory.copy_of(self.program.constants)
        if (blocks := store.link(self.places, constants)) is None:
            return None
        program = attrs.evolve(self.program, constants=constants)
        return attrs.evolve(self, program=program, blocks=blocks)


class _Port(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.py_object),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("array_type", ctypes.py_object),
    )


class _Arena(ctypes.Structure):
    _fields_ = (("busy", ctypes.c_int32), ("next", ctypes.c_void_p), ("memory", ctypes.c_void_p))


class _Plan(ctypes.Structure):
    _fields_ = (
        ("run", ctypes.c_void_p),
        ("constants", ctypes.c_void_p),
        ("state", ctypes.c_void_p),
        ("ticks", ctypes.c_void_p),
        ("ports", ctypes.POINTER(_Port)),
        ("inputs", ctypes.c_int64),
        ("outputs", ctypes.c_int64),
        ("first_arena", ctypes.c_void_p),
        ("add_arena", ctypes.py_object),
        ("teams", ctypes.c_void_p),
        ("team_size", ctypes.c_int32),
        ("fallback", ctypes.py_object),
        ("errors", ctypes.py_object),
        ("input_error", ctypes.py_object),
        ("refuse_outputs", ctypes.py_object),
    )


class _Arenas:
    """A linked list that grows to one arena for each call that is under way at once."""

    def __init__(self, size: int) -> None:
        self.first = ctypes.c_void_p()
        self._size = size
        self._owned: list[tuple[_Arena, Array]] = []

    def add(self) -> None:
        # If two threads race, one arena goes unlinked and its thread asks again.
        block = memory.allocate(self._size)
        arena = _Arena(memory=memory.address_of(block))
        self._owned.append((arena, block))
        arena.next = self.first.value
        self.first.value = ctypes.addressof(arena)


class Executable:
    """A binary that is linked into this process, with the memory that its calls need."""

    def __init__(self, binary: Binary, threads: int) -> None:
        self.binary = binary
        self.threads = min(threads, binary.program.most_threads)
        self.arena_bytes = binary.program.arena_bytes(self.threads)
        limits.check("arena_bytes", self.arena_bytes, "the model's arena")
        imports = {each.function.name: each.address() for each in binary.program.imports}
        self._library = llvm.Library(binary.code, [ENTRY], imports)
        self._arenas = _Arenas(self.arena_bytes)

    def function(
        self, state: Array, fallback: Function | None = None, ticks: Array | None = None
    ) -> Function:
        """Return a function from input arrays to an output array, or to a tuple of several.

        Unless all its arguments are aligned, row-major arrays of the right dtypes and shapes, it
        returns `fallback(*arguments)`. The garbage collector cannot see through the function, so
        `fallback` must not refer back to it. A timed program needs `ticks`.
        """
        binary = self.binary
        plan = _Plan(
            run=self._library.addresses[ENTRY],
            constants=memory.address_of(binary.program.constants),
            state=memory.address_of(state),
            ticks=None if ticks is None else memory.address_of(ticks),
            ports=_ports([*binary.inputs, *binary.outputs]),
            inputs=len(binary.inputs),
            outputs=len(binary.outputs),
            first_arena=ctypes.addressof(self._arenas.first),
            add_arena=self._arenas.add,
            teams=pool.teams(self.threads),
            team_size=self.threads,
            fallback=fallback or _refuse,
            errors=tuple(binary.program.errors),
            input_error=InputError,
            refuse_outputs=functools.partial(_refuse_outputs, binary.outputs),
        )
        plan.owners = (self, state, ticks)
        if layouts.array_constructor() is None:
            return functools.partial(_call_slowly, plan, binary)
        function: Function = runtime.new_builtin(plan)
        return function


def _ports(types: Sequence[Tensor]) -> "ctypes.Array[_Port]":
    def port(type_: Tensor) -> _Port:
        shape = (ctypes.c_int64 * type_.rank)(*dims.static(type_.shape))
        return _Port(dtypes.as_dtype(type_.dtype), type_.rank, shape, np.ndarray)

    return (_Port * len(types))(*map(port, types))


def _call_slowly(plan: _Plan, binary: Binary, *given: Any) -> Any:
    """What `call` of call.ll does, through NumPy's Python interface alone."""
    if len(given) != len(binary.inputs) or not all(map(_fits, given, binary.inputs)):
        return plan.fallback(*given)
    try:
        outputs = tuple(np.empty(dims.static(each.shape), each.dtype) for each in binary.outputs)
    except (MemoryError, ValueError):
        _refuse_outputs(binary.outputs)
    runtime.run(plan, [*map(memory.address_of, (*given, *outputs)), plan.ticks])
    return outputs[0] if len(outputs) == 1 else outputs


def _fits(given: Any, type_: Tensor) -> bool:
    return (
        type(given) is np.ndarray
        and (given.dtype, given.shape) == (type_.dtype, type_.shape)
        and given.flags.c_contiguous
        and given.flags.aligned
    )


def _refuse_outputs(outputs: Sequence[Tensor]) -> NoReturn:
    size = sum(math.prod(dims.static(each.shape)) * each.dtype.itemsize for each in outputs)
    raise LimitError(f"out of memory: the model's outputs need {size:,} bytes") from None


def _refuse(*arguments: object) -> None:
    raise TypeError("the arguments are not dense arrays of the types that the code was built for")

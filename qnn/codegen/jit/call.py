"""Makes compiled code callable from Python, through call.ll."""

import ctypes
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import attrs
import numpy as np

from qnn import dtypes
from qnn.codegen import llvm
from qnn.codegen.jit import layouts, memory, pool, runtime
from qnn.codegen.jit.growth import FIRST_RANGE, Ranges
from qnn.codegen.jit.weights import Block, Place, WeightStore
from qnn.codegen.open_sizes import Layout
from qnn.codegen.program import ENTRY, Program
from qnn.dtypes import Array
from qnn.errors import InputError, LimitError
from qnn.ir import Shape, Tensor, dims
from qnn.ir.intervals import Interval
from qnn.resources import limits

Function: TypeAlias = Callable[..., Any]


@attrs.frozen(eq=False)
class Binary:
    """A program after LLVM, with the types of its inputs and outputs. The cache holds these."""

    code: tuple[bytes, ...]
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
        ("table", ctypes.c_void_p),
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
        ("hold_team", ctypes.c_void_p),
        ("parallel_for", ctypes.c_void_p),
    )


class _Arenas:
    """A linked list that grows to one arena for each call that is under way at once."""

    def __init__(self, size: int) -> None:
        self.first = ctypes.c_void_p()
        self.size = size
        self._owned: list[tuple[_Arena, Array]] = []

    def add(self) -> None:
        # If two threads race, one arena goes unlinked and its thread asks again.
        block = memory.allocate(self.size)
        arena = _Arena(memory=memory.address_of(block))
        self._owned.append((arena, block))
        arena.next = self.first.value
        self.first.value = ctypes.addressof(arena)


class Executable:
    """A binary that is linked into this process, with the memory that its calls need."""

    def __init__(self, binary: Binary, threads: int) -> None:
        self.binary, program = binary, binary.program
        self.threads = min(threads, program.most_threads)
        self.arenas = _Arenas(0)
        self.reserve(program.arena_bytes(self.threads))
        imports = {each.function.name: each.address() for each in program.imports}
        self.library = llvm.Library(binary.code, [ENTRY], imports)
        #: For the sizes that data defines, the ranges that the latest call needed.
        self.ranges = dict.fromkeys(program.sizes.defined if program.sizes else (), FIRST_RANGE)

    def reserve(self, size: int) -> _Arenas:
        """Arenas of at least this size. The smaller ones go when their last users do."""
        limits.check("arena_bytes", size, "the model's arena")
        if (arenas := self.arenas).size < size:
            # Pages that are never touched cost nothing.
            roomy = min(2 * size, limits.current("arena_bytes")) if arenas.size else size
            arenas = self.arenas = _Arenas(roomy)
        return arenas


class Binding:
    """An executable at given sizes of its inputs, which must meet its conditions."""

    def __init__(self, executable: Executable, sizes: Mapping[str, int]) -> None:
        self.executable, binary = executable, executable.binary
        self._open, value_of = binary.program.sizes, dims.Evaluation(sizes)
        self._given = {name: (size, size) for name, size in sizes.items()}
        self._inputs = [_at(value_of, x.shape, x) for x in binary.inputs]
        self._outputs, self._table = list(binary.outputs), np.empty(0, np.int64)
        self.arena_bytes = binary.program.arena_bytes(executable.threads)
        if self._open and not self._open.defined:
            layout = self._lay_out(self._given)
            self._table = np.array(layout.table, np.int64)
            self.arena_bytes = layout.arena_bytes(executable.threads)
            pairs = zip(self._open.outputs, binary.outputs, strict=True)
            self._outputs = [_at(value_of, *pair) for pair in pairs]
        self._arenas = executable.reserve(self.arena_bytes)
        self._grows = bool(self._open and self._open.defined)
        self._ports = _ports([] if self._grows else [*self._inputs, *self._outputs])
        self._latest: tuple[Mapping[str, Interval], Layout] | None = None

    @property
    def is_outgrown(self) -> bool:
        """Whether it keeps arenas that the executable has replaced."""
        return self._arenas is not self.executable.arenas

    def function(
        self, state: Array, fallback: Function | None = None, ticks: Array | None = None
    ) -> Function:
        """Return a function from input arrays to an output array, or to a tuple of several.

        Unless all its arguments are aligned, row-major arrays of the right dtypes and shapes, it
        returns `fallback(*arguments)`. The garbage collector cannot see through the function, so
        `fallback` must not refer back to it. A timed program needs `ticks`.
        """
        executable, program = self.executable, self.executable.binary.program
        table = self._table if ticks is None or self._open else ticks
        plan = _Plan(
            run=executable.library.addresses[ENTRY],
            constants=memory.address_of(program.constants),
            state=memory.address_of(state),
            table=memory.address_of(table),
            ports=self._ports,
            inputs=len(self._inputs),
            outputs=len(self._outputs),
            first_arena=ctypes.addressof(self._arenas.first),
            add_arena=self._arenas.add,
            team_size=executable.threads,
            fallback=fallback or _refuse,
            errors=program.errors,
            input_error=InputError,
            refuse_outputs=functools.partial(_refuse_outputs, self._outputs),
        )
        if executable.threads > 1:
            plan.teams, addresses = pool.teams(executable.threads), runtime.pool().addresses
            plan.hold_team, plan.parallel_for = addresses["hold_team"], addresses["parallel_for"]
        plan.owners = (self, state, table)
        if self._grows or (self._open and ticks is not None):
            return functools.partial(self._call_growing, plan, state, ticks)
        if layouts.array_constructor() is None:
            return functools.partial(self._call_slowly, plan)
        function: Function = runtime.new_builtin(plan)
        return function

    def _lay_out(self, ranges: Mapping[str, Interval]) -> Layout:
        assert self._open is not None
        layout = self._open.layout(self.executable.binary.program.tensor_bytes, ranges)
        limits.check(
            "arena_bytes", layout.arena_bytes(self.executable.threads), "the model's arena"
        )
        return layout

    def _lay_out_again(self, ranges: Mapping[str, Interval]) -> Layout:
        if (latest := self._latest) is None or latest[0] != ranges:
            latest = self._latest = ranges, self._lay_out(ranges)
        return latest[1]

    def _takes(self, given: Sequence[Any]) -> bool:
        return len(given) == len(self._inputs) and all(map(_fits, given, self._inputs))

    def _call_slowly(self, plan: _Plan, *given: Any) -> Any:
        """What `call` of call.ll does, through NumPy's Python interface alone."""
        if not self._takes(given):
            return plan.fallback(*given)
        outputs = _allocate(self._outputs)
        runtime.run(plan, [*map(memory.address_of, (*given, *outputs)), plan.table])
        return outputs[0] if len(outputs) == 1 else outputs

    def _call_growing(self, shared: _Plan, state: Array, ticks: Array | None, *given: Any) -> Any:
        """Run until every size that data defines has found room."""
        if not self._takes(given):
            return shared.fallback(*given)
        executable, sizes = self.executable, self._open
        assert sizes is not None
        ranges = Ranges(sizes, executable.ranges | self._given, self._lay_out_again)
        before, plan = state.copy() if sizes.defined else state, _Plan.from_buffer_copy(shared)
        while True:
            layout = ranges.layout
            self.arena_bytes = layout.arena_bytes(executable.threads)
            arenas = executable.reserve(self.arena_bytes)
            plan.first_arena, plan.add_arena = ctypes.addressof(arenas.first), arenas.add
            table = np.array([*layout.table, *[0] * (0 if ticks is None else len(ticks))], np.int64)
            rooms = zip(layout.outputs, self._outputs, strict=True)
            outputs = _allocate([Tensor((room,), each.dtype) for room, each in rooms])
            try:
                runtime.run(plan, list(map(memory.address_of, (*given, *outputs, table))))
                break
            except InputError:
                if not ranges.widen(ranges.values(table.tolist())):
                    raise
                state[:] = before
        executable.ranges = {name: ranges.ranges[name] for name in sizes.defined}
        if ticks is not None:
            ticks += table[len(layout.table) :]
        value_of = dims.Evaluation(ranges.values(table.tolist()))
        for output, shape in zip(outputs, sizes.outputs, strict=True):
            output.resize(tuple(map(value_of, shape)), refcheck=False)
        return outputs[0] if len(outputs) == 1 else outputs


def _at(value_of: dims.Evaluation, shape: Shape, like: Tensor) -> Tensor:
    is_same = shape == like.shape and dims.is_static(shape)
    return like if is_same else Tensor(tuple(map(value_of, shape)), like.dtype)


def _ports(types: Sequence[Tensor]) -> "ctypes.Array[_Port]":
    def port(type_: Tensor) -> _Port:
        shape = (ctypes.c_int64 * type_.rank)(*dims.static(type_.shape))
        return _Port(dtypes.as_dtype(type_.dtype), type_.rank, shape, np.ndarray)

    return (_Port * len(types))(*map(port, types))


def _allocate(outputs: Sequence[Tensor]) -> tuple[Array, ...]:
    try:
        return tuple(np.empty(dims.static(each.shape), each.dtype) for each in outputs)
    except (MemoryError, ValueError):
        _refuse_outputs(outputs)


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

"""Emits a model's kernels, and the entry point that makes the calls in turn."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from qnn.codegen.emit.constants import Constants, initial_state
from qnn.codegen.emit.kernels import ARGUMENTS, Kernels
from qnn.codegen.emit.size_table import SizeTable
from qnn.codegen.llvm.text import Function, Index, Pointer
from qnn.codegen.open_sizes import SCRATCH_BYTES, SCRATCH_PLACE
from qnn.codegen.plan.call import Call
from qnn.codegen.plan.memory import live_bytes
from qnn.codegen.plan.model import ModelPlan
from qnn.codegen.plan.packing import Weights
from qnn.codegen.plan.task import Control, Define, Every, Guard, Repeat, SizeGuard, flatten
from qnn.codegen.plan.transaction import Mark
from qnn.codegen.plan.views import Beat, Buffer, Counter, Space, View
from qnn.codegen.program import ALIGNMENT, ENTRY, Program, StepInfo
from qnn.ir import Dim, Size, dims
from qnn.ir.dims import Condition

#: A kernel that is estimated to be shorter than this stays on the calling thread.
_MIN_PARALLEL_CYCLES = 6_000
#: Roughly, what each further thread adds to a kernel's call.
_CYCLES_PER_THREAD = 600
#: With open sizes each call branches, and LLVM's time grows faster than a function's branches.
_CALLS_PER_PART = 16
#: Without them, it grows faster than a function's calls only once there are many.
_STATIC_CALLS_PER_PART = 200
#: If the mean call takes this long, the JIT does not optimize the code between calls. Short
#: kernels would gain from that too, but LLVM aborts on some vector code that it does not optimize.
_LONG_CALL_CYCLES = 5_000

_ENTRY = "ptr %constants, ptr %arena, ptr %state, ptr %io, ptr %parallel_for, ptr %pool"
_DISPATCH = """define internal void @dispatch(ptr %parallel_for, ptr %pool, ptr %kernel, ptr %args,
    i32 %count, ptr %scratch, i32 %size) nounwind noinline {
entry:
  %alone = icmp eq ptr %parallel_for, null
  br i1 %alone, label %here, label %spread
here:
  call void %kernel(ptr %args, i32 0, i32 %count, ptr %scratch)
  ret void
spread:
  call void %parallel_for(ptr %pool, ptr %kernel, ptr %args, i32 %count, ptr %scratch, i32 %size)
  ret void
}"""


def emit_program(
    model: ModelPlan,
    timed: bool = False,
    weights_apart: bool = False,
    kernels: Kernels | None = None,
) -> Program:
    module = _Module(model, timed, weights_apart, kernels or Kernels(model.isa))
    states = {dims.static([x.buffer.place])[0]: data for x, data in model.states if data.size}
    return Program(
        llvm_ir=module.text(),
        constants=module.constants.block,
        initial_state=initial_state(states),
        tensor_bytes=model.tensor_bytes,
        scratch_bytes=module.scratch_bytes,
        errors=tuple(model.status.messages),
        steps=tuple(module.reports(model)),
        most_threads=module.most_threads,
        sizes=model.sizes and attrs.evolve(model.sizes, scratch=module.scratch),
        weights=module.constants.weights,
        offsets=dims.static(x.buffer.place for x in model.io if x.buffer.space is Space.ARENA),
    )


def _bands(steps: Sequence[Call | Control[Call]]) -> Iterator[tuple[Call, Size]]:
    """The calls that do a band at a time, and how many bands there are."""
    for step in steps:
        for block in step.blocks if isinstance(step, Control) else ():
            if isinstance(step, Every):
                yield from ((call, step.beat.length or 1) for call in flatten(block))
            else:
                yield from _bands(block)


def _growth(call: Call) -> float:
    """An open size may be much more than is typical, so there must be threads for that."""
    return max(16, _MIN_PARALLEL_CYCLES * 256 / call.cycles) if _is_open(call) else 1


def _is_open(call: Call) -> bool:
    return isinstance(call.operations, Dim) and call.cycles > 0


def _most_threads(calls: Sequence[Call]) -> int:
    """The count past which threads cost more than they save, as a power of two."""
    if not calls:
        return 1
    mean = sum(call.cycles * _growth(call) for call in calls) / len(calls)
    return 1 << round(math.log2(mean / _CYCLES_PER_THREAD) / 2)


class _Module:
    def __init__(
        self, model: ModelPlan, timed: bool, weights_apart: bool, kernels: Kernels
    ) -> None:
        self._kernels, self._names = kernels, kernels.names
        self._codes = {call: kernels.code_of(call.plan) for call in model.calls}
        codes, status = self._codes.values(), model.status.view.buffer
        self.scratch = tuple(dict.fromkeys(code.scratch_bytes for code in codes))
        self.scratch_bytes = max((n for n in self.scratch if isinstance(n, int)), default=0)
        self.most_threads = _most_threads(list(filter(self._is_parallel, self._codes)))
        self.constants = Constants(self._codes.items(), weights_apart)
        self._isa = model.isa
        cycles = sum(call.cycles for call in self._codes)
        is_cold = weights_apart and cycles >= _LONG_CALL_CYCLES * len(self._codes)
        self._attributes = "nounwind noinline optnone" if is_cold else "nounwind noinline"
        self._scratch = Pointer(
            "%arena", Dim.named(SCRATCH_PLACE) if model.sizes else model.tensor_bytes
        )
        #: The caller's buffer to which each step's ticks are added.
        self._clock = Buffer(Space.CALLER, 0, len(model.io)) if timed else None
        self._counters: dict[Counter | None, Index] = {}
        self._emitted, self._status = 0, status
        self._sizes, self._table_at = model.sizes, Buffer(Space.CALLER, 0, len(model.io))
        self._slots = max((len(code.arguments) for code in codes), default=0) + 2
        self._parts: list[str] = []
        fn = self._begin_function()
        self._first_tick = len(model.sizes.names) if model.sizes else 0
        fn.do(f"store i32 0, ptr {fn.address(self._pointer(status))}")
        self._emit(model.steps)
        fn.do(f"ret i32 {fn.load_scalar(self._pointer(status), 'i32', fixed=False)}")

    def _begin_function(self) -> Function:
        self.fn = fn = self._isa.function()
        self._args = fn.at_entry(f"alloca [{self._slots} x ptr], align {ALIGNMENT}")
        self._table: SizeTable | None = None
        if self._sizes:
            self._table = SizeTable(fn, self._sizes, self._pointer(self._table_at))
        return fn

    def text(self) -> str:
        declarations = self.fn.declarations.union(*(c.declarations for c in self._codes.values()))
        kernels = self._kernels.functions()
        entry = f"define i32 @{ENTRY}({_ENTRY}) {self._attributes} {{\n{self.fn.body()}\n}}"
        dispatch = [_DISPATCH] if self.most_threads > 1 else []
        return (
            "\n\n".join([*kernels, *dispatch, *self._parts, entry, "\n".join(sorted(declarations))])
            + "\n"
        )

    def reports(self, model: ModelPlan) -> Iterator[StepInfo]:
        live, seen = live_bytes(model.steps, model.lifetimes), set[object]()
        bands = dict(_bands(model.steps))
        for call, code in self._codes.items():
            read = (call.operands[at].buffer for at in code.operands)
            weights = {each.packing.key: each for each in read if isinstance(each, Weights)}
            new = dims.static(weights[key].size for key in weights.keys() - seen)
            own = code.parameter_bytes + sum(new)
            seen.update(weights)
            sizes = (self._names[code.body][1:], own, live[call] + code.scratch_bytes)
            yield StepInfo(
                call.name, call.plan.algorithm, call.operations * bands.get(call, 1), *sizes
            )

    def _is_parallel(self, call: Call) -> bool:
        return self._codes[call].items != 1 and (
            call.cycles >= _MIN_PARALLEL_CYCLES or _is_open(call)
        )

    def _pointer(self, buffer: Buffer) -> Pointer:
        fn = self.fn
        if buffer.parent is not None:
            index = self._count(buffer.counter)
            return fn.advance(self._pointer(buffer.parent), index, buffer.stride)
        if isinstance(buffer, Weights):
            place = Pointer("%constants", self.constants.places[buffer.packing.key])
            if not self.constants.weights:
                return place
            return Pointer(fn.emit(f"load ptr, ptr {self._address(place)}"))
        if buffer.space is Space.CALLER:
            slot = fn.emit(f"getelementptr ptr, ptr %io, i32 {buffer.place}")
            return Pointer(fn.emit(f"load ptr, ptr {slot}"))
        return Pointer("%arena" if buffer.space is Space.ARENA else "%state", buffer.place)

    def _count(self, counter: Counter | None) -> Index:
        if not isinstance(counter, Beat):
            return self._counters[counter]
        fn = self.fn
        since = fn.add(self._counters[counter.clock], -counter.start)
        return fn.pure(f"udiv {fn.index_type} {since}, {counter.period}")

    def _emit(self, steps: Sequence[Call | Control[Call]]) -> None:
        most = _CALLS_PER_PART if self._sizes else _STATIC_CALLS_PER_PART
        for is_call, run in itertools.groupby(steps, lambda step: isinstance(step, Call)):
            alike = list(run)
            if not (is_call and len(self._codes) > most):
                self._steps(alike)
                continue
            for first in range(0, len(alike), most):
                self._part(alike[first : first + most])

    def _part(self, calls: Sequence[Call | Control[Call]]) -> None:
        """Make the calls from a function of their own."""
        outside = fn, _, _, counters = self.fn, self._args, self._table, self._counters
        self._counters = {counter: f"%counter{at}" for at, counter in enumerate(counters)}
        inner, name = self._begin_function(), f"@part.{len(self._parts)}"
        self._steps(calls)
        inner.do("ret void")
        taken, given = (
            ", ".join([_ENTRY, *(f"{fn.index_type} {index}" for index in each.values())])
            for each in (self._counters, counters)
        )
        head = f"define internal void {name}({taken}) {self._attributes}"
        self._parts.append(f"{head} {{\n{inner.body()}\n}}")
        self.fn, self._args, self._table, self._counters = outside
        fn.declarations |= inner.declarations
        fn.do(f"call void {name}({given})")

    def _steps(self, steps: Sequence[Call | Control[Call]]) -> None:
        fn = self.fn
        for step in steps:
            if self._table and not (isinstance(step, Call) and step is not steps[0]):
                self._table.forget()
            if isinstance(step, Call):
                with self._if_needed(step):
                    self._timed(step) if self._clock else self._call(step)
                self._emitted += 1
            elif isinstance(step, SizeGuard):
                assert self._table
                self._table.guard(step)
            elif isinstance(step, Define):
                assert self._table
                source = self._element(step.condition) if step.condition else None
                self._table.define(step, source, self._pointer(self._status))
            elif isinstance(step, Repeat):
                self._repeat(step)
            elif isinstance(step, Every):
                self._every(step)
            elif isinstance(step, Mark):
                self._mark(step)
            elif isinstance(step, Guard):
                with fn.exits() as leave:
                    leave(self._test(step))
                    fn.return_now(f"i32 {step.status}")
            else:
                holds = self._test(step)
                with fn.exits() as leave:
                    with fn.when(holds):
                        self._emit(step.blocks[0])
                    leave(holds)
                    self._emit(step.blocks[1])

    def _mark(self, step: Mark[Call]) -> None:
        fn, mark = self.fn, step.condition
        assert mark is not None
        if step.action == "test":
            with fn.when(self._test(step)):
                fn.return_now(f"i32 {step.status}")
            return
        status = fn.load_scalar(self._pointer(self._status), "i32", fixed=False)
        with fn.when(fn.emit(f"icmp ne i32 {status}, 0")):
            fn.return_now(f"i32 {status}")
        fn.do(f"store i8 {int(step.action == 'set')}, ptr {fn.address(self._pointer(mark.buffer))}")

    @contextlib.contextmanager
    def _if_needed(self, call: Call) -> Iterator[None]:
        """Skip a call that is for other sizes, or that has nothing to do."""
        fn, code = self.fn, self._codes[call]
        conditions = (*call.when, Condition(1, "<=", code.items))
        tests = []
        if self._table:
            tests = [self._table.writer.holds(each) for each in conditions if not each.is_sure]
            # Computed before the branch, these serve the next calls too.
            places = (call.operands[at].buffer.root.place for at in code.operands)
            names = (each for each in code.arguments if isinstance(each, Dim))
            work = (call.operations, Dim.named(SCRATCH_BYTES)) if self._is_parallel(call) else ()
            for size in (*places, *names, *work, self._scratch.offset, code.items):
                fn.index(size)
        if not tests:
            # LLVM's time grows faster than the length of a block.
            fn.begin_block()
            yield
            return
        with fn.when(functools.reduce(lambda a, b: fn.pure(f"and i1 {a}, {b}"), tests)):
            yield

    def _element(self, view: View) -> Pointer:
        return self._pointer(view.buffer).plus(view.offset * view.dtype.itemsize)

    def _test(self, step: Control[Call]) -> str:
        assert step.condition is not None
        flag = self._element(step.condition)
        return self.fn.emit(f"icmp ne i8 {self.fn.load_scalar(flag, 'i8', fixed=False)}, 0")

    def _repeat(self, step: Repeat[Call]) -> None:
        fn, counter = self.fn, step.counter
        length = int(np.iinfo(fn.index_dtype).max) if counter.length is None else counter.length
        with fn.exits() as leave, fn.loop(length) as loop:
            if step.condition:
                leave(fn.emit(f"xor i1 {self._test(step)}, true"))
                # After an error, the condition may never fail.
                status = fn.load_scalar(self._pointer(self._status), "i32", fixed=False)
                leave(fn.emit(f"icmp ne i32 {status}, 0"))
            backward = fn.add(fn.times(loop.index, -1), length - 1)
            self._counters[counter] = backward if counter.reverse else loop.index
            self._emit(step.blocks[0])
        del self._counters[counter]

    def _every(self, step: Every[Call]) -> None:
        fn, beat = self.fn, step.beat
        assert beat.length is not None
        since = fn.add(self._counters[beat.clock], -beat.start)
        running = fn.compare_indices("ult", since, beat.length * beat.period)
        due = fn.compare_indices("eq", since, fn.times(self._count(beat), beat.period))
        with fn.when(fn.pure(f"and i1 {running}, {due}")):
            self._emit(step.blocks[0])

    def _timed(self, call: Call) -> None:
        assert self._clock is not None
        fn = self.fn
        read_clock = fn.declare("i64", "llvm.readcyclecounter", [])
        start = fn.emit(read_clock)
        self._call(call)
        ticks = fn.emit(f"sub i64 {fn.emit(read_clock)}, {start}")
        slot = self._pointer(self._clock).plus(8 * (self._first_tick + self._emitted))
        total = fn.emit(f"add i64 {fn.load_scalar(slot, 'i64', fixed=False)}, {ticks}")
        fn.do(f"store i64 {total}, ptr {fn.address(slot)}")

    @functools.cached_property
    def _toward_zero(self) -> str:
        """A kernel that runs its first argument on the others, with floats rounding toward zero.

        LLVM moves float instructions past a change of mode, but never out of a call.
        """
        fn = Function()
        kernel, rest = (
            fn.emit("load ptr, ptr %args"),
            fn.emit("getelementptr ptr, ptr %args, i32 1"),
        )
        self._isa.rounding_toward_zero(fn, f"call void {kernel}{ARGUMENTS.replace('%args', rest)}")
        fn.do("ret void")
        self.fn.declarations |= fn.declarations
        return self._names.setdefault(fn.body(), "@toward_zero")

    def _call(self, call: Call) -> None:
        fn, code = self.fn, self._codes[call]
        name = self._names[code.body]
        parameters = Pointer("%constants", self.constants.parameters[call])
        arguments = [parameters, *(self._argument(call, each) for each in code.arguments)]
        if code.toward_zero:
            name, arguments = self._toward_zero, [f"ptr {name}", *arguments]
        for index, each in enumerate(arguments):
            slot = fn.emit(f"getelementptr ptr, ptr {self._args}, i32 {index}")
            value = each if isinstance(each, str) else f"ptr {self._address(each)}"
            fn.do(f"store {value}, ptr {slot}")
        args, scratch = f"ptr {self._args}", f"ptr {self._address(self._scratch)}"
        items = self._word(code.items)
        if self._is_parallel(call):
            size = self._word(Dim.named(SCRATCH_BYTES) if self._table else self.scratch_bytes)
            work = f"ptr {name}, {args}, {items}, {scratch}, {size}"
            fn.do(f"call void @dispatch(ptr {self._parallel_for(call)}, ptr %pool, {work})")
        else:
            fn.do(f"call void {name}({args}, i32 0, {items}, {scratch})")

    def _argument(self, call: Call, argument: int | Dim) -> Pointer | str:
        if isinstance(argument, Dim):
            return f"{self.fn.index_type} {self.fn.index(argument)}"
        buffer, offset = call.operands[argument]
        return self._pointer(buffer).plus(offset)

    def _word(self, size: Size) -> str:
        return f"i32 {size if isinstance(size, int) else self.fn.as_word(self.fn.index(size))}"

    def _parallel_for(self, call: Call) -> str:
        """Null where open sizes turn out too small to be worth waking threads."""
        if not _is_open(call):
            return "%parallel_for"
        least = min(int(_MIN_PARALLEL_CYCLES * call.typical_operations / call.cycles), 2**31 - 1)
        worth = self.fn.compare_indices("uge", call.operations, least)
        return self.fn.emit(f"select i1 {worth}, ptr %parallel_for, ptr null")

    def _address(self, pointer: Pointer) -> str:
        """Computed afresh, so that no value stays live across the whole function."""
        fn = self.fn
        return fn.emit(
            f"getelementptr i8, ptr {pointer.ref}, {fn.index_type} {fn.index(pointer.offset)}"
        )

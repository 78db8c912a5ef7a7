"""Assembles the kernels, their constants and the entry point that calls them in turn."""

import math
from collections.abc import Sequence

import numpy as np

from qnn.codegen.emit.frame import Kernel, aligned
from qnn.codegen.llvm.text import Function, Index, Pointer
from qnn.codegen.plan.schedule import Call, Repeat
from qnn.codegen.plan.views import OVERREAD, Buffer, Space
from qnn.codegen.program import ALIGNMENT, ENTRY, StepInfo
from qnn.codegen.target import Isa
from qnn.dtypes import Array

#: A kernel that is estimated to be shorter than this stays on the calling thread.
_MIN_PARALLEL_CYCLES = 6_000
#: Roughly, what each further thread adds to a kernel's call.
_CYCLES_PER_THREAD = 600

_ARGUMENTS = "(ptr %args, i32 %begin, i32 %end, ptr %scratch)"
_ENTRY = "(ptr %constants, ptr %arena, ptr %state, ptr %io, ptr %parallel_for, ptr %pool) nounwind"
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


def aligned_zeros(size: int) -> Array:
    block = np.zeros(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


def calls_in(steps: Sequence[Call | Repeat]) -> list[Call]:
    nested = [[step] if isinstance(step, Call) else calls_in(step.steps) for step in steps]
    return [call for calls in nested for call in calls]


def _is_parallel(kernel: Kernel) -> bool:
    return kernel.items > 1 and kernel.cycles >= _MIN_PARALLEL_CYCLES


def _most_threads(kernels: Sequence[Kernel]) -> int:
    """The count past which threads cost more than they save, as a power of two."""
    if not kernels:
        return 1
    mean = sum(kernel.cycles for kernel in kernels) / len(kernels)
    return 1 << round(math.log2(mean / _CYCLES_PER_THREAD) / 2)


class Module:
    """`clock`, if given, is the caller's buffer to which each step's ticks are added."""

    def __init__(
        self,
        steps: Sequence[Call | Repeat],
        tensor_bytes: int,
        status: Buffer,
        clock: Buffer | None,
        isa: Isa,
    ) -> None:
        self._calls = calls_in(steps)
        kernels = [call.kernel for call in self._calls]
        self.scratch_bytes = max((kernel.scratch_bytes for kernel in kernels), default=0)
        self.most_threads = _most_threads(list(filter(_is_parallel, kernels)))
        self.steps = tuple(
            StepInfo(call.name, call.kernel.algorithm, call.kernel.operations)
            for call in self._calls
        )
        self.constants, self._offsets = _pack_constants(kernels)
        self._scratch, self._clock = Pointer("%arena", tensor_bytes), clock
        self._isa = isa
        self._names: dict[str, str] = {}
        self._counters: dict[object, Index] = {}
        self._emitted = 0
        self.fn = fn = Function()
        slots = max((len(kernel.arguments) for kernel in kernels), default=0) + 1
        self._args = fn.at_entry(f"alloca [{slots} x ptr], align {ALIGNMENT}")
        fn.do(f"store i32 0, ptr {fn.address(self._pointer(status))}")
        self._emit(steps)
        fn.do(f"ret i32 {fn.load_scalar(self._pointer(status), 'i32', fixed=False)}")

    def text(self) -> str:
        declarations = self.fn.declarations.union(*(c.kernel.declarations for c in self._calls))
        kernels = [
            f"define internal void {name}{_ARGUMENTS} nounwind noinline {{\n{body}\n}}"
            for body, name in self._names.items()
        ]
        entry = f"define i32 @{ENTRY}{_ENTRY} {{\n{self.fn.body()}\n}}"
        dispatch = [_DISPATCH] if self.most_threads > 1 else []
        return "\n\n".join([*kernels, *dispatch, entry, "\n".join(sorted(declarations))]) + "\n"

    def _pointer(self, buffer: Buffer) -> Pointer:
        fn = self.fn
        if buffer.parent is not None:
            return fn.advance(
                self._pointer(buffer.parent), self._counters[buffer.loop], buffer.stride
            )
        if buffer.space is Space.CALLER:
            slot = fn.emit(f"getelementptr ptr, ptr %io, i32 {buffer.place}")
            return Pointer(fn.emit(f"load ptr, ptr {slot}"))
        return Pointer("%arena" if buffer.space is Space.ARENA else "%state", buffer.place)

    def _emit(self, steps: Sequence[Call | Repeat]) -> None:
        fn = self.fn
        for step in steps:
            if isinstance(step, Call):
                # LLVM's time grows faster than the length of a block.
                fn.begin_block()
                self._timed(step.kernel) if self._clock else self._call(step.kernel)
                self._emitted += 1
                continue
            with fn.loop(step.length) as loop:
                backward = fn.add(fn.times(loop.index, -1), step.length - 1)
                self._counters[step] = backward if step.reverse else loop.index
                self._emit(step.steps)

    def _timed(self, kernel: Kernel) -> None:
        assert self._clock is not None
        fn = self.fn
        read_clock = fn.declare("i64", "llvm.readcyclecounter", [])
        start = fn.emit(read_clock)
        self._call(kernel)
        ticks = fn.emit(f"sub i64 {fn.emit(read_clock)}, {start}")
        slot = self._pointer(self._clock).plus(8 * self._emitted)
        total = fn.emit(f"add i64 {fn.load_scalar(slot, 'i64', fixed=False)}, {ticks}")
        fn.do(f"store i64 {total}, ptr {fn.address(slot)}")

    def _define(self, kernel: Kernel) -> str:
        """Return the name of the function to call. Equal kernels share one."""
        kind = kernel.algorithm.split()[0]
        name = self._names.setdefault(kernel.body, f"@{kind}{len(self._names)}")
        if not kernel.toward_zero:
            return name
        # LLVM moves float instructions past a change of mode, but never out of a call.
        wrapper = Function()
        self._isa.rounding_toward_zero(wrapper, f"call void {name}{_ARGUMENTS}")
        wrapper.do("ret void")
        self.fn.declarations |= wrapper.declarations
        return self._names.setdefault(wrapper.body(), f"{name}.toward_zero")

    def _call(self, kernel: Kernel) -> None:
        fn, name = self.fn, self._define(kernel)
        pointers = [self._pointer(buffer).plus(offset) for buffer, offset in kernel.arguments]
        for index, pointer in enumerate([Pointer("%constants", self._offsets[kernel]), *pointers]):
            slot = fn.emit(f"getelementptr ptr, ptr {self._args}, i32 {index}")
            fn.do(f"store ptr {self._address(pointer)}, ptr {slot}")
        args, scratch = f"ptr {self._args}", f"ptr {self._address(self._scratch)}"
        if _is_parallel(kernel):
            work = f"ptr {name}, {args}, i32 {kernel.items}, {scratch}, i32 {self.scratch_bytes}"
            fn.do(f"call void @dispatch(ptr %parallel_for, ptr %pool, {work})")
        else:
            fn.do(f"call void {name}({args}, i32 0, i32 {kernel.items}, {scratch})")

    def _address(self, pointer: Pointer) -> str:
        """Computed afresh, so that no value stays live across the whole function."""
        return self.fn.emit(f"getelementptr i8, ptr {pointer.ref}, i64 {pointer.offset}")


def _pack_constants(kernels: Sequence[Kernel]) -> tuple[Array, dict[Kernel, int]]:
    """Lay the constants out in the order of use, emptying the kernels as they go."""
    offsets, size = {}, 0
    for kernel in kernels:
        offsets[kernel] = size
        size += aligned(kernel.constant_bytes)
    block = aligned_zeros(size + OVERREAD)
    for kernel in kernels:
        while kernel.constants:
            offset, data = kernel.constants.popitem()
            start = offsets[kernel] + offset
            block[start : start + data.nbytes].view(data.dtype).reshape(data.shape)[...] = data
    return block, offsets

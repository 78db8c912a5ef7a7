"""Addresses that LLVM's loop optimizer cannot see through.

It would give many of their offsets a counter of its own, and there is no register to spare.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import attrs

from qnn.codegen.llvm.text import Function, Pointer, Vec, scalar_type


def opaque(fn: Function, pointer: Pointer) -> Pointer:
    return Pointer(fn.pure(f"freeze ptr {fn.address(pointer)}"))


def remembered(fn: Function, pointer: Pointer) -> Callable[[Pointer], str]:
    """Keep an address on the stack, and return a test of whether another equals it."""
    slot = fn.at_entry("alloca ptr")
    fn.do(f"store volatile ptr {fn.address(pointer)}, ptr {slot}")
    return lambda other: fn.emit(
        f"icmp eq ptr {fn.address(other)}, {fn.emit(f'load volatile ptr, ptr {slot}')}"
    )


class _Scalar(Vec):
    """Passes for a vector among the values that a loop carries."""

    @property
    def type(self) -> str:
        return scalar_type(self.dtype)


@attrs.define
class Walk:
    """Inside the loop, replace these with the next trip's. Afterwards, they are the last ones."""

    pointers: list[Pointer]
    values: list[Vec]
    #: As `Loop.done`.
    done: str | None = None


@contextmanager
def walk(
    fn: Function, trips: int, pointers: Sequence[Pointer], values: Sequence[Vec] = ()
) -> Iterator[Walk]:
    """A loop that carries each pointer in one register."""

    def packed(state: Walk) -> list[Vec]:
        casts = (f"ptrtoint ptr {fn.address(each)} to {fn.index_type}" for each in state.pointers)
        return [*state.values, *(_Scalar(fn.pure(each), fn.index_dtype, 1) for each in casts)]

    def unpack(carried: list[Vec]) -> None:
        state.values, numbers = carried[: len(values)], carried[len(values) :]
        casts = (f"inttoptr {fn.index_type} {fn.opaque(each.ref)} to ptr" for each in numbers)
        state.pointers = [Pointer(fn.pure(each)) for each in casts]

    state = Walk(list(pointers), list(values))
    if trips <= 1:
        yield state
        return
    with fn.loop(trips, packed(state)) as loop:
        unpack(loop.values)
        yield state
        loop.values, loop.done = packed(state), state.done
    unpack(loop.values)

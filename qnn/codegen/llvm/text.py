"""Writes LLVM IR as text.

llvmlite.ir takes as long to build and print a kernel as LLVM takes to compile it, so this small
writer stands in for it. No IR pass runs afterwards: the writer itself reuses equal instructions.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import attrs

from qnn.dtypes import BOOL, FLOAT16, FLOAT32, INT16, INT32, INT64, DType
from qnn.ir import Dim, Size, dims

#: A constant, or the name of an integer as wide as a pointer: see `Function.index_type`.
Index: TypeAlias = int | str


def scalar_type(dtype: DType) -> str:
    """float16 is only stored, so it is held as its bits."""
    if dtype.kind == "f" and dtype != FLOAT16:
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


@functools.cache
def vector_type(dtype: DType, lanes: int) -> str:
    return f"<{lanes} x {scalar_type(dtype)}>"


class Vec(NamedTuple):
    """A vector in a register. It formats as a typed operand."""

    ref: str
    dtype: DType
    lanes: int

    @property
    def type(self) -> str:
        return vector_type(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """The type, as the name of an overloaded intrinsic spells it."""
        return f"v{self.lanes}{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"

    def __str__(self) -> str:
        return f"{vector_type(self.dtype, self.lanes)} {self.ref}"


class Pointer(NamedTuple):
    """An address whose constant part stays apart, so that it ends up in the addressing mode."""

    ref: str
    offset: Size = 0

    def plus(self, bytes_: Size) -> Pointer:
        return Pointer(self.ref, self.offset + bytes_) if bytes_ else self


def literal(value: float, dtype: DType) -> str:
    if dtype == FLOAT16:
        return str(struct.unpack("<h", struct.pack("<e", value))[0])
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(dtype.type(value))).hex().upper()
    if dtype.kind == "b":
        return "true" if value else "false"
    half = 1 << (8 * dtype.itemsize - 1)
    return str((int(value) + half) % (2 * half) - half)


def splat(value: float, dtype: DType, lanes: int) -> Vec:
    return Vec(f"splat ({scalar_type(dtype)} {literal(value, dtype)})", dtype, lanes)


@functools.lru_cache(1024)
def _mask(lanes: tuple[int, ...]) -> str:
    entries = ", ".join(f"i32 {lane if lane >= 0 else 'poison'}" for lane in lanes)
    return f"<{len(lanes)} x i32> {f'<{entries}>' if any(lanes) else 'zeroinitializer'}"


def like(x: Vec, value: float) -> Vec:
    return splat(value, x.dtype, x.lanes)


@attrs.define
class Loop:
    """Inside the loop, `values` are this iteration's: replace them. Afterwards, the last ones."""

    index: Index
    values: list[Vec]
    #: A condition that holds on the last trip alone, and so spares the index its register.
    done: str | None = None


class Function:
    """The body of one function."""

    def __init__(self, pointer_bytes: int = 8) -> None:
        self.index_dtype = INT64 if pointer_bytes == 8 else INT32
        self.index_type = scalar_type(self.index_dtype)
        self.declarations: set[str] = set()
        #: Emits an open size. Whoever knows where the names' values are sets it.
        self.size_writer: Callable[[Dim], Index] | None = None
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._block = "entry"
        self._count = 0
        #: The results of the pure instructions that dominate this point, oldest first.
        self._known: dict[str, str] = {}
        self._known_at_entry: dict[str, str] = {}

    def body(self) -> str:
        return "\n".join(["entry:", *self._prologue, *self._lines])

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def emit(self, instruction: str) -> str:
        name = self._fresh("%v")
        self._lines.append(f"  {name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """Emit an instruction without side effects, unless an equal one dominates this point."""
        name = self._known.get(instruction)
        if name is None:
            name = self._known[instruction] = self.emit(instruction)
        return name

    def at_entry(self, instruction: str) -> str:
        outermost = self._known_at_entry
        if instruction not in outermost:
            outermost[instruction] = name = self._fresh("%v")
            self._prologue.append(f"  {name} = {instruction}")
        return outermost[instruction]

    @contextmanager
    def _scope(self) -> Iterator[None]:
        outside = len(self._known)
        yield
        while len(self._known) > outside:
            self._known.popitem()

    def begin_block(self, label: str | None = None) -> None:
        label = label or self._fresh("b")
        self.do(f"br label %{label}")
        self._enter(label)

    def _enter(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._block = label

    @contextmanager
    def loop(
        self, stop: Index | Size, values: Sequence[Vec] = (), start: Index = 0
    ) -> Iterator[Loop]:
        """Count from `start` to `stop`, carrying `values`. Unless open, `stop` must be greater."""
        if isinstance(stop, Dim):
            with self.loop_if_any(self.index(stop), values, start) as loop:
                yield loop
            return
        if isinstance(start, int) and stop == start + 1:
            yield Loop(start, list(values))
            return
        before, header = self._block, self._fresh("b")
        self.begin_block(header)
        place = len(self._lines)
        index = self._fresh("%v")
        carried = [each._replace(ref=self._fresh("%v")) for each in values]
        loop = Loop(index, list(carried))
        with self._scope():
            yield loop
        following = self.emit(f"add nuw nsw {self.index_type} {index}, 1")
        edges = [(index, self.index_type, str(start), following)]
        for phi, first, last in zip(carried, values, loop.values, strict=True):
            edges.append((phi.ref, phi.type, first.ref, last.ref))
        self._lines[place:place] = [
            f"  {name} = phi {type_} [{first}, %{before}], [{last}, %{self._block}]"
            for name, type_, first, last in edges
        ]
        done = loop.done or self.emit(f"icmp eq {self.index_type} {following}, {stop}")
        after = self._fresh("b")
        self.do(f"br i1 {done}, label %{after}, label %{header}")
        self._enter(after)

    @contextmanager
    def loop_if_any(self, stop: Index, values: Sequence[Vec], start: Index) -> Iterator[Loop]:
        """A loop that may have no trips."""
        before = self._block
        with self.when(self.compare_indices("slt", start, stop)):
            with self.loop(stop, values, start) as loop:
                yield loop
            last = self._block
        loop.values = [
            old._replace(
                ref=self.emit(f"phi {old.type} [{old.ref}, %{before}], [{new.ref}, %{last}]")
            )
            for old, new in zip(values, loop.values, strict=True)
        ]

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        then, after = self._fresh("b"), self._fresh("b")
        self.do(f"br i1 {condition}, label %{then}, label %{after}")
        self._enter(then)
        with self._scope():
            yield
        self.begin_block(after)

    @contextmanager
    def exits(self) -> Iterator[Callable[[str], None]]:
        """Gives a function that skips the rest of the `with` block if a condition holds."""
        end = self._fresh("b")

        def leave(condition: str) -> None:
            onward = self._fresh("b")
            self.do(f"br i1 {condition}, label %{end}, label %{onward}")
            self._enter(onward)

        with self._scope():
            yield leave
        self.begin_block(end)

    def return_now(self, result: str) -> None:
        self.do(f"ret {result}")
        self._enter(self._fresh("b"))

    def either(self, condition: str, then: Callable[[], Vec], otherwise: Callable[[], Vec]) -> Vec:
        """Compute only one of two vectors."""
        *branches, after = (self._fresh("b") for _ in range(3))
        self.do(f"br i1 {condition}, label %{branches[0]}, label %{branches[1]}")
        edges = []
        for label, compute in zip(branches, (then, otherwise), strict=True):
            self._enter(label)
            with self._scope():
                x = compute()
            edges.append(f"[{x.ref}, %{self._block}]")
            self.do(f"br label %{after}")
        self._enter(after)
        return x._replace(ref=self.emit(f"phi {x.type} {', '.join(edges)}"))

    # Indices and addresses. Any index may also be given as an open size.

    def index(self, a: Index | Size) -> Index:
        if not isinstance(a, Dim):
            return a
        assert self.size_writer is not None
        return self.size_writer(a)

    def once(self, key: str, emit: Callable[[], Index]) -> Index:
        """Like `pure`, for a whole computation that `key` stands for."""
        if key not in self._known:
            self._known[key] = str(emit())
        return self._known[key]

    def compare_indices(self, predicate: str, a: Index | Size, b: Index | Size) -> str:
        return self.pure(f"icmp {predicate} {self.index_type} {self.index(a)}, {self.index(b)}")

    def spread_index(self, a: Index | Size, dtype: DType, lanes: int) -> Vec:
        """An index in every lane of a vector of integers."""
        if isinstance(a := self.index(a), int):
            return splat(a, dtype, lanes)
        return self.resize(self.spread(a, self.index_dtype, lanes), dtype)

    def add(self, a: Index | Size, b: Index | Size) -> Index:
        a, b = self.index(a), self.index(b)
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        if a == 0 or b == 0:
            return b if a == 0 else a
        return self.pure(f"add nsw {self.index_type} {a}, {b}")

    def times(self, a: Index | Size, factor: Index | Size) -> Index:
        if not isinstance(a, str) and not isinstance(factor, str):
            return self.index(a * factor)
        if not isinstance(a, str):
            a, factor = factor, a
        a, factor = self.index(a), self.index(factor)
        if factor in (0, 1):
            return a if factor else 0
        return self.pure(f"mul nsw {self.index_type} {a}, {factor}")

    def subtract(self, a: Index | Size, b: Index | Size) -> Index:
        return self.add(a, self.times(b, -1))

    def quotient(self, a: Index | Size, by: Index | Size) -> Index:
        """Of indices that are not negative."""
        a, by = self.index(a), self.index(by)
        if isinstance(a, int) and isinstance(by, int):
            return a // by
        return a if by == 1 else self.pure(f"udiv {self.index_type} {a}, {by}")

    def at_most(self, a: Index | Size, limit: Index | Size) -> Index:
        a, limit = self.index(a), self.index(limit)
        if isinstance(a, int) and isinstance(limit, int):
            return min(a, limit)
        type_ = self.index_type
        return self.call_scalar(type_, f"llvm.umin.{type_}", f"{type_} {a}", f"{type_} {limit}")

    def opaque(self, index: Index) -> Index:
        """An index that LLVM's loop optimizer cannot see through."""
        return index if isinstance(index, int) else self.pure(f"freeze {self.index_type} {index}")

    def as_index(self, word: str, opcode: str = "zext") -> str:
        """Turn an i32 into an index."""
        return word if self.index_dtype == INT32 else self.pure(f"{opcode} i32 {word} to i64")

    def as_word(self, index: Index) -> str:
        """Turn an index into an i32."""
        return str(index) if self.index_dtype == INT32 else self.pure(f"trunc i64 {index} to i32")

    def unravel(self, flat: Index, sizes: Sequence[Size]) -> list[Index]:
        """Split a row-major index that is under 2^31."""
        indices: list[Index] = []
        rest = self.as_word(flat)
        outermost = next((axis for axis, size in enumerate(sizes) if size != 1), 0)
        for axis, size in reversed(list(enumerate(sizes))):
            if size == 1:
                indices.append(0)
                continue
            part = rest
            if axis != outermost:
                by = size if isinstance(size, int) else self.as_word(self.index(size))
                rest = self.pure(f"udiv i32 {part}, {by}")
                part = self.pure(f"sub i32 {part}, {self.pure(f'mul i32 {rest}, {by}')}")
            indices.append(self.as_index(part))
        return indices[::-1]

    def advance(self, pointer: Pointer, index: Index | Size, stride: Index | Size) -> Pointer:
        """`pointer + index * stride`, in bytes."""
        if index == 0 or stride == 0:
            return pointer
        distance = self.times(index, stride)
        if isinstance(distance, int):
            return pointer.plus(distance)
        moved = self.pure(f"getelementptr i8, ptr {pointer.ref}, {self.index_type} {distance}")
        return Pointer(moved, pointer.offset)

    def address(self, pointer: Pointer) -> str:
        if isinstance(pointer.offset, Dim):
            open_, fixed = dims.split_constant(pointer.offset)
            pointer = self.advance(Pointer(pointer.ref, fixed), open_, 1)
        if pointer.offset == 0:
            return pointer.ref
        return self.pure(f"getelementptr i8, ptr {pointer.ref}, {self.index_type} {pointer.offset}")

    # Memory

    def load_scalar(self, pointer: Pointer, type_: str, fixed: bool = True, align: int = 1) -> str:
        """Load a value. `fixed` promises that this kernel never writes it."""
        load = f"load {type_}, ptr {self.address(pointer)}, align {align}"
        return self.pure(f"{load}, !invariant.load !{{}}") if fixed else self.emit(load)

    def load(self, pointer: Pointer, dtype: DType, lanes: int, fixed: bool = True) -> Vec:
        """Elements lie at multiples of their size. Not told so, some CPUs load them by bytes."""
        type_ = vector_type(dtype, lanes)
        return Vec(self.load_scalar(pointer, type_, fixed, dtype.itemsize), dtype, lanes)

    def load_element(self, pointer: Pointer, dtype: DType, fixed: bool = True) -> str:
        return self.load_scalar(pointer, scalar_type(dtype), fixed, dtype.itemsize)

    def load_afresh(self, pointer: Pointer, dtype: DType, lanes: int) -> Vec:
        """A load that LLVM does not merge with an equal one, and so can fold into its user."""
        load = f"load volatile {vector_type(dtype, lanes)}, ptr {self.address(pointer)}"
        return Vec(self.emit(f"{load}, align {dtype.itemsize}"), dtype, lanes)

    def load_index(self, pointer: Pointer) -> str:
        """Load an int32 as an index."""
        return self.as_index(self.load_element(pointer, INT32), "sext")

    def load_splat(self, pointer: Pointer, dtype: DType, lanes: int, fixed: bool = True) -> Vec:
        return self.spread(self.load_element(pointer, dtype, fixed), dtype, lanes)

    def store(self, pointer: Pointer, x: Vec) -> None:
        self.do(f"store {x}, ptr {self.address(pointer)}, align {x.dtype.itemsize}")

    # Vectors

    def spread(self, scalar: str, dtype: DType, lanes: int) -> Vec:
        return self.shuffle(self.insert(Vec("poison", dtype, lanes), scalar, 0), [0] * lanes)

    def insert(self, x: Vec, scalar: str, lane: int) -> Vec:
        element = f"{scalar_type(x.dtype)} {scalar}"
        return Vec(self.pure(f"insertelement {x}, {element}, i32 {lane}"), x.dtype, x.lanes)

    def extract(self, x: Vec, lane: int) -> str:
        return self.pure(f"extractelement {x}, i32 {lane}")

    def shuffle(self, x: Vec, lanes: Iterable[int], y: Vec | None = None) -> Vec:
        """Pick lanes of x, or of x followed by y. A lane of -1 may hold anything."""
        picked = list(lanes)
        if picked == list(range(x.lanes)):
            return x
        other = y or Vec("poison", x.dtype, x.lanes)
        shuffled = self.pure(f"shufflevector {x}, {other}, {_mask(tuple(picked))}")
        return Vec(shuffled, x.dtype, len(picked))

    def zip_blocks(self, x: Vec, y: Vec, block: int) -> list[Vec]:
        """Zip the low halves, then the high halves, of each `block` lanes."""
        starts = [start + lane for start in range(0, x.lanes, block) for lane in range(block // 2)]
        return [
            self.shuffle(x, [lane + half + side for lane in starts for side in (0, x.lanes)], y)
            for half in (0, block // 2)
        ]

    def concat(self, parts: Sequence[Vec]) -> Vec:
        """Join vectors of one length. The last repeats, to make their number a power of two."""
        level = list(parts)
        while len(level) & (len(level) - 1):
            level.append(level[-1])
        while len(level) > 1:
            pairs = zip(level[::2], level[1::2], strict=True)
            level = [self.shuffle(a, range(2 * a.lanes), b) for a, b in pairs]
        return level[0]

    def fold(self, x: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        """Combine a power of two of lanes into one, by halves."""
        while x.lanes > 1:
            half = x.lanes // 2
            x = combine(self.shuffle(x, range(half)), self.shuffle(x, range(half, x.lanes)))
        return x

    def binary(self, opcode: str, x: Vec, y: Vec | float) -> Vec:
        right = y if isinstance(y, Vec) else like(x, y)
        return Vec(self.pure(f"{opcode} {x}, {right.ref}"), x.dtype, x.lanes)

    def arithmetic(self, opcode: str, x: Vec, y: Vec) -> Vec:
        """An integer opcode, or its float form if the operands are floats."""
        return self.binary(f"f{opcode}" if x.dtype.kind == "f" else opcode, x, y)

    def compare(self, predicate: str, x: Vec, y: Vec | float) -> Vec:
        opcode = "fcmp" if x.dtype.kind == "f" else "icmp"
        return Vec(self.binary(f"{opcode} {predicate}", x, y).ref, BOOL, x.lanes)

    def select(self, condition: Vec, x: Vec, y: Vec) -> Vec:
        return Vec(self.pure(f"select {condition}, {x}, {y}"), x.dtype, x.lanes)

    def convert(self, opcode: str, x: Vec, dtype: DType) -> Vec:
        return Vec(self.pure(f"{opcode} {x} to {vector_type(dtype, x.lanes)}"), dtype, x.lanes)

    def widen_halves(self, bits: Vec) -> Vec:
        """Only for a CPU that converts float16: LLVM calls a library on any other."""
        halves = f"<{bits.lanes} x half>"
        given, result = self.pure(f"bitcast {bits} to {halves}"), vector_type(FLOAT32, bits.lanes)
        return Vec(self.pure(f"fpext {halves} {given} to {result}"), FLOAT32, bits.lanes)

    def narrow_to_halves(self, x: Vec) -> Vec:
        halves, bits = f"<{x.lanes} x half>", vector_type(INT16, x.lanes)
        narrow = self.pure(f"fptrunc {x} to {halves}")
        return Vec(self.pure(f"bitcast {halves} {narrow} to {bits}"), INT16, x.lanes)

    def resize(self, x: Vec, dtype: DType) -> Vec:
        """Convert between integer types, wrapping."""
        if x.dtype.itemsize == dtype.itemsize and x.dtype != BOOL:
            return Vec(x.ref, dtype, x.lanes)
        if x.dtype.itemsize > dtype.itemsize:
            return self.convert("trunc", x, dtype)
        return self.convert("sext" if x.dtype.kind == "i" else "zext", x, dtype)

    def bitcast(self, x: Vec, dtype: DType) -> Vec:
        lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
        type_ = vector_type(dtype, lanes)
        return Vec(x.ref if type_ == x.type else self.pure(f"bitcast {x} to {type_}"), dtype, lanes)

    def declare(self, result: str, name: str, operands: Sequence[Vec | str]) -> str:
        """Declare a function, and return the text of a call. Scalars are given as 'type value'."""
        types = [x.type if isinstance(x, Vec) else x.split()[0] for x in operands]
        self.declarations.add(f"declare {result} @{name}({', '.join(types)})")
        return f"call {result} @{name}({', '.join(map(str, operands))})"

    def call_scalar(self, result: str, name: str, *operands: Vec | str) -> str:
        return self.pure(self.declare(result, name, operands))

    def call(self, name: str, dtype: DType, lanes: int, *operands: Vec | str) -> Vec:
        return Vec(self.call_scalar(vector_type(dtype, lanes), name, *operands), dtype, lanes)

    def intrinsic(self, name: str, x: Vec, *others: Vec | str) -> Vec:
        """Call one of LLVM's own intrinsics whose result has the type of `x`."""
        return self.call(f"llvm.{name}.{x.suffix}", x.dtype, x.lanes, x, *others)

    def minimum(self, x: Vec, y: Vec) -> Vec:
        if x.dtype.kind == "f":
            return self.select(self.compare("olt", y, x), y, x)
        return self.intrinsic("smin" if x.dtype.kind == "i" else "umin", x, y)

    def maximum(self, x: Vec, y: Vec) -> Vec:
        if x.dtype.kind == "f":
            return self.select(self.compare("ogt", y, x), y, x)
        return self.intrinsic("smax" if x.dtype.kind == "i" else "umax", x, y)

    def clamp(self, x: Vec, low: float, high: float) -> Vec:
        return self.minimum(self.maximum(x, like(x, low)), like(x, high))

    def settle(self, x: Vec) -> Vec:
        """Have a scalar computed before any later `load_afresh`, which LLVM would do first."""
        self.declarations.add("declare void @llvm.fake.use(...)")
        self.do(f"call void (...) @llvm.fake.use({scalar_type(x.dtype)} {self.extract(x, 0)})")
        return x

    def prefetch(self, pointer: Pointer) -> None:
        """Ask for a line to be brought into the second-level cache."""
        operands = [f"ptr {self.address(pointer)}", "i32 0", "i32 2", "i32 1"]
        self.do(self.declare("void", "llvm.prefetch.p0", operands))

"""Strength reduction: addresses in an innermost loop step on, and are not computed from its index.

LLVM's own pass searches among all ways to form every address, which takes a quarter of a compile.
This one knows only the loops and the 64-bit index arithmetic that `Function` writes, in
which no index or address outlives the loop that computes it.
"""

import re
from collections import Counter
from typing import NamedTuple

from qnn.codegen.llvm.text import Function, Index, Pointer

_HEADER = re.compile(
    r"  br label %(b\d+)\n\1:\n  (%v\d+) = phi i64 \[(\S+), (%\w+)\], \[(%v\d+), (%\w+)\]\n"
)
#: The arithmetic of indices and addresses, but for addresses at a constant distance from others.
_SCALAR = re.compile(
    r" = ((?:add|sub|mul) (?:nsw )?i|[sz]ext i32|trunc i64|call i64 @llvm.umin"
    r"|getelementptr i8, ptr \S+ i64 %).*"
)
_AFFINE = re.compile(r"(add|mul|getelementptr) (?:nsw i64|i8, ptr) (\S+), (?:i64 )?(\S+)")
_NAME = re.compile(r"%v\d+")
#: More addresses of one step than this share an offset, and so cost one add in all.
_MOST_POINTERS = 2


class _Affine(NamedTuple):
    """`base + constant + step * index`. The base is an address or an index."""

    base: Index
    constant: int = 0
    step: Index = 0


class _Preheader(Function):
    """What runs once before a loop."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self._label = label

    def _fresh(self, prefix: str) -> str:
        return super()._fresh(f"%{self._label}.")

    def text(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)


def reduce_strength(llvm_ir: str) -> str:
    pieces, done, headers = [], 0, list(_HEADER.finditer(llvm_ir))
    for header, following in zip(headers, [*headers[1:], None], strict=False):
        limit = following.start() if following else None
        if (end := llvm_ir.find(f", label %{header[1]}\n", header.end(), limit)) >= 0:
            loop = _Loop(header, llvm_ir[header.end() - 1 : end])
            pieces += [llvm_ir[done : header.start()], loop.text()]
            done = end
    return "".join([*pieces, llvm_ir[done:]])


class _Loop:
    """`body` follows the index's phi. Most of it is vector code, which is only searched."""

    def __init__(self, header: re.Match[str], body: str) -> None:
        self._label, self._index, first, self._before, self._next, self._latch = header.groups()
        self._first, self._body = _operand(first), body
        self._ahead = _Preheader(self._label)
        self._forms: dict[Index, _Affine | None] = {self._index: _Affine(0, 0, 1)}
        self._phis = [header[0].splitlines()[-1]]
        #: The variables that step, by their type, base and step, and the lines that step them.
        self._variables: dict[tuple[str, Index, Index], str] = {}
        self._steps: list[str] = []
        self._step_addresses()

    def text(self) -> str:
        body, increment, test, branch = self._body.rsplit("\n", 3)
        done, is_test, stop = test.partition(f" = icmp eq i64 {self._next}, ")
        able = [key for key in self._variables if isinstance(key[2], int)]  # an open step may be 0
        is_bounded = int(stop) < 2**31 if stop.isdecimal() else not self._defines(stop)
        if is_test and able and is_bounded and not self._is_used(self._index):
            # The index only counts the trips, and another variable can do that.
            end = self._at(*able[0], _operand(stop))
            test = f"{done} = icmp eq {able[0][0]} {self._variables[able[0]]}.next, {end}"
            increment = self._phis[0] = ""
        head = f"{self._ahead.text()}  br label %{self._label}\n{self._label}:"
        return "\n".join([head, *self._phis, body, increment, *self._steps, test, branch])

    def _defines(self, name: str) -> bool:
        return name == self._index or f"\n  {name} = " in self._body

    def _is_used(self, name: str) -> bool:
        """Whether the body has it anywhere but in its definition, or in the index's increment."""
        after = self._body.split(name)[1:]
        return sum(not text[:1].isdigit() for text in after) > 1

    def _replace(self, name: str, instruction: str, lines: str = "") -> None:
        self._body = self._body.replace(f"\n  {name} = {instruction}", lines, 1)

    def _step_addresses(self) -> None:
        stepping = []
        for found in _SCALAR.finditer(body := self._body):
            name = body[body.rfind("%", 0, found.start()) : found.start()]
            instruction = found[0].removeprefix(" = ")
            if not any(map(self._defines, _NAME.findall(instruction))):
                self._ahead.do(f"{name} = {instruction}")
                self._replace(name, instruction)
            elif form := self._form(name):
                stepping.append((name, instruction, form))
        addresses = []
        for name, instruction, form in reversed(stepping):
            if not self._is_used(name):
                self._replace(name, instruction)
            elif form.step and instruction.startswith("getelementptr"):
                self._replace(name, instruction, f"\n  {name} = ?")
                addresses.append((name, form))
        bases = Counter(step for _, step in {(form.base, form.step) for _, form in addresses})
        for name, (base, constant, step) in addresses:
            if bases[step] <= _MOST_POINTERS:
                line, address = "", self._variable("ptr", base, step)
            else:
                offset, address = self._variable("i64", 0, step), f"{name}.at"
                line = f"\n  {address} = getelementptr i8, ptr {base}, i64 {offset}"
            line += f"\n  {name} = getelementptr i8, ptr {address}, i64 {constant}"
            self._replace(name, "?", line)

    def _form(self, value: Index) -> _Affine | None:
        if isinstance(value, int):
            return _Affine(0, value)
        if value not in self._forms:
            head = f"\n  {value} = "
            if (start := self._body.find(head)) < 0:
                return _Affine(value)
            found = _AFFINE.match(self._body, start + len(head))
            x, y = (found and self._form(_operand(found[at])) for at in (2, 3))
            self._forms[value] = self._combined(found[1], x, y) if found and x and y else None
        return self._forms[value]

    def _combined(self, opcode: str, x: _Affine, y: _Affine) -> _Affine | None:
        fn = self._ahead
        if opcode != "mul":
            base = self._moved(x.base, y.base) if opcode != "add" else fn.add(x.base, y.base)
            return _Affine(base, x.constant + y.constant, fn.add(x.step, y.step))
        x, y = (y, x) if y.step else (x, y)
        if y.step:
            return None
        if isinstance(factor := fn.add(y.base, y.constant), int):
            return _Affine(fn.times(x.base, factor), x.constant * factor, fn.times(x.step, factor))
        return _Affine(fn.times(fn.add(x.base, x.constant), factor), 0, fn.times(x.step, factor))

    def _moved(self, address: Index, distance: Index) -> str:
        return self._ahead.address(self._ahead.advance(Pointer(str(address)), distance, 1))

    def _variable(self, type_: str, base: Index, step: Index) -> str:
        if (type_, base, step) == ("i64", 0, 1):
            return self._index
        if (type_, base, step) not in self._variables:
            name = self._variables[type_, base, step] = f"%{self._label}.step{len(self._phis)}"
            first = self._at(type_, base, step, self._first)
            edges = f"[{first}, {self._before}], [{name}.next, {self._latch}]"
            self._phis.append(f"  {name} = phi {type_} {edges}")
            add = f"getelementptr i8, ptr {name}, i64" if type_ == "ptr" else f"add i64 {name},"
            self._steps.append(f"  {name}.next = {add} {step}")
        return self._variables[type_, base, step]

    def _at(self, type_: str, base: Index, step: Index, index: Index) -> Index:
        distance = self._ahead.times(index, step)
        return self._moved(base, distance) if type_ == "ptr" else distance


def _operand(text: str) -> Index:
    return int(text) if text.lstrip("-").isdecimal() else text

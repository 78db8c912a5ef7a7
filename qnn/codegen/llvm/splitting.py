"""Deals functions out to modules that link together, for threads to compile at once."""

import re
from collections import deque
from collections.abc import Iterable

#: A module costs a few milliseconds of its own. The first is short, so that LLVM starts early.
_LEAST_CHARACTERS, _MOST_CHARACTERS = 20_000, 80_000
_GLOBAL = re.compile(r"@[^\s(),]+")


def items_of(llvm_ir: str) -> list[str] | None:
    """A module's functions and declarations, or None if it has anything else."""
    items, done = [], 0
    for start in re.finditer(r"\ndefine ", f"\n{llvm_ir}"):
        if (end := llvm_ir.find("\n}", start.start())) >= 0:
            items += [*llvm_ir[done : start.start()].split("\n"), llvm_ir[start.start() : end + 2]]
            done = end + 2
    items = list(filter(None, [*items, *llvm_ir[done:].split("\n")]))
    return items if all(each.startswith(("define ", "declare ")) for each in items) else None


class Dealer:
    """A function must come with its callees, or after them."""

    def __init__(self) -> None:
        self._declarations: dict[str, str] = {}
        self._waiting: deque[str] = deque()
        self._characters, self._wanted = 0, _LEAST_CHARACTERS

    def add(self, items: Iterable[str]) -> list[str]:
        """Return the modules that are full. A name that has come before is passed over."""
        for item in items:
            if (name := _name_of(item)) in self._declarations:
                continue
            self._declarations[name] = item
            if item.startswith("define "):
                head = _exported(item[: item.index("{")])
                self._declarations[name] = head.replace("define", "declare", 1)
                self._waiting.append(item)
                self._characters += len(item)
        modules = []
        while self._characters >= self._wanted:
            modules.append(self._module(self._wanted))
            self._wanted = min(2 * self._wanted, _MOST_CHARACTERS)
        return modules

    def rest(self) -> list[str]:
        """In halves if it is long, so that the threads end at about the same time."""
        half = max(self._characters // 2 + 1, _LEAST_CHARACTERS)
        modules = []
        while self._waiting:
            modules.append(self._module(half))
        return modules

    def _module(self, size: int) -> str:
        own, left = [], self._characters - size
        while self._waiting and self._characters > left:
            own.append(self._waiting.popleft())
            self._characters -= len(own[-1])
        text = "\n".join(map(_exported, own))
        named = {*_GLOBAL.findall(text)} - {*map(_name_of, own)}
        others = sorted(named & self._declarations.keys())
        return "\n".join([text, *map(self._declarations.__getitem__, others)])


def _name_of(item: str) -> str:
    return item[(at := item.index("@")) : item.index("(", at)]


def _exported(function: str) -> str:
    return function.replace("define internal ", "define ", 1)

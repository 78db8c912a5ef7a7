"""Deals functions out to modules that link together, for threads to compile at once."""

import re
from collections.abc import Iterable

#: A module costs a few milliseconds of its own. The first is short, so that LLVM starts early.
_LEAST_CHARACTERS, _MOST_CHARACTERS = 20_000, 80_000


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
    """Each module declares all that has come so far, so a function must come with its callees."""

    def __init__(self) -> None:
        #: Each item, and how a module declares it.
        self._declarations: dict[str, str] = {}
        self._waiting: list[str] = []
        self._wanted = _LEAST_CHARACTERS

    def add(self, items: Iterable[str]) -> list[str]:
        """Return the modules that are full. An item that has come before is passed over."""
        for item in items:
            if item not in self._declarations:
                is_function = item.startswith("define ")
                head = _exported(item[: item.index("{")]) if is_function else item
                self._declarations[item] = head.replace("define ", "declare ", 1)
                self._waiting += [item] * is_function
        modules = []
        while sum(map(len, self._waiting)) >= self._wanted:
            modules.append(self._module(self._wanted))
            self._wanted = min(2 * self._wanted, _MOST_CHARACTERS)
        return modules

    def rest(self) -> list[str]:
        """In halves if it is long, so that the threads end at about the same time."""
        half = max(sum(map(len, self._waiting)) // 2 + 1, _LEAST_CHARACTERS)
        modules = []
        while self._waiting:
            modules.append(self._module(half))
        return modules

    def _module(self, size: int) -> str:
        own = {}
        while self._waiting and size > 0:
            item = self._waiting.pop(0)
            own[item], size = _exported(item), size - len(item)
        return "\n".join(own.get(item, line) for item, line in self._declarations.items())


def _exported(function: str) -> str:
    return function.replace("define internal ", "define ", 1)

"""Cuts a module of functions into several that link together, for threads to compile at once."""

import re
from collections.abc import Iterator

#: A part costs a few milliseconds of its own, so it should hold about this much text or more.
_LEAST_CHARACTERS = 30_000


def _definitions(llvm_ir: str) -> Iterator[slice]:
    """Where each function lies. Its first line starts with `define`, and its last is a brace."""
    for start in re.finditer(r"\ndefine ", f"\n{llvm_ir}"):
        if (end := llvm_ir.find("\n}", start.start())) >= 0:
            yield slice(start.start(), end + 2)


def split(llvm_ir: str, most: int) -> list[str]:
    """Up to `most` modules of about equal length. Each declares the functions of the others."""
    count = min(most, len(llvm_ir) // _LEAST_CHARACTERS)
    places = list(_definitions(llvm_ir)) if count > 1 else []
    gaps = zip([0, *(x.stop for x in places)], [*(x.start for x in places), None], strict=True)
    rest = "".join(llvm_ir[start:stop] for start, stop in gaps)
    if count <= 1 or not all(line.startswith("declare ") for line in rest.split("\n") if line):
        return [llvm_ir]
    parts, sizes = [[rest] for _ in range(count)], [0] * count
    for place in sorted(places, key=lambda each: each.start - each.stop):
        text = llvm_ir[place].removeprefix("define ").removeprefix("internal ")
        owner = sizes.index(min(sizes))
        sizes[owner] += len(text)
        for index, part in enumerate(parts):
            part.append(
                f"define {text}" if index == owner else f"declare {text[: text.index('{')]}"
            )
    return ["\n".join(part) for part, size in zip(parts, sizes, strict=True) if size]

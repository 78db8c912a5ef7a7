"""Cuts a module of functions into several that link together, for threads to compile at once."""

import re

_DEFINITION = re.compile(r"^define (?:internal )?([^{]*)\{\n.*?^\}$", re.MULTILINE | re.DOTALL)
#: A part costs a few milliseconds of its own, so it should hold about this much text or more.
_LEAST_CHARACTERS = 60_000


def split(llvm_ir: str, most: int) -> list[str]:
    """Up to `most` modules of about equal length. Each declares the functions of the others."""
    count = min(most, len(llvm_ir) // _LEAST_CHARACTERS)
    rest = _DEFINITION.sub("", llvm_ir) if count > 1 else ""
    if count <= 1 or not all(line.startswith("declare ") for line in rest.split("\n") if line):
        return [llvm_ir]
    parts, sizes = [[rest] for _ in range(count)], [0] * count
    for found in sorted(_DEFINITION.finditer(llvm_ir), key=lambda each: -len(each[0])):
        owner = sizes.index(min(sizes))
        sizes[owner] += len(found[0])
        for index, part in enumerate(parts):
            own = f"define {llvm_ir[found.start(1) : found.end()]}"
            part.append(own if index == owner else f"declare {found[1]}")
    return ["\n".join(part) for part, size in zip(parts, sizes, strict=True) if size]

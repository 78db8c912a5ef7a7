"""The platforms that a model can be built for. LLVM knows many more, and aborts on some."""

import re

from qnn.codegen.target.machine import CORTEX_M, architecture_of
from qnn.errors import TargetError

#: What may follow the architecture and an optional vendor, and how LLVM must be told it.
_SYSTEMS_64 = {
    r"linux": "unknown-linux-gnu",
    r"linux-(gnu|musl|android)": r"unknown-linux-\1",
    r"(none|elf|none-elf)": "unknown-none-elf",
    r"(darwin|macos|macosx)[\d.]*": "apple-macosx11.0",
    r"windows-(gnu|msvc)": r"pc-windows-\1",
}
_SYSTEMS = {
    "x86_64": _SYSTEMS_64,
    "aarch64": _SYSTEMS_64,
    "armv7": {r"linux-(gnu|musl)eabihf": r"unknown-linux-\1eabihf"},
    **{name: {r"none-(eabi|eabihf)": r"unknown-none-\1"} for name in CORTEX_M},
}
_EXAMPLES = (
    "x86_64-linux-gnu, aarch64-linux-gnu, armv7-linux-gnueabihf, or for Cortex-M one of "
    f"{', '.join(CORTEX_M)} followed by -none-eabi or -none-eabihf"
)


def normalize(triple: str) -> str:
    """Return a triple in the full form, which is the only one that LLVM reads correctly."""
    if isinstance(triple, str):
        architecture = re.sub(r"^arm(v\de?m)", r"thumb\1", architecture_of(triple))
        system = re.sub(r"^(unknown|pc|apple|none(?=-none|-linux))-", "", triple.partition("-")[2])
        for pattern, full in _SYSTEMS.get(architecture, {}).items():
            if found := re.fullmatch(pattern, system):
                return f"{architecture}-{found.expand(full)}"
    raise TargetError(f"cannot build for the triple {triple!r}; expected one such as {_EXAMPLES}")

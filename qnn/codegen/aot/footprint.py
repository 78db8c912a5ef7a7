"""How much flash and stack an object file needs."""

import re

from qnn.codegen import llvm
from qnn.codegen.aot import objects
from qnn.codegen.aot.bundle import Bundle

#: The sections that are loaded, as ELF, Mach-O and COFF name them.
_LOADED = re.compile(r"[._]+(text|rodata|rdata|const|literal|ARM\.exidx|eh_frame)")
#: The header's function calls the program's, which calls a kernel.
_CALL_DEPTH = 3
#: An allowance for libgcc's arithmetic, which a kernel calls in turn.
_LIBGCC_STACK = 128


def flash_bytes(code: bytes) -> int:
    return sum(size for name, size in llvm.sections(code) if _LOADED.match(name))


def stack_bytes(bundle: Bundle) -> int | None:
    """A bound on the stack of a call on a Cortex-M, where it counts, from the unwind directives."""
    if not bundle.machine.triple.startswith("thumb"):
        return None
    functions = llvm.assembly(objects.module(bundle), bundle.machine).split(".fnstart")
    return sum(sorted(map(_frame_bytes, functions))[-_CALL_DEPTH:]) + _LIBGCC_STACK


def _frame_bytes(function: str) -> int:
    locals_ = sum(map(int, re.findall(r"\.pad\s+#(\d+)", function)))
    saved = re.findall(r"\.(v?)save\s+\{(.*)\}", function)
    registers = sum((8 if vector else 4) * len(names.split(",")) for vector, names in saved)
    # A function that aligns its frame can lose up to that many bytes.
    alignments = [2 ** int(bits) for bits in re.findall(r"bfc\s+r4, #0, #(\d)\b", function)]
    return locals_ + registers + max(alignments, default=0)

"""How much flash and stack an object file needs."""

import functools
import json
import re
from importlib import resources

import attrs

from qnn.codegen import llvm
from qnn.codegen.aot import elf, objects
from qnn.codegen.aot.bundle import Bundle

#: The sections that are loaded, as ELF, Mach-O, COFF and WebAssembly name them.
_LOADED = re.compile(r"[._]+(text|s?rodata|rdata|const|literal|eh_frame)|CODE|DATA")
#: An allowance for libgcc's arithmetic.
_LIBGCC_STACK = 128


@attrs.frozen
class Layer:
    """One kernel call. Code and constants that layers share count for the first of them."""

    name: str
    algorithm: str
    operations: int
    #: Known for ELF objects.
    code_bytes: int | None
    constant_bytes: int
    #: The tensors that the arena holds while it runs, and its scratch memory.
    arena_bytes: int


def object_bytes(code: bytes) -> int:
    return sum(size for name, size in llvm.sections(code) if _LOADED.match(name))


def routine_bytes(bundle: Bundle, code: bytes) -> int:
    """What a microcontroller's linker adds from libgcc: see scripts/measure_routines.py."""
    table = json.loads(resources.files(__package__).joinpath("routines.json").read_text())
    triple = bundle.machine.triple
    members: list[str] = next((table[key] for key in table if triple.startswith(key)), [])
    called = {name for name, symbol in elf.symbols(code).items() if not symbol.defined}
    return sum(int(size) for size, *users in map(str.split, members) if called.intersection(users))


def _callees(llvm_ir: str) -> dict[str, set[str]]:
    """For each function, those of the module that it calls or hands to another to call."""
    bodies = dict(re.findall(r"^define [^@]*@([\w.]+)(.*?)^}", llvm_ir, re.M | re.S))
    return {name: bodies.keys() & re.findall(r"@([\w.]+)", body) for name, body in bodies.items()}


def layers(bundle: Bundle, code: bytes) -> tuple[Layer, ...]:
    symbols, found = elf.symbols(code), []
    unclaimed = {name: symbol.size for name, symbol in symbols.items()}
    callees = _callees(bundle.program.llvm_ir)
    for step in bundle.program.steps:
        own = (step.function, *callees.get(step.function, ()))
        size = sum(unclaimed.pop(name, 0) for name in own) if symbols else None
        sizes = (size, step.constant_bytes, bundle.most(step.arena_bytes))
        found.append(Layer(step.name, step.algorithm, bundle.most(step.operations), *sizes))
    return tuple(found)


def stack_bytes(bundle: Bundle) -> int | None:
    """A bound on the stack of a call on a microcontroller, where it counts."""
    triple = bundle.machine.triple
    # The frames of RISC-V's vector code grow with the length of the CPU's vectors.
    if not triple.startswith(("thumb", "riscv32")) or "v" in bundle.machine.requires:
        return None
    module = objects.module(bundle)
    callees, assembly = _callees(module), llvm.assembly(module, bundle.machine)
    functions = re.findall(r"\.type\s+([\w.]+),.function(.*?)\.Lfunc_end", assembly, re.S)
    frame_of = _arm_frame if triple.startswith("thumb") else _riscv_frame
    frames = {name: frame_of(text) for name, text in functions}

    @functools.cache
    def depth(name: str) -> int:
        between = frames["dispatch"] if "dispatch" in callees[name] else 0
        return frames[name] + between + max(map(depth, callees[name]), default=0)

    return max(map(depth, callees)) + _LIBGCC_STACK


def _arm_frame(function: str) -> int:
    """From the unwind directives."""
    locals_ = sum(map(int, re.findall(r"\.pad\s+#(\d+)", function)))
    saved = re.findall(r"\.(v?)save\s+\{(.*)\}", function)
    registers = sum((8 if vector else 4) * len(names.split(",")) for vector, names in saved)
    # A function that aligns its frame can lose up to that many bytes.
    alignments = [2 ** int(bits) for bits in re.findall(r"bfc\s+r4, #0, #(\d)\b", function)]
    return locals_ + registers + max(alignments, default=0)


def _riscv_frame(function: str) -> int:
    """From the instructions that lower or align the stack pointer."""
    small = re.findall(r"(?:addi|andi)\s+sp, sp, -(\d+)", function)
    large = re.findall(
        r"lui\s+\w+, (\d+)\n(?:\s+addi\s+\w+, \w+, (-?\d+)\n)?\s+sub\s+sp,", function
    )
    return sum(map(int, small)) + sum(4096 * int(high) + int(low or 0) for high, low in large)

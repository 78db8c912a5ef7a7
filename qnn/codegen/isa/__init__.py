"""Instruction sets: the few operations that differ between targets."""

from qnn.codegen.isa.generic import DotStep, Isa
from qnn.codegen.isa.x86 import X86
from qnn.target import TARGETS, Target

__all__ = ["DotStep", "Isa", "isa_for"]

_BY_ARCHITECTURE: dict[str, type[Isa]] = {"x86_64": X86, "": Isa}


def isa_for(target: Target) -> Isa:
    isa = _BY_ARCHITECTURE[TARGETS[target.name].architecture](target)
    return isa.twin() if target.portable else isa

"""Instruction sets: the few operations that differ between targets."""

import functools

from qnn.codegen.target.arm import Arm
from qnn.codegen.target.generic import Isa, TowardZero
from qnn.codegen.target.steps import ChainStep, DotStep, Operands
from qnn.codegen.target.x86 import X86
from qnn.target import TARGETS, Target

__all__ = ["ChainStep", "DotStep", "Isa", "Operands", "TowardZero", "isa_for"]

_BY_ARCHITECTURE: dict[str, type[Isa]] = {"x86_64": X86, "aarch64": Arm, "": Isa}


@functools.cache
def isa_for(target: Target) -> Isa:
    isa = _BY_ARCHITECTURE[TARGETS[target.name].architecture](target)
    return isa.twin() if target.portable else isa

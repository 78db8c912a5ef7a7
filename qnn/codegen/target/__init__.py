"""Targets: the few operations that differ between CPUs, and the entries that name them."""

import functools

from qnn.codegen.target import aarch64, armv7, cortex_m, riscv, wasm, x86  # noqa: F401
from qnn.codegen.target.isa import Isa, TowardZero
from qnn.codegen.target.steps import ChainStep, DotStep, Operands
from qnn.target import Target

__all__ = ["ChainStep", "DotStep", "Isa", "Operands", "TowardZero", "isa_for"]


@functools.cache
def isa_for(target: Target) -> Isa:
    isa: Isa = target.isa(target)
    isa.finish()
    return isa.twin() if target.portable else isa

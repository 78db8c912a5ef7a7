"""LLVM: writing its IR, compiling that, and linking the result."""

from qnn.codegen.llvm.compiler import (
    VERSION,
    Compilation,
    Library,
    assembly,
    host_features,
    host_triple,
    object_code,
    sections,
)

__all__ = [
    "VERSION",
    "Compilation",
    "Library",
    "assembly",
    "host_features",
    "host_triple",
    "object_code",
    "sections",
]

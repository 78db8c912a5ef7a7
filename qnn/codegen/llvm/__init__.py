"""LLVM: writing its IR, compiling that, and linking the result."""

from qnn.codegen.llvm.compiler import (
    VERSION,
    Library,
    assembly,
    host_features,
    host_triple,
    object_code,
    object_files,
    sections,
)

__all__ = [
    "VERSION",
    "Library",
    "assembly",
    "host_features",
    "host_triple",
    "object_code",
    "object_files",
    "sections",
]

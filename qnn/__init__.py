"""A compiler for quantized neural networks: exact, fast and open."""

import importlib
from typing import TYPE_CHECKING

from qnn import dtypes, op, ptq, rewrite, transform
from qnn.api import cache
from qnn.api import engines as _engines
from qnn.api.building import build
from qnn.api.compilation import compile, targets
from qnn.api.interpretation import interpret
from qnn.api.loading import load
from qnn.api.model import Model
from qnn.api.saving import save
from qnn.codegen.target import DotStep, Isa
from qnn.errors import (
    GraphError,
    InputError,
    LimitError,
    ModelError,
    QnnError,
    TargetError,
    UnsupportedError,
)
from qnn.ir import Graph, Op, QType, State, Tensor, Value, broadcast, const, define_op, input
from qnn.op.builder import Builder
from qnn.op.external import external_kernel
from qnn.op.forms import quantized_form
from qnn.op.lowering import lowering
from qnn.op.prim.external import CFunction
from qnn.op.rounding import Rounding
from qnn.resources import limits
from qnn.rewrite import rule
from qnn.target import Target, define_target, find_target

if TYPE_CHECKING:
    from qnn import llm as llm
else:

    def __getattr__(name: str) -> object:
        """`qnn.llm` needs an extra, so it is imported when it is first used."""
        if name != "llm":
            raise AttributeError(f"module 'qnn' has no attribute {name!r}")
        return importlib.import_module("qnn.llm")


_engines.install()

__all__ = [
    "Builder",
    "DotStep",
    "Isa",
    "Target",
    "define_target",
    "find_target",
    "CFunction",
    "Graph",
    "GraphError",
    "InputError",
    "LimitError",
    "Model",
    "ModelError",
    "Op",
    "QType",
    "QnnError",
    "Rounding",
    "State",
    "TargetError",
    "Tensor",
    "UnsupportedError",
    "Value",
    "broadcast",
    "build",
    "cache",
    "compile",
    "const",
    "define_op",
    "dtypes",
    "external_kernel",
    "input",
    "interpret",
    "limits",
    "load",
    "lowering",
    "op",
    "ptq",
    "quantized_form",
    "rewrite",
    "rule",
    "save",
    "targets",
    "transform",
]

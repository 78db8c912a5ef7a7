"""A compiler for quantized neural networks: exact, fast and open."""

from qnn import dtypes, op, transform
from qnn.api.interpretation import interpret
from qnn.errors import (
    GraphError,
    InputError,
    ModelError,
    QnnError,
    TargetError,
    UnsupportedError,
)
from qnn.ir import Graph, Op, QType, Tensor, Value, broadcast, const, define_op, input
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.rounding import Rounding

__all__ = [
    "Builder",
    "Graph",
    "GraphError",
    "InputError",
    "ModelError",
    "Op",
    "QType",
    "QnnError",
    "Rounding",
    "TargetError",
    "Tensor",
    "UnsupportedError",
    "Value",
    "broadcast",
    "const",
    "define_op",
    "dtypes",
    "input",
    "interpret",
    "lowering",
    "op",
    "transform",
]

"""The intermediate representation: types, ops, graphs and the rewriter."""

from qnn.ir.dims import Dim, Shape, Size, broadcast
from qnn.ir.graph import Graph, State
from qnn.ir.node import Node, Op, Operand, Value, const, input, retype
from qnn.ir.registry import define_op
from qnn.ir.types import QType, Tensor

__all__ = [
    "Dim",
    "Graph",
    "Node",
    "Op",
    "Operand",
    "QType",
    "Shape",
    "Size",
    "State",
    "Tensor",
    "Value",
    "broadcast",
    "const",
    "define_op",
    "input",
    "retype",
]

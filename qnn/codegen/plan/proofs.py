"""What the ranges of its operands prove about a node, so that its code can do without guards."""

import enum

import numpy as np

from qnn import dtypes
from qnn.codegen.passes.ranges import Ranges
from qnn.dtypes import INT32
from qnn.ir import Node
from qnn.op import prim


class Proof(enum.Flag):
    NONE = 0
    #: A divisor is positive, a shift is by less than the width, a rounding product does not
    #: overflow, a float fits the integer that it is cast to, or an integer fits int32 on its way
    #: to a float.
    IN_RANGE = enum.auto()
    #: A rounding shift is by 1 or more, and not of the least integer.
    PLAIN_SHIFT = enum.auto()


def prove(node: Node, ranges: Ranges) -> Proof:
    proof = Proof.IN_RANGE if _in_range(node, ranges) else Proof.NONE
    if proof and isinstance(node.op, prim.ShrRound):
        x, count = node.inputs
        least, most = dtypes.int_range(x.dtype)
        if ranges[count].within(1, np.inf) and ranges[x].within(least + 1, most):
            proof |= Proof.PLAIN_SHIFT
    return proof


def _in_range(node: Node, ranges: Ranges) -> bool:
    x, y = node.inputs[0], node.inputs[-1]
    match node.op:
        case prim.Div() if x.dtype.kind != "f":
            return ranges[y].within(1, np.inf)
        case prim.Shl() | prim.Shr() | prim.ShrRound():
            return ranges[y].within(0, 8 * x.dtype.itemsize - 1)
        case prim.MulhRound():
            least, most = dtypes.int_range(x.dtype)
            return any(ranges[value].within(least + 1, most) for value in (x, y))
        case prim.Cast(dtype=dtype) if x.dtype.kind == "f" and dtype.kind in "iu":
            return ranges[x].fit(dtype)
        case prim.Cast(dtype=dtype) if x.dtype.kind != "f" and dtype.kind == "f":
            return x.dtype.itemsize < 4 or ranges[x].fit(INT32)
    return False

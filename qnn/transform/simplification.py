"""Exact clean-ups of a graph of primitives: constants, common subexpressions, no-ops."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from qnn import interpreter
from qnn.dtypes import Array
from qnn.errors import InputError
from qnn.ir import Node, Op, Value, broadcast, const, dims, retype
from qnn.ir.graph import sizes_used
from qnn.ir.ownership import adopt
from qnn.ir.rewrite import rebuild
from qnn.op import prim
from qnn.resources import limits
from qnn.rewrite import either, match, where
from qnn.rewrite.driver import Pass, Rewriter
from qnn.rewrite.outcome import Answer

#: Constants up to this size are compared by value.
_SMALL = 64
_NEGLIGIBLE_BYTES = 2**16
_COMMUTATIVE = (prim.Add, prim.Mul, prim.And, prim.Or, prim.Xor, prim.MulhRound)


def shared_const(data: Array) -> Value:
    """A constant that takes over `data` without a copy."""
    return const(adopt(np.asarray(data)))


def producer(value: Value, kind: type[Op] | tuple[type[Op], ...]) -> Node | None:
    """The node that makes `value`, if its op is of this kind."""
    return value.node if value.node is not None and isinstance(value.node.op, kind) else None


class _Simplifier(Rewriter):
    """Leaves no QType, repeated work or constant subgraph. The rules see what remains."""

    visits_all = True
    keeps_types = False

    def analyze(self) -> None:
        self.seen: dict[Hashable, tuple[Value, ...]] = {}
        self.constants: dict[Hashable, Value] = {}
        #: By how many bytes folding has outgrown the constants that it started from.
        self.growth = 0

    def step(self, node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...]:
        return super().step(node, tuple(map(self._plain, operands)))

    def visit(self, node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...]:
        op = node.op
        if isinstance(op, prim.Identity):
            if operands[0].node and not operands[0].name:
                operands[0].name = node.name  # which per-layer reports show
            return operands
        folded = _fold(node, operands)
        if folded is not None:
            self._count_growth(folded, operands)
            return (folded,)
        if isinstance(op, prim.Elementwise):
            operands = tuple(map(self._plain, _tidy_operands(op, operands)))
        elif isinstance(op, prim.Conv):
            operands = (operands[0], self._in_order(operands[1]), *operands[2:])
        key = (op, operands)
        if key not in self.seen:
            kept = _apply(node, operands)
            self.seen[key] = self.fire(node, operands, kept[0]) or kept
        return self.seen[key]

    def _count_growth(self, folded: Value, operands: tuple[Value, ...]) -> None:
        made, *read = (0 if v.data is None else v.data.nbytes for v in (folded, *operands))
        if made > sum(read) + _NEGLIGIBLE_BYTES:
            self.growth += made - sum(read)
            limits.check(
                "arena_bytes", self.growth, "the data that the model's constants expand to"
            )

    def _in_order(self, w: Value) -> Value:
        """Integer weights are read many times over, which is slow if they are a transposed view."""
        if w.data is None or w.dtype.kind == "f" or w.data.flags.c_contiguous:
            return w
        if (w, "ordered") not in self.constants:
            self.constants[w, "ordered"] = shared_const(w.data.copy()).named(w.name)
        return self.constants[w, "ordered"]

    def _plain(self, value: Value) -> Value:
        """The value without a QType. Equal small constants become one value."""
        data = value.data
        if data is None and value.qtype is None:
            return value
        small = data is not None and data.size <= _SMALL
        key = (data.dtype, data.shape, data.tobytes()) if small and data is not None else value
        if key not in self.constants:
            self.constants[key] = value if value.qtype is None else retype(value, None)
        return self.constants[key]


def _apply(node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...]:
    has_qtype = any(value.qtype for value in node.outputs)
    return node.op.apply(*operands) if has_qtype else rebuild(node, operands)


def _fold(node: Node, operands: tuple[Value, ...]) -> Value | None:
    result = node.outputs[0]
    if isinstance(node.op, prim.Call) or len(node.outputs) > 1 or node.op.defines:
        return None
    if not dims.is_static(result.shape):
        return None
    if operands and operands[0].data is None and not any(0 in v.shape for v in (*operands, result)):
        return None  # as for most nodes
    if 0 in result.shape:
        return const(np.zeros(dims.static(result.shape), result.dtype))
    arrays = [
        np.zeros(dims.static(v.shape), v.dtype) if 0 in v.shape else v.data
        for v in operands
        if dims.is_static(v.shape)
    ]
    known = [array for array in arrays if array is not None]
    if len(known) == len(operands) and not sizes_used(node):
        try:
            return shared_const(interpreter.evaluate(node, known)[0])
        except InputError:
            return None  # It is an error only if a call comes to it.
    if isinstance(node.op, prim.Conv | prim.MatMul) and any(0 in v.shape for v in operands):
        return const(np.zeros(dims.static(result.shape), result.dtype))
    return None


def _tidy_operands(op: Op, operands: tuple[Value, ...]) -> tuple[Value, ...]:
    """Put a constant on the right, and shrink one whose entries are all alike."""
    if isinstance(op, prim.Lut) or len(operands) == 1:
        return operands
    integer_extreme = isinstance(op, prim.Min | prim.Max) and operands[0].dtype.kind != "f"
    if (integer_extreme or isinstance(op, _COMMUTATIVE)) and operands[0].data is not None:
        operands = operands[::-1]
    if not any(value.data is not None and value.shape for value in operands):
        return operands
    shape = broadcast(*(value.shape for value in operands))
    if broadcast(*(value.shape for value in operands if value.data is None)) != shape:
        return operands
    return tuple(value if value.data is None else _shrunk(value, value.data) for value in operands)


def _shrunk(value: Value, data: Array) -> Value:
    if data.ndim == 0:
        return value
    bits = data.view(f"u{data.itemsize}")
    if (bits == bits.flat[0]).all():
        return const(data.flat[0])
    leading = next(axis for axis, size in enumerate(data.shape) if size != 1)
    return shared_const(data.reshape(data.shape[leading:])) if leading else value


SIMPLIFY = Pass("simplify", _Simplifier)


@SIMPLIFY.rule(match(prim.Reshape, match(prim.Reshape, "x")))
def merge_reshapes(b: Rewriter, op: prim.Reshape, x: Value) -> Answer:
    shape = b.node.outputs[0].shape
    return x if x.shape == shape else prim.Reshape(shape)(x)


@SIMPLIFY.rule(match(prim.Transpose, match(prim.Transpose, "x", name="first")))
def merge_transposes(b: Rewriter, op: prim.Transpose, x: Value, first: Any) -> Answer:
    axes = tuple(first.node.op.axes[axis] for axis in op.axes)
    return x if list(axes) == sorted(axes) else prim.Transpose(axes)(x)


def _is_idle(result: Value) -> bool:
    """Whether a move or a conversion gives its first operand back."""
    assert result.node is not None
    op, x = result.node.op, result.node.inputs[0]
    if isinstance(op, prim.Transpose):
        return list(op.axes) == sorted(op.axes)
    in_order = not isinstance(op, prim.Slice) or set(op.steps) <= {1}
    return in_order and (x.shape, x.dtype) == (result.shape, result.dtype)


_MOVES = (prim.Reshape, prim.Transpose, prim.Slice, prim.Broadcast, prim.Pad, prim.Concat)


@SIMPLIFY.rule(where(match((*_MOVES, prim.Cast, prim.Bitcast), "x", "*rest"), _is_idle))
def drop_idle_op(b: Rewriter, op: Op, x: Value) -> Answer:
    return x


_LIKE_ADD = (prim.Add, prim.Sub, prim.Or, prim.Xor, prim.Shl, prim.Shr, prim.ShrRound)


@SIMPLIFY.rule(either(match(_LIKE_ADD, "x", 0), match((prim.Mul, prim.Div), "x", 1)))
def drop_neutral_operand(b: Rewriter, op: Op, x: Value) -> Answer:
    if x.dtype.kind == "f" and isinstance(op, _LIKE_ADD):
        return b.decline("adding 0.0 turns -0.0 into 0.0")
    return x if x.shape == b.node.outputs[0].shape else b.decline("the constant changes the shape")


_FUSABLE = match(
    (prim.Elementwise, prim.Conv, prim.MatMul, prim.BlockedMatMul), "*operands", name="source"
)
_RESHAPED = match(prim.Reshape, _FUSABLE, name="x")


@SIMPLIFY.rule(match(prim.Elementwise, _RESHAPED, "*rest", any_order=True, name="result"))
def compute_before_reshape(b: Rewriter, op: Op, source: Value, x: Value, result: Any) -> Answer:
    """Run an elementwise op before a reshape, so that it can fuse with what came earlier."""
    constants = [value for value in result.node.inputs if value.data is not None]
    if isinstance(op, prim.Lut) or source.dtype.itemsize < 4:
        return b.decline("fusion would cut here anyway")
    if len(result.node.inputs) - len(constants) > 1:
        return b.decline("another operand is no constant")
    if any(len(b.users[value]) > 1 for value in b.node.inputs if value.data is None):
        return b.decline("the reshape has other users")
    same_rows = source.shape[-1:] == x.shape[-1:]
    if x.shape != result.shape or any(value.rank > same_rows for value in constants):
        return b.decline("a constant varies along an axis that is reshaped")
    return prim.Reshape(x.shape)(op(*(source if v is x else v for v in result.node.inputs)))

"""Exact clean-ups of a graph of primitives: constants, common subexpressions, no-ops."""

from collections.abc import Hashable

import attrs
import numpy as np

from qnn import interpreter
from qnn.dtypes import Array
from qnn.ir import Graph, Node, Op, Value, broadcast, const, dims, retype
from qnn.ir.rewrite import rebuild, rewrite
from qnn.op import prim
from qnn.resources import limits

#: Constants up to this size are compared by value.
_SMALL = 64
_NEGLIGIBLE_BYTES = 2**16
_NEUTRAL_ON_THE_RIGHT: dict[type[Op], int] = {
    prim.Add: 0,
    prim.Sub: 0,
    prim.Or: 0,
    prim.Xor: 0,
    prim.Shl: 0,
    prim.Shr: 0,
    prim.ShrRound: 0,
    prim.Mul: 1,
    prim.Div: 1,
}
_COMMUTATIVE = (prim.Add, prim.Mul, prim.And, prim.Or, prim.Xor, prim.MulhRound)


def simplify(graph: Graph) -> Graph:
    """Return an equal graph without QTypes inside, repeated work or constant subgraphs."""
    return rewrite(graph, _Simplifier(graph.users()).visit)


def shared_const(data: Array) -> Value:
    """A constant that takes over `data` without a copy."""
    view = np.asarray(data).view()
    view.flags.writeable = False
    return const(view)


def producer(value: Value, kind: type[Op] | tuple[type[Op], ...]) -> Node | None:
    """The node that makes `value`, if its op is of this kind."""
    return value.node if value.node is not None and isinstance(value.node.op, kind) else None


@attrs.define
class _Simplifier:
    users: dict[Value, list[Node]]
    seen: dict[Hashable, tuple[Value, ...]] = attrs.Factory(dict)
    constants: dict[Hashable, Value] = attrs.Factory(dict)
    #: By how many bytes folding has outgrown the constants that it started from.
    growth: int = 0

    def visit(self, node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...]:
        op = node.op
        operands = tuple(map(self._plain, operands))
        if isinstance(op, prim.Identity):
            if operands[0].node and not operands[0].name:
                operands[0].name = node.name  # which per-layer reports show
            return operands
        if isinstance(op, prim.Scan):
            return attrs.evolve(op, body=simplify(op.body)).apply(*operands)
        folded = _fold(node, operands)
        if folded is not None:
            self._count_growth(folded, operands)
            return (folded,)
        if isinstance(op, prim.Elementwise):
            operands = tuple(map(self._plain, _tidy_operands(op, operands)))
        key = (op, operands)
        if key not in self.seen:
            shortcut = _shortcut(node, operands) or self._before_reshape(node, operands)
            self.seen[key] = (shortcut,) if shortcut else _apply(node, operands)
        return self.seen[key]

    def _count_growth(self, folded: Value, operands: tuple[Value, ...]) -> None:
        made, *read = (0 if v.data is None else v.data.nbytes for v in (folded, *operands))
        if made > sum(read) + _NEGLIGIBLE_BYTES:
            self.growth += made - sum(read)
            limits.check(
                "arena_bytes", self.growth, "the data that the model's constants expand to"
            )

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

    def _before_reshape(self, node: Node, operands: tuple[Value, ...]) -> Value | None:
        """Run an elementwise op before a reshape, so that it can fuse with what came earlier."""
        if not isinstance(node.op, prim.Elementwise) or isinstance(node.op, prim.Lut):
            return None
        variable = [value for value in operands if value.data is None]
        reshape = producer(variable[0], prim.Reshape) if len(variable) == 1 else None
        if reshape is None or any(len(self.users[v]) > 1 for v in node.inputs if v.data is None):
            return None
        source, shape = reshape.inputs[0], node.outputs[0].shape
        fusable = producer(source, (prim.Elementwise, prim.Conv, prim.MatMul))
        if not fusable or source.dtype.itemsize < 4 or variable[0].shape != shape:
            return None
        same_rows = source.shape[-1:] == shape[-1:]
        if any(value.rank > same_rows for value in operands if value.data is not None):
            return None
        return prim.Reshape(shape)(node.op(*(source if v.data is None else v for v in operands)))


def _apply(node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...]:
    has_qtype = any(value.qtype for value in node.outputs)
    return node.op.apply(*operands) if has_qtype else rebuild(node, operands)


def _fold(node: Node, operands: tuple[Value, ...]) -> Value | None:
    result = node.outputs[0]
    if not dims.is_static((*result.shape, *getattr(node.op, "sizes", ()))):
        return None
    if 0 in result.shape:
        return const(np.zeros(dims.static(result.shape), result.dtype))
    arrays = [
        np.zeros(dims.static(v.shape), v.dtype) if 0 in v.shape else v.data
        for v in operands
        if dims.is_static(v.shape)
    ]
    known = [array for array in arrays if array is not None]
    if len(known) == len(operands):
        return shared_const(interpreter.evaluate(node, known)[0])
    if isinstance(node.op, prim.Conv | prim.MatMul) and any(0 in v.shape for v in operands):
        return const(np.zeros(dims.static(result.shape), result.dtype))
    return None


def _tidy_operands(op: Op, operands: tuple[Value, ...]) -> tuple[Value, ...]:
    """Put a constant on the right, and shrink one whose entries are all alike."""
    if isinstance(op, prim.Lut):
        return operands
    integer_extreme = isinstance(op, prim.Min | prim.Max) and operands[0].dtype.kind != "f"
    if (integer_extreme or isinstance(op, _COMMUTATIVE)) and operands[0].data is not None:
        operands = operands[::-1]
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


def _shortcut(node: Node, operands: tuple[Value, ...]) -> Value | None:
    op, result = node.op, node.outputs[0]
    x = operands[0] if operands else result
    unchanged = x is not result and (x.shape, x.dtype) == (result.shape, result.dtype)
    if isinstance(op, prim.Reshape):
        earlier = producer(x, prim.Reshape)
        source = earlier.inputs[0] if earlier else x
        return source if source.shape == result.shape else prim.Reshape(result.shape)(source)
    if isinstance(op, prim.Transpose):
        axes = op.axes
        if x.node is not None and isinstance(first := x.node.op, prim.Transpose):
            x, axes = x.node.inputs[0], tuple(first.axes[axis] for axis in axes)
        return x if list(axes) == sorted(axes) else prim.Transpose(axes)(x)
    if not unchanged:
        return None
    if isinstance(op, prim.Slice):
        return x if set(op.steps) <= {1} else None
    if isinstance(op, prim.Cast | prim.Bitcast | prim.Broadcast | prim.Pad | prim.Concat):
        return x
    neutral = _NEUTRAL_ON_THE_RIGHT.get(type(op))
    if neutral is None or operands[1].data is None or operands[1].rank:
        return None
    # Adding 0.0 is no identity: it turns -0.0 into 0.0.
    return x if operands[1].data == neutral and (neutral or x.dtype.kind != "f") else None

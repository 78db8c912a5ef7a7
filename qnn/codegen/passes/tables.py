"""Replaces long computations on one or two narrow tensors, after trying every input.

One tensor becomes a table. Two, as in TFLite's add with its three fixed-point products, become
one affine form if that gives the same result for all 65,536 pairs. A very long computation on
one 16-bit tensor, such as a fixed-point sigmoid, becomes a table too.
"""

import numpy as np

from qnn import dtypes, interpreter
from qnn.codegen.passes.ops import DotPair
from qnn.dtypes import INT16, INT32, Array, DType
from qnn.ir import Graph, Node, Value, const
from qnn.ir.graph import nodes_behind
from qnn.ir.rewrite import rebuild, rewrite
from qnn.op import prim
from qnn.op.builder import Builder

_b = Builder()

#: Rough instruction counts; any other op counts one. A table is worth about `_TABLE_COST`.
_COSTS: dict[type, int] = {prim.MulhRound: 8, prim.ShrRound: 4, prim.Div: 8, prim.Lut: 10}
_TABLE_COST = 16
#: A table of 65,536 entries also costs cache, so it must save much more.
_WIDE_TABLE_COST = 100
_MAX_NODES = 400
_LOW_BITS = 15


def _is_byte(value: Value) -> bool:
    return value.dtype.itemsize == 1 and value.dtype.kind != "b"


def tabulate(graph: Graph, small: bool) -> Graph:
    """A `small` target is a microcontroller, where any float between integers is worth a table."""
    users = graph.users()
    results = set(graph.results)
    #: The new values that more than one consumer may need, and so are worth stopping at.
    shared: set[Value] = set()

    def rule(node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...] | None:
        old = node.outputs[0]
        if not isinstance(node.op, prim.Elementwise) or old.dtype.kind == "b":
            return None
        continues = all(isinstance(user.op, prim.Elementwise) for user in users[old])
        if not _is_byte(old) and continues and old not in results:
            return None
        (value,) = rebuild(node, operands)
        value = _replacement(value, shared, small) or value
        if len(users[old]) > 1 or old in results:
            shared.add(value)
        return (value,)

    return rewrite(graph, rule)


def tabulate_words(graph: Graph) -> Graph:
    #: For a value that one 16-bit tensor alone decides, the earliest such tensor.
    origins: dict[Value, Value] = {}

    def origin(value: Value) -> Value | None:
        is_word = value.dtype.itemsize == 2 and value.dtype.kind != "f" and value.data is None
        return origins.get(value, value if is_word else None)

    for node in filter(_is_uniform, graph.nodes):
        found = {origin(value) for value in node.inputs if value.data is None}
        if len(found) == 1 and (source := found.pop()) is not None:
            origins[node.outputs[0]] = source
    users, results = graph.users(), set(graph.results)
    tables: dict[tuple[DType, bytes], Value] = {}
    #: What each origin has become.
    renewed: dict[Value, Value] = {}

    def rule(node: Node, operands: tuple[Value, ...]) -> Value | None:
        root = node.outputs[0]
        if root not in origins:
            return None
        renewed.update(zip(node.inputs, operands, strict=True))
        source = origins[root]
        continues = all(origins.get(user.outputs[0]) is source for user in users[root])
        if (continues and root not in results) or root.dtype.kind not in "iu":
            return None
        nodes = nodes_behind([root], source.serial)
        nodes = [each for each in nodes if origins.get(each.outputs[0]) is source]
        if _cost(nodes) <= _WIDE_TABLE_COST or len(nodes) > _MAX_NODES:
            return None
        table = _every_result(root, [source], nodes)
        table = table.astype(INT16) if (table == table.astype(INT16)).all() else table
        shared = tables.setdefault((table.dtype, table.tobytes()), const(table))
        return _b.cast(_b.lut(_code(renewed[source]), shared), root.dtype)

    return rewrite(graph, rule) if origins else graph


def _cost(nodes: list[Node]) -> int:
    return sum(_COSTS.get(type(node.op), 1) for node in nodes)


def _replacement(root: Value, shared: set[Value], small: bool) -> Value | None:
    # Through earlier 8-bit steps first, so that a chain becomes one table.
    for stop_at_bytes in (False, True):
        sources, nodes = _cone(root, shared, stop_at_bytes)
        has_floats = any(node.outputs[0].dtype.kind == "f" for node in nodes)
        if _cost(nodes) <= _TABLE_COST and not (small and has_floats and _is_byte(root)):
            continue
        if len(sources) == 1 and sources[0].shape == root.shape:
            return _b.lut(_code(sources[0]), _every_result(root, sources, nodes))
        if len(sources) == 2 and stop_at_bytes and _is_byte(root):
            return _affine(root, sources, nodes, by_rows=small)
    return None


def _is_uniform(node: Node | None) -> bool:
    """Whether the node does the same to every element."""
    if node is None or not isinstance(node.op, prim.Elementwise):
        return False
    if isinstance(node.op, prim.Lut):
        return node.inputs[1].data is not None
    return all(value.data is None or value.rank == 0 for value in node.inputs)


def _cone(root: Value, shared: set[Value], stop_at_bytes: bool) -> tuple[list[Value], list[Node]]:
    """The 8-bit values that alone decide `root`, and the nodes between; empty if none do."""
    sources: dict[Value, None] = {}
    nodes: set[Node] = set()
    pending = [root]
    while pending and len(nodes) < _MAX_NODES:
        value = pending.pop()
        node = value.node
        if value.data is not None or node in nodes:
            continue
        if value is not root and _is_byte(value):
            inner = stop_at_bytes or value in shared or not _cone(value, shared, True)[0]
            if inner:
                sources[value] = None
                continue
        if node is None or not _is_uniform(node):
            return [], []
        nodes.add(node)
        pending.extend(node.inputs)
    if pending:
        return [], []
    return list(sources), sorted(nodes, key=lambda node: node.serial)


def _code(x: Value) -> Value:
    """The value's place, from 0, in its dtype."""
    return _b.cast(x, INT32) - dtypes.qmin(x.dtype)


def _every_result(root: Value, sources: list[Value], nodes: list[Node]) -> Array:
    """`root` for every combination of the sources, with one axis for each."""
    arrays: dict[Value, Array] = {}
    for axis, source in enumerate(sources):
        low, high = dtypes.int_range(source.dtype)
        every = np.arange(low, high + 1).astype(source.dtype)
        arrays[source] = every.reshape(-1, *[1] * (len(sources) - 1 - axis))
    for node in nodes:
        operands = [arrays[value] if value.data is None else value.data for value in node.inputs]
        arrays[node.outputs[0]] = interpreter.evaluate(node, operands)[0]
    return arrays[root]


def _slopes(root: Value, sources: list[Value], nodes: list[Node]) -> Array | None:
    """How `root` grows with each source if rounding and clamping are ignored."""
    slopes: dict[Value, Array] = dict(zip(sources, np.eye(2), strict=True))
    for node in nodes:
        op, operands = node.op, node.inputs
        if isinstance(op, prim.Min | prim.Max) and operands[0].data is not None:
            operands = operands[::-1]
        x, y = slopes.get(operands[0]), operands[:2][-1]
        if x is None:
            return None
        if isinstance(op, prim.Add | prim.Sub):
            slope = x + slopes.get(y, 0) * (1 if isinstance(op, prim.Add) else -1)
        elif isinstance(op, prim.Cast | prim.Round | prim.Min | prim.Max):
            slope = x
        elif y.data is None:
            return None
        elif isinstance(op, prim.Fma):
            slope = x * float(y.data) + slopes.get(operands[2], 0)
        elif isinstance(op, prim.Mul | prim.MulhRound):
            point = 8 * y.dtype.itemsize - 1 if isinstance(op, prim.MulhRound) else 0
            slope = x * float(y.data) / 2.0**point
        elif isinstance(op, prim.Shl | prim.Shr | prim.ShrRound) and 0 <= y.data < 64:
            slope = x * 2.0 ** (int(y.data) * (1 if isinstance(op, prim.Shl) else -1))
        else:
            return None
        slopes[node.outputs[0]] = slope
    return slopes[root]


def _affine(root: Value, sources: list[Value], nodes: list[Node], by_rows: bool) -> Value | None:
    """clamp((a * A + b * B + C) >> shift) with 30-bit A and B, if some C is exact everywhere.

    Failing that, `by_rows` allows a table of one C for each b.
    """
    slopes = _slopes(root, sources, nodes)
    if slopes is None or not 2.0**-8 < np.abs(slopes).max() < 2.0**13:
        return None
    shift = 14 - int(np.floor(np.log2(np.abs(slopes).max() * 1.001)))
    unit = 1 << (shift + _LOW_BITS)
    factors = np.rint(slopes * unit).astype(np.int64)
    wanted = _every_result(root, sources, nodes).astype(np.int64)
    low, high = int(wanted.min()), int(wanted.max())
    if low == high:
        return None
    codes = np.arange(256)
    needed = wanted * unit - (codes[:, None] * factors[0] + codes * factors[1])
    least = needed.max(0, where=wanted > low, initial=-(2**62))
    most = needed.min(0, where=wanted < high, initial=2**62) + unit - 1
    offset = int(least.max())
    nudges = np.clip(offset, least, most) - offset
    if (least > most).any() or np.abs(nudges).max() >= (2**30 if by_rows else 1):
        return None
    if abs(offset) >= 2 ** (30 + _LOW_BITS):
        return None

    def packed(pair: Array) -> Value:
        return const(pair.astype("<i2").view("<i4")[0])

    both = _code(sources[0]) | (_code(sources[1]) << 16)
    mask = (1 << _LOW_BITS) - 1
    start = const(offset & mask, INT32)
    if nudges.any():
        start = _b.lut(_code(sources[1]), const(nudges + (offset & mask), INT32))
    fine = DotPair()(start, both, packed(factors & mask)) >> _LOW_BITS
    total = DotPair()(fine, both, packed(factors >> _LOW_BITS)) + (offset >> _LOW_BITS)
    return _b.cast(_b.clamp(total >> shift, low, high), root.dtype)

"""Groups primitives into kernels. A group stores only one value, its root.

Going backwards, a node joins its consumers' group if they are all in one. A group holds
elementwise ops, gathers and pooling, and with them either one conv or matmul, or any number of
reductions along its last axis.
"""

import math

import attrs

from qnn.codegen.passes.ops import Flip
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import MAX_SHUFFLED_STRIDE
from qnn.ir import Graph, Node, Shape, Value
from qnn.op import prim

_PRODUCTS = (prim.Conv, prim.MatMul, prim.BlockedMatMul)
FUSABLE = (prim.Elementwise, prim.Gather, prim.Reduce, prim.ReduceWindow, *_PRODUCTS)
#: The most cheap steps that are repeated in several groups, to spare storing a wider tensor.
_MAX_REPEATED = 4
#: Keeps a kernel's compile time, and the depth of any recursion over it, bounded.
_MAX_NODES = 160
_MANY_ROWS = 16


@attrs.define(eq=False)
class Group:
    root: Value
    #: What the kernel iterates over. With row reductions, the root may have a last axis of 1.
    shape: Shape
    nodes: list[Node] = attrs.Factory(list)
    anchor: Node | None = None
    reduces_rows: bool = False


def is_row_reduction(node: Node) -> bool:
    if not isinstance(node.op, prim.Reduce) or node.op.axes != (node.inputs[0].rank - 1,):
        return False
    # Many short rows are better side by side in the lanes, as pooling is.
    *rows, length = map(typical, node.inputs[0].shape)
    return length > MAX_SHUFFLED_STRIDE or math.prod(rows) < _MANY_ROWS


def fuse(graph: Graph) -> dict[Value, Group]:
    """Return the groups by their roots."""
    users = graph.users()
    stored = set(graph.results)
    groups = _group(graph, users, stored)
    # A product that was left alone would store 32-bit sums. Let it take its own rescale along.
    alone = [group.root for group in groups.values() if group.nodes == [group.anchor]]
    cuts = {_narrowest_after(value, users, stored) for value in alone} - set(alone)
    return _group(graph, users, stored | cuts) if cuts else groups


def _reads_in_registers(user: Node, value: Value) -> bool:
    if isinstance(user.op, prim.Lut):
        return value is not user.inputs[1]
    return isinstance(user.op, prim.Elementwise) or is_row_reduction(user)


def _group(graph: Graph, users: dict[Value, list[Node]], stored: set[Value]) -> dict[Value, Group]:
    groups: dict[Value, Group] = {}
    memberships: dict[Node, list[Group]] = {}
    for node in reversed(graph.nodes):
        if not isinstance(node.op, FUSABLE):
            continue
        value = node.outputs[0]
        joined: list[Group] = []
        if value not in stored and all(_reads_in_registers(user, value) for user in users[value]):
            joined = list(
                dict.fromkeys(group for user in users[value] for group in memberships[user])
            )
        welcome = all(_may_join(node, group) for group in joined)
        if not joined or not welcome or (len(joined) > 1 and not _is_cheap_widening(value)):
            shape = node.inputs[0].shape if is_row_reduction(node) else value.shape
            joined = [groups.setdefault(value, Group(value, shape))]
        memberships[node] = joined
        for group in joined:
            group.nodes.append(node)
            if isinstance(node.op, _PRODUCTS):
                group.anchor = node
            elif is_row_reduction(node):
                group.reduces_rows, group.shape = True, node.inputs[0].shape
    for group in groups.values():
        group.nodes.reverse()
    return groups


def _may_join(node: Node, group: Group) -> bool:
    shape = node.outputs[0].shape
    if len(group.nodes) >= _MAX_NODES:
        return False
    if isinstance(node.op, _PRODUCTS):
        return shape == group.shape and group.anchor is None and not group.reduces_rows
    if is_row_reduction(node):
        if group.anchor is not None:
            return False
        rows_so_far = shape == group.shape and not group.reduces_rows
        only_elementwise = all(isinstance(each.op, prim.Elementwise) for each in group.nodes)
        return node.inputs[0].shape == group.shape or (rows_so_far and only_elementwise)
    if shape == group.shape:
        return True
    per_row = group.anchor is None and shape == (*group.shape[:-1], 1)
    return per_row and isinstance(node.op, prim.Elementwise) and _follows_row_reduction(node)


def _follows_row_reduction(node: Node) -> bool:
    shape, pending, seen = node.outputs[0].shape, [node], {node}
    while pending and len(seen) < _MAX_NODES:
        for value in pending.pop().inputs:
            earlier = value.node
            if earlier is None or earlier in seen or value.shape != shape:
                continue
            if is_row_reduction(earlier):
                return True
            if isinstance(earlier.op, prim.Elementwise):
                seen.add(earlier)
                pending.append(earlier)
    return False


def _is_cheap_widening(value: Value) -> bool:
    source = value
    for _ in range(_MAX_REPEATED):
        node = source.node
        if node is None or not isinstance(
            node.op, prim.Cast | prim.Add | prim.Sub | prim.Mul | Flip
        ):
            return False
        if any(operand.data is None for operand in node.inputs[1:]):
            return False
        source = node.inputs[0]
        if source.dtype.itemsize < value.dtype.itemsize or isinstance(node.op, Flip):
            return True
    return False


def _narrowest_after(value: Value, users: dict[Value, list[Node]], stored: set[Value]) -> Value:
    """The last of the narrowest values on the chain that only `value` and constants feed."""
    best = value
    while value not in stored and len(users[value]) == 1:
        (user,) = users[value]
        others = [operand for operand in user.inputs if operand is not value]
        if not isinstance(user.op, prim.Elementwise) or any(v.data is None for v in others):
            break
        if user.outputs[0].shape != value.shape:
            break
        value = user.outputs[0]
        if value.dtype.itemsize <= best.dtype.itemsize and value.dtype.kind != "b":
            best = value
    return best

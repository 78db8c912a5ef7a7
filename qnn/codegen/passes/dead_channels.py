"""Drops the channels that no integer product reads, and the filters that compute them.

Training leaves many in a small network: every weight that meets them is zero. Values that
channelwise ops link form a *family*, which keeps or drops a channel as one. It may as well put its
channels in any order, and takes one that suits the target's dot step.
"""

from collections.abc import Sequence

import attrs
import numpy as np

from qnn.codegen.passes.channel_order import matched_order
from qnn.codegen.target import Isa
from qnn.dtypes import INT32, Array
from qnn.ir import Graph, Node, Value, const, dims
from qnn.ir.rewrite import rewrite
from qnn.op import prim

#: Channels are kept in multiples of this, or of the target's lanes, so that no vector is ragged.
_LEAST_MULTIPLE = 8


@attrs.define(eq=False)
class _Family:
    members: list[Value]
    #: The products that take a member as their x.
    readers: list[Node] = attrs.Factory(list)
    #: Whether anything else makes or reads a member.
    is_fixed: bool = False
    #: None stands for all.
    kept: Array | None = None


def drop_dead_channels(graph: Graph, isa: Isa) -> Graph:
    families = _families(graph)
    # Later families come first: a filter that is dropped reads nothing.
    for family in dict.fromkeys(reversed(families.values())):
        if family.readers and not family.is_fixed:
            reads = [
                _channels_read(node, families[node.outputs[0]].kept) for node in family.readers
            ]
            family.kept = _rounded_up(np.any(reads, 0), max(isa.lanes, _LEAST_MULTIPLE))
            if isa.saturating_step is not None:
                family.kept = _reordered(family, families)
    if all(family.kept is None for family in families.values()):
        return graph

    def rule(node: Node, operands: tuple[Value, ...]) -> Value | None:
        op, kept = node.op, families[node.outputs[0]].kept
        if _is_dense(node):
            read = families[node.inputs[0]].kept if node.inputs[0] in families else None
            if kept is None and read is None:
                return None
            x, w, x_zero, w_zero = operands
            filters, terms = _axes(node)
            w = _taken(_taken(w, kept, filters), read, terms)
            return op(x, w, x_zero, _taken(w_zero, kept, -1))
        if kept is None:
            return None
        if isinstance(op, prim.Conv):
            x, w, x_zero, w_zero = operands
            depthwise = attrs.evolve(op, groups=len(kept))
            return depthwise(x, _taken(w, kept, 0), x_zero, _taken(w_zero, kept, -1))
        count = len(_channelwise(node))
        return op(*(_taken(each, kept, -1) for each in operands[:count]), *operands[count:])

    return rewrite(graph, rule)


def _families(graph: Graph) -> dict[Value, _Family]:
    """Of every value that is no constant, in the order of their nodes."""
    families = {value: _Family([value], is_fixed=True) for value in graph.sources}
    for node in graph.nodes:
        channelwise, is_dense = _channelwise(node), _is_dense(node)
        for value in node.outputs:
            families[value] = _Family([value], is_fixed=not (is_dense or channelwise))
        for index, value in enumerate(node.inputs):
            if value not in families:
                continue
            if is_dense and index == 0:
                families[value].readers.append(node)
            elif index < len(channelwise) and value.shape[-1:] == node.outputs[0].shape[-1:]:
                _merge(families, value, node.outputs[0])
            else:
                families[value].is_fixed = True
    for value in (*graph.results, *graph.definitions):
        if value in families:
            families[value].is_fixed = True
    return families


def _merge(families: dict[Value, _Family], *pair: Value) -> None:
    small, large = sorted((families[value] for value in pair), key=lambda each: len(each.members))
    if small is not large:
        large.members += small.members
        large.readers += small.readers
        large.is_fixed |= small.is_fixed
        families.update(dict.fromkeys(small.members, large))


def _has_known_filters(node: Node) -> bool:
    if not isinstance(node.op, prim.Conv | prim.MatMul) or node.op.dtype.kind == "f":
        return False
    x, w, x_zero, w_zero = node.inputs
    known = w.data is not None and w_zero.data is not None and x.data is None
    return known and 0 not in w.shape and dims.product(x_zero.shape) == 1


def _is_dense(node: Node) -> bool:
    if not _has_known_filters(node):
        return False
    return node.op.groups == 1 if isinstance(node.op, prim.Conv) else node.inputs[1].rank == 2


def _axes(node: Node) -> tuple[int, int]:
    """Where a dense product's weights have their filters, and the channels of x."""
    return (0, 3) if isinstance(node.op, prim.Conv) else (1, 0)


def _channelwise(node: Node) -> Sequence[Value]:
    """The leading operands of which each channel of the result reads only its own."""
    op, operands = node.op, node.inputs
    if len(node.outputs) != 1 or not node.outputs[0].rank or node.outputs[0].qtype:
        return ()
    if isinstance(op, prim.Elementwise) and not isinstance(op, prim.Lut):
        return operands
    if isinstance(op, prim.Conv):
        is_own = _has_known_filters(node) and 1 < op.groups == operands[1].shape[0]
        is_own = is_own and operands[1].shape[3] == 1
    elif isinstance(op, prim.Reduce):
        is_own = operands[0].rank - 1 not in (axis % operands[0].rank for axis in op.axes)
    elif isinstance(op, prim.Pad):
        is_own = op.widths[-1] == (0, 0)
    else:
        is_own = isinstance(op, prim.Lut | prim.ReduceWindow)
    return operands[:1] if is_own else ()


def _channels_read(node: Node, filters: Array | None) -> Array:
    w, zero = node.inputs[1].data, node.inputs[3].data
    assert w is not None and zero is not None
    rows = w.T if w.ndim == 2 else w
    zeros = np.broadcast_to(zero.reshape(-1), len(rows)).reshape(-1, *[1] * (w.ndim - 1))
    filters = np.arange(len(rows)) if filters is None else filters
    for some in filters[:8], filters:  # a few filters mostly read all
        read = (rows[some] != zeros[some]).reshape(-1, rows.shape[-1]).any(0)
        if read.all():
            break
    return np.asarray(read)


def _reordered(family: _Family, families: dict[Value, _Family]) -> Array | None:
    parts = []
    for node in family.readers:
        x, w, _, zero = node.inputs
        assert w.data is not None and zero.data is not None
        # Wider filters mostly run as Winograd's, and with one pixel the time goes to loading.
        is_pointwise = w.rank == 2 or w.shape[1:3] == (1, 1)
        if not is_pointwise or x.dtype.itemsize > 1 or x.shape[-1] == dims.product(x.shape):
            return family.kept
        rows = w.data if w.rank == 2 else w.data[:, 0, 0].T
        rows, kept = rows.astype(INT32) - zero.data.reshape(-1), families[node.outputs[0]].kept
        parts.append(rows if kept is None else rows[:, kept])
    weights = np.concatenate(parts, 1)
    channels = np.arange(len(weights)) if family.kept is None else family.kept
    order = matched_order(weights[channels])
    return family.kept if order is None else channels[order]


def _rounded_up(read: Array, multiple: int) -> Array | None:
    count = max(-(-int(read.sum()) // multiple), 1) * multiple
    return np.sort(np.argsort(~read, kind="stable")[:count]) if count < len(read) else None


def _taken(value: Value, kept: Array | None, axis: int) -> Value:
    """A constant's share. One that is the same for all channels stays as it is."""
    if kept is None or value.data is None or not value.rank or value.shape[axis] == 1:
        return value
    return const(value.data.take(kept, axis))

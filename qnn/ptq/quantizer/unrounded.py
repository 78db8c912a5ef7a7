"""Finds the ops that stay in float although they have an integer form, so that nothing is lost."""

from collections.abc import Callable, Collection, Iterable

from qnn.ir import Node, Value
from qnn.op import nn
from qnn.op.nn.base import Binary, Unary
from qnn.ptq.quantizer.parts import Parts
from qnn.ptq.source.layers import is_layer

#: A table of one of these spends all its steps where the function moves.
_BOUNDED = (nn.Sigmoid, nn.Tanh)
_CLIPS = (nn.Relu, nn.Clip)
#: What these give has no small values that a logarithm would magnify, or has them from an exponent.
_FLOORS = (nn.Exp, nn.Softplus, nn.Sigmoid, nn.Softmax, nn.LayerNorm)
#: A spectrum and a bank of filters.
_LAYERS_BEFORE_LOG = 2
_HEAD_LAYERS = 2
#: Shared among more keys than this, a typical probability is within a few 8-bit steps of zero.
_MOST_KEYS = 32
#: How many ops may lie between the two products of attention.
_MOST_BETWEEN = 24


def chains(parts: Parts) -> set[Node]:
    """The elementwise ops on one tensor. They run on a layer's sums, and are rounded once."""
    sources: dict[Value, Value] = {}
    members: dict[Value, list[Node]] = {}
    for node in parts.nodes:
        if isinstance(node.op, Unary | Binary | nn.BatchNorm | nn.PRelu):
            found = {sources.get(x, x) for x in parts.activations(node)}
            if len(found) == 1:
                source = sources[node.outputs[0]] = found.pop()
                members.setdefault(source, []).append(node)
    long, narrow = set[Node](), head(parts)
    for nodes in members.values():
        curved = [node for node in nodes if not isinstance(node.op, _CLIPS)]
        if len(curved) != 1 or not isinstance(curved[0].op, _BOUNDED) or curved[0] in narrow:
            long.update(curved)
    return long


def after_the_layers(parts: Parts) -> set[Node]:
    """The ops between the last layers and an output."""
    return _behind(parts.graph.outputs, lambda node: not is_layer(node))


def head(parts: Parts) -> set[Node]:
    """The last two layers and what lies between them, where a wide network has narrowed to a row.

    A profile sees few of their values, and it is these that differ for the answers it never met.
    """

    def is_narrow(node: Node) -> bool:
        return is_layer(node) and all(size == 1 for size in node.inputs[0].shape[1:-1])

    if all(is_narrow(node) for node in parts.nodes if is_layer(node)):
        return set()
    found, values = set[Node](), list(parts.graph.outputs)
    for _ in range(_HEAD_LAYERS):
        between = _behind(values, lambda node: not is_layer(node))
        reached = [*values, *(x for node in between for x in node.inputs)]
        layers = {x.node for x in reached if x.node and is_layer(x.node)}
        if not all(map(is_narrow, layers)):
            break
        found |= between | layers
        values = [node.inputs[0] for node in layers]
    return found


def before_a_logarithm(parts: Parts) -> set[Node]:
    """What a logarithm reads, back through a spectrum's filters. Its small values matter most."""
    found: set[Node] = set()
    pending = [(node.inputs[0], 0) for node in parts.nodes if isinstance(node.op, nn.Log)]
    while pending:
        value, layers = pending.pop()
        node = value.node
        if node is None or node in found or isinstance(node.op, _FLOORS):
            continue
        if (layers and isinstance(node.op, _CLIPS)) or layers + is_layer(node) > _LAYERS_BEFORE_LOG:
            continue
        found.add(node)
        pending += [(x, layers + is_layer(node)) for x in parts.activations(node)]
    return found


def long_attention(parts: Parts) -> set[Node]:
    """The two products around a softmax over many keys."""
    found: set[Node] = set()
    for node in parts.nodes:
        if not isinstance(node.op, nn.MatMul) or len(parts.activations(node)) < 2:
            continue
        keys = node.inputs[0].shape[-1]
        between = _behind(node.inputs[:1], lambda each: not is_layer(each), _MOST_BETWEEN)
        if any(isinstance(each.op, nn.Softmax) for each in between) and not (
            isinstance(keys, int) and keys <= _MOST_KEYS
        ):
            makers = (x.node for each in between for x in each.inputs if x.node)
            found.update(
                [node], (n for n in makers if is_layer(n) and len(parts.activations(n)) > 1)
            )
    return found


def _behind(
    values: Iterable[Value], passes: Callable[[Node], bool], most: float = float("inf")
) -> set[Node]:
    found: set[Node] = set()
    level: Collection[Value] = list(values)
    while level and len(found) < most:
        nodes = {x.node for x in level if x.node and x.node not in found and passes(x.node)}
        found |= nodes
        level = [x for node in nodes for x in node.inputs if x.dtype.kind == "f"]
    return found

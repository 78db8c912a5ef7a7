"""Decides which nodes compute on integers, and in how many bits.

Every layer does. The cheap ops around the layers do so where that saves a conversion, and not
where 8 bits are known to ruin a result: attention masks, residual streams that a normalization
reads, and the arithmetic that decodes a model's outputs.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from qnn.dtypes import FLOAT32, INT16, DType
from qnn.ir import Node, Value
from qnn.op import nn, prim
from qnn.op.nn.base import Binary
from qnn.ptq.quantizer import unrounded
from qnn.ptq.quantizer.parts import Parts
from qnn.ptq.quantizer.settings import Settings
from qnn.ptq.source.decomposition import Recurrence
from qnn.ptq.source.layers import is_embedding, is_layer
from qnn.ptq.source.naming import is_activation, kind_of

#: A part of a concatenation may lose this factor of its resolution to the widest part.
_MOST_IMBALANCE = 16
#: Scores that span more than this hold a mask.
_WIDEST_SCORES = 1000


def place(parts: Parts, settings: Settings, spare: bool = True) -> dict[Node, DType]:
    """The nodes that compute on integers, each with its precision.

    Unless `spare`, that includes those which `unrounded` finds.
    """
    layers = [node for node in parts.nodes if is_layer(node)]
    spared = _spared(parts, settings) if spare and layers else set()
    allowed = [n for n in parts.nodes if n not in spared and _is_allowed(n, parts, settings)]
    certain = {node for node in allowed if _is_certain(node, parts, settings)}
    if settings.integers_only:
        formed = (node for node in allowed if node in certain or settings.role(node.op))
        masking = _masking(parts)
        kept = _without_idle_moves([x for x in formed if x not in masking], parts, settings)
        return {node: _precision(node, parts, settings) for node in kept}
    after, before = _downstream(layers, parts), _upstream(layers, parts)

    # Forwards: a cheap op can be integer if each operand is at hand as integers.
    at_hand = {*parts.graph.sources, *(x for node in certain for x in node.inputs)}
    made = (node for node in spared if settings.role(node.op) == "cheap")
    at_hand.update(x for node in made for x in node.outputs)
    possible = []
    for node in allowed:
        cheap = settings.role(node.op) in ("cheap", "shared")
        fed = cheap and (operands := parts.activations(node)) and at_hand.issuperset(operands)
        inner = node in after and node in before
        if node in certain or (fed and _suits(node, parts, inner or not layers, node in before)):
            possible.append(node)
            at_hand.update(() if is_embedding(node) else node.outputs)

    # Backwards: it is, if its integers are then read.
    wanted, placed = set(parts.graph.results), {}
    for node in reversed(possible):
        if node in certain or not wanted.isdisjoint(node.outputs):
            placed[node] = _precision(node, parts, settings)
            wanted.update(node.inputs)
    return dict(reversed(placed.items()))


def _spared(parts: Parts, settings: Settings) -> set[Node]:
    if settings.integers_only:
        return set()
    found = unrounded.chains(parts) | unrounded.before_a_logarithm(parts)
    found |= unrounded.long_attention(parts)
    if settings.float_outputs:
        found |= unrounded.after_the_layers(parts)
    return {
        node
        for node in found
        if not (parts.is_component(node) or is_embedding(node) or isinstance(node.op, Recurrence))
        and (is_layer(node) or settings.role(node.op) != "costly")
        and parts.owners[node] not in settings.in_int16
    }


def _is_allowed(node: Node, parts: Parts, settings: Settings) -> bool:
    owner = parts.owners[node]
    if not is_activation(node.outputs[0]):
        return False
    if isinstance(node.op, Recurrence):
        return True
    if owner in settings.in_float:
        return False
    if owner in parts.lowered and kind_of(node.op) in settings.float_kinds:
        return False
    return all(_is_finite(x, parts) for x in (*node.inputs, *node.outputs) if x.dtype == FLOAT32)


def _is_finite(value: Value, parts: Parts) -> bool:
    if value.data is not None:
        return bool(np.isfinite(value.data).all())
    return not parts.histogram(value).infinities


def _is_certain(node: Node, parts: Parts, settings: Settings) -> bool:
    role = settings.role(node.op)
    if role == "costly" or is_embedding(node) or isinstance(node.op, Recurrence):
        return True
    known = node.op.name.startswith("nn.") or role is not None
    return known and parts.is_component(node) and bool(parts.activations(node))


def _suits(node: Node, parts: Parts, between_layers: bool, before_layer: bool) -> bool:
    op = node.op
    if isinstance(op, nn.Softmax):
        return not before_layer and _span(node.inputs[0], parts) < _WIDEST_SCORES
    if isinstance(op, prim.Concat):
        spans = [span for x in node.inputs if (span := _span(x, parts))]
        return max(spans, default=0) <= _MOST_IMBALANCE * min(spans, default=0)
    if isinstance(op, nn.Div) and node.inputs[1].data is None:
        return False
    return between_layers or not isinstance(op, Binary) or len(parts.activations(node)) > 1


def _masking(parts: Parts) -> set[Node]:
    """Each softmax whose scores hold a mask, and the ops that put the mask there."""
    found: set[Node] = set()
    for node in reversed(parts.nodes):
        result = node.outputs[0]
        if isinstance(node.op, nn.Softmax):
            result = node.inputs[0]
        elif is_layer(node) or found.isdisjoint(parts.users[result]):
            continue
        if is_activation(result) and _span(result, parts) >= _WIDEST_SCORES:
            found.add(node)
    return found


def _without_idle_moves(nodes: Sequence[Node], parts: Parts, settings: Settings) -> list[Node]:
    """Between float ops, a move on integers would only round, perhaps what becomes an index."""
    useful = {node for node in nodes if settings.role(node.op) != "shared"}
    for node in nodes:
        if any(x.node is None or x.node in useful for x in parts.activations(node)):
            useful.add(node)
    results = set(parts.graph.results).union(*(loop.body.outputs for loop in parts.loops()))
    for node in reversed(nodes):
        if any(x in results or not useful.isdisjoint(parts.users[x]) for x in node.outputs):
            useful.add(node)
    return [node for node in nodes if node in useful]


def _span(value: Value, parts: Parts) -> float:
    histogram = parts.histogram(value)
    return max(histogram.high, 0) - min(histogram.low, 0)


def _precision(node: Node, parts: Parts, settings: Settings) -> DType:
    owner = parts.owners[node]
    # Errors in a recurrent layer's gates and cell would add up over the steps.
    internal = owner in parts.recurrent and (settings.integers_only or not is_layer(node))
    return INT16 if internal or owner in settings.in_int16 else settings.schema.dtype


def _downstream(starts: Iterable[Node], parts: Parts) -> set[Node]:
    found = set(starts)
    for node in parts.nodes:
        if any(value.node in found for value in node.inputs):
            found.add(node)
    return found


def _upstream(ends: Iterable[Node], parts: Parts) -> set[Node]:
    found = set(ends)
    for node in reversed(parts.nodes):
        if node in found:
            found.update(value.node for value in node.inputs if value.node)
    return found

"""Shortens chains of elementwise ops for TFLite's arithmetic, which rounds after each op.

This comes after profiling, since a profile knows a layer by its weights as they were.
"""

from collections.abc import Sequence

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, Array
from qnn.ir import Graph, Node, Value, const
from qnn.ir.rewrite import rebuild, rewrite
from qnn.op import nn
from qnn.op.nn.base import Binary, Unary
from qnn.ptq.profiler.profiles import Profile
from qnn.ptq.quantizer.settings import Settings
from qnn.ptq.source.layers import is_layer
from qnn.ptq.source.naming import is_activation, kind_of, tensor_keys

_FUNCTIONS = (nn.HardSwish(), nn.HardSigmoid(1 / 6, 0.5), nn.Gelu(), nn.Gelu(approximate=True))
#: Where a chain must agree with a function to be taken for it.
_PROBES = np.concatenate([np.linspace(-8, 8, 513), np.outer([-1, 1], 2.0 ** np.arange(40)).ravel()])


def shorten(graph: Graph, profile: Profile, settings: Settings) -> tuple[Graph, Profile]:
    """Make one op of each function that is spelled out, and fold scales and shifts into layers."""
    keys, users, results = tensor_keys(graph), graph.users(), set(graph.results)
    named = settings.in_float | settings.in_int16
    channels, checksums = dict(profile.channels), dict(profile.checksums)
    #: For a function of one tensor, that tensor as rebuilt, and the function's values at _PROBES.
    curves: dict[Value, tuple[Value, Array]] = {}
    #: The results of layers that nothing but the next op reads.
    foldable: set[Value] = set()

    def rule(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        result = node.outputs[0]
        if result not in keys or keys[result] in named or kind_of(node.op) in settings.lower:
            return None
        found, made = [x for x in node.inputs if x in foldable], None
        if found and (made := _folded(node, operands)):
            old, new = keys[found[0]], keys[result]
            if f"{old}/input" in channels:
                channels[f"{new}/input"], checksums[new] = channels[f"{old}/input"], checksums[old]
        if (made or is_layer(node)) and len(users[result]) == 1 and result not in results:
            foldable.add(result)
        if not made and (curve := _curve(node, operands, curves)):
            source, values = curves[result] = curve
            alike = (f for f in _FUNCTIONS if np.allclose(values, f.reference(_PROBES), 1e-6, 1e-6))
            made = next((f(source) for f in alike), None)
        return [made] if made else rebuild(node, operands)

    return rewrite(graph, rule), attrs.evolve(profile, channels=channels, checksums=checksums)


def _curve(
    node: Node, operands: Sequence[Value], curves: dict[Value, tuple[Value, Array]]
) -> tuple[Value, Array] | None:
    if not isinstance(node.op, Unary | Binary):
        return None
    sources, arrays = set(), []
    for old, new in zip(node.inputs, operands, strict=True):
        if is_activation(old):
            source, values = curves.get(old, (new, _PROBES))
            sources.add(source)
        elif old.data is not None and old.data.size == 1:
            values = old.data.astype(float).ravel()
        else:
            return None
        arrays.append(values)
    if [x.shape for x in sources] != [node.outputs[0].shape]:
        return None
    with np.errstate(all="ignore"):
        return sources.pop(), np.asarray(node.op.reference(*arrays))


def _folded(node: Node, operands: Sequence[Value]) -> Value | None:
    """The layer ahead of `node`, doing its work too."""
    step = affine(node, operands)
    if step is None or (layer := step[0].node) is None:
        return None
    (result, scale, shift), (x, w, *bias) = step, layer.inputs
    left = isinstance(layer.op, nn.MatMul) and x.data is not None
    weights = x if left else w
    if weights.data is None or any(each.data is None for each in bias):
        return None
    count = result.shape[-1 - left]
    along = (count, 1) if left else (count,)
    if any(
        each.size > 1 and (each.size != count or each.shape[-len(along) :] != along)
        for each in (scale, shift)
    ):
        return None
    if isinstance(layer.op, nn.MatMul):
        if shift.any():
            return None
        scaled = const(weights.data * scale.reshape(-1, *along[1:]), FLOAT32, name=weights.name)
        return layer.op(scaled, w) if left else layer.op(x, scaled)
    scaled = const(weights.data * scale.reshape(-1, *[1] * (w.rank - 1)), FLOAT32, name=w.name)
    total = shift.ravel() + scale.ravel() * (bias[0].data if bias else np.zeros(len(weights.data)))
    return layer.op(x, scaled, const(total, FLOAT32, name=bias[0].name if bias else ""))


def affine(node: Node, operands: Sequence[Value]) -> tuple[Value, Array, Array] | None:
    """x, a and b if the node gives a * x + b in the shape of x, for constants a and b."""
    if not isinstance(node.op, nn.Add | nn.Sub | nn.Mul | nn.Div):
        return None
    flipped = operands[0].data is not None
    x, other = operands[::-1] if flipped else operands
    if other.data is None or x.shape != node.outputs[0].shape:
        return None
    c, one = other.data.astype(float), np.ones(1)
    if not np.isfinite(c).all():
        return None
    if isinstance(node.op, nn.Add):
        return x, one, c
    if isinstance(node.op, nn.Sub):
        return (x, -one, c) if flipped else (x, one, -c)
    if not c.all() or (flipped and isinstance(node.op, nn.Div)):
        return None
    return x, np.asarray(c if isinstance(node.op, nn.Mul) else 1 / c), 0 * one

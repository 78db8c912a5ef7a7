"""Rescales the channels that enter a layer, so that one 8-bit scale suits them all.

The layer's weights undo it. The gain goes into the layer before, if only ReLU-like ops lie between;
into a norm's own scale; or else into a product of its own. Constant scales and shifts next to a
layer fold into it on the way.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, INT8, Array
from qnn.ir import Graph, Node, Value, const, dims
from qnn.ir.ownership import adopt
from qnn.ir.rewrite import rebuild, rewrite
from qnn.op import nn, prim
from qnn.op.nn.base import Binary, Unary
from qnn.ptq.profiler.channels import Channels
from qnn.ptq.profiler.histogram import Histogram
from qnn.ptq.profiler.profiles import Profile
from qnn.ptq.quantizer.parts import Parts
from qnn.ptq.quantizer.placement import place
from qnn.ptq.quantizer.rescaling import noise
from qnn.ptq.quantizer.rescaling.chains import affine
from qnn.ptq.quantizer.rescaling.noise import Estimate, Reader
from qnn.ptq.quantizer.settings import Settings
from qnn.ptq.quantizer.unrounded import head
from qnn.ptq.source.layers import is_layer
from qnn.ptq.source.naming import EQUALIZED, is_activation, tensor_keys

#: The dB that a rescaling must gain: if it is free; if it adds a shift or a product; and if it
#: takes the ops before it out of integers, for which the layer must also be under _COARSE.
_WORTH_FOLDING, _WORTH_AN_OP, _WORTH_FLOAT = 1.0, 2.0, 4.0
_COARSE, _NEVER = 30.0, 1000.0
#: The ratio of standard deviations from which features differ in kind, over so many rows.
_UNEVEN, _ENOUGH_ROWS = 16, 16


@attrs.frozen
class Equalized:
    graph: Graph
    profile: Profile
    #: By each layer's key.
    noises: Mapping[str, Estimate]
    #: The names of the source's tensors whose channels are now rescaled.
    rescaled: frozenset[str]


@attrs.frozen
class _Intake:
    """Layers take (source - shift) * gain. Their old input is `scale` times that, plus `offset`."""

    source: Value
    shift: Array
    gain: Array
    scale: Array
    offset: Array
    channels: Channels
    #: Of the product, if it takes one.
    name: str = ""


def equalize(graph: Graph, profile: Profile, settings: Settings) -> Equalized:
    return _Equalizer(graph, profile, settings).run()


class _Equalizer:
    def __init__(self, graph: Graph, profile: Profile, settings: Settings) -> None:
        self.graph, self.profile, self.settings = graph, profile, settings
        self.keys, self.users, self.results = tensor_keys(graph), graph.users(), set(graph.results)
        parts = Parts(graph, profile, settings)
        placed = {
            parts.keys[node.outputs[0]]: dtype
            for node, dtype in place(parts, settings).items()
            if node.outputs[0] in parts.keys and not parts.is_component(node)
        }
        self.integers = set(placed)
        self.head = {parts.keys[node.outputs[0]] for node in head(parts) if is_layer(node)}
        self.layers = {
            node
            for node in graph.nodes
            if isinstance(node.op, nn.Conv2d | nn.Dense)
            and is_activation(node.inputs[0])
            and all(x.data is not None and x.data.size for x in node.inputs[1:])
            and placed.get(self.keys.get(node.outputs[0], "")) == INT8
            and dims.is_static(node.inputs[0].shape[-1:])
            and f"{self.keys[node.outputs[0]]}/input" in profile.channels
        }
        self.intakes: dict[Node, _Intake] = {}
        #: The layers and norms whose results are to be shifted, then multiplied.
        self.absorbed: dict[Node, tuple[Array, Array]] = {}
        self.histograms: dict[str, Histogram] = {}
        self.noises: dict[Node, Estimate] = {}
        self.rescaled: set[str] = set()

    def run(self) -> Equalized:
        readers: dict[Value, list[Node]] = defaultdict(list)
        for node in self.graph.nodes:
            if node in self.layers and self.keys[node.outputs[0]] not in self.settings.per_token:
                readers[node.inputs[0]].append(node)
        for x, layers in readers.items():
            self._plan(x, layers)
        return self._rewritten()

    def _only_user(self, value: Value) -> Node | None:
        users = self.users[value]
        return users[0] if len(users) == 1 and value not in self.results else None

    def _plan(self, x: Value, layers: Sequence[Node]) -> None:
        (width,) = dims.static(x.shape[-1:])
        seen = self.profile.by_channel(f"{self.keys[layers[0].outputs[0]]}/input", width)
        dynamic = [self._per_token_noise(node, seen) for node in layers]
        sole = len(self.users[x]) == len(layers) and x not in self.results
        may_shift = not any(
            size != 0 for node in layers for size in getattr(node.op, "padding", ())
        )
        source, scale, offset = x, np.ones(width), np.zeros(width)
        free = self.settings.equalize and self.settings.per_channel
        while free and (sole if source is x else self._only_user(source)):
            step = _affine(source)
            if step is None or (step[2].any() and not may_shift):
                break
            source, scale, offset = step[0], scale * step[1], offset + scale * step[2]
        seen = seen.transformed(offset, 1 / scale)
        readers = [self._reader(node, scale) for node in layers]
        best = plain = noise.as_it_is(seen, readers)
        free &= self.keys[layers[0].outputs[0]] not in self.head
        # An input keeps the type that users expect, unless its features differ in kind.
        free &= source.node is not None or _is_uneven(seen)
        unshared = sole if source is x else self._only_user(source)
        path = self._path(source) if free and unshared else []
        maker = path[-1].node if path else None
        wary = self._may_surprise(source, layers[0])
        for centered in (False, True)[: 1 + may_shift] if free else ():
            folds = maker is not None and not (centered and len(path) > 1)
            if not folds and self.settings.integers_only:
                continue
            needed = _WORTH_FOLDING if folds and not centered else _WORTH_AN_OP
            if not folds and self.keys[source] in self.integers:
                needed = _WORTH_FLOAT if noise.decibels(plain.noise) < _COARSE else _NEVER
            found = noise.mildest_good(noise.rescalings(seen, readers, centered, wary))
            if found and found.noise * 10 ** (needed / 10) < best.noise:
                best = found
        for node, static, by_token in zip(layers, best.noises, dynamic, strict=True):
            self.noises[node] = Estimate(static, by_token, self.keys[x])
        if best is plain and source is x:
            return
        seen = seen.transformed(best.shift, best.gain)
        intake = _Intake(
            source, best.shift, best.gain, scale / best.gain, offset + scale * best.shift, seen
        )
        extremes = Histogram.of([seen.low.min(), seen.high.max()])
        if best is not plain and maker and not (best.shift.any() and len(path) > 1):
            self.absorbed[maker] = (best.shift, best.gain)
            for each in path:
                self.histograms[self.keys[each]] = extremes
                if each.node and isinstance(each.node.op, nn.LeakyRelu):
                    extremes = Histogram.of([extremes.low / each.node.op.alpha, extremes.high])
            self.rescaled.update(each.name for each in path)
            intake = attrs.evolve(intake, shift=plain.shift, gain=plain.gain)
        elif best is not plain:
            # One tensor may be rescaled in several ways, for different layers.
            key = self.keys[source]
            stems = itertools.chain([key], (f"{key}#{count}" for count in itertools.count(2)))
            name = next(s + EQUALIZED for s in stems if s + EQUALIZED not in self.histograms)
            intake, self.histograms[name] = attrs.evolve(intake, name=name), extremes
        self.intakes.update(dict.fromkeys(layers, intake))

    def _may_surprise(self, x: Value, layer: Node) -> bool:
        """Whether quiet channels of x should keep room for what the profile never met."""
        # After a ReLU, whose zeros make any feature look rare, that loses more than it saves.
        if x.node is None or self.keys[x] in self.integers:
            return False
        has_huge_tokens = bool(self.settings.per_token)
        is_curved = isinstance(x.node.op, Unary | nn.Mul)
        return isinstance(layer.op, nn.Conv2d) or (has_huge_tokens and is_curved)

    def _per_token_noise(self, layer: Node, seen: Channels) -> float:
        if not isinstance(layer.op, nn.Dense):
            return math.inf
        values = self.profile.histogram(self.keys[layer.inputs[0]])
        return noise.per_token(seen, values, Reader.of(_weights(layer), 1, None))

    def _reader(self, layer: Node, scale: Array) -> Reader:
        return Reader.of(_scaled(layer, scale), _groups(layer), self._importance(layer))

    def _importance(self, layer: Node) -> Array | None:
        """Of a depthwise layer's channels, by the weights that read them. Others mix theirs."""
        value, filters = layer.outputs[0], layer.outputs[0].shape[-1]
        while _groups(layer) > 1 and self.users[value] and value.shape[-1:] == (filters,):
            user = self.users[value][-1]
            if user in self.layers:
                return Reader.of(_weights(user), _groups(user), None).sensitivity
            if not isinstance(user.op, Unary | Binary | nn.Pad | nn.MaxPool2d):
                break
            value = user.outputs[0]
        return None

    def _path(self, value: Value) -> list[Value]:
        """From `value` back to the result of a layer or norm that can take a gain for it."""
        path = [value]
        while (node := path[-1].node) is not None and self.keys[
            path[-1]
        ] not in self.settings.in_float:
            if node in self.layers or (len(path) == 1 and self._is_affine_norm(node)):
                return path
            if not _commutes(node) or self._only_user(node.inputs[0]) is None:
                break
            path.append(node.inputs[0])
        return []

    def _is_affine_norm(self, node: Node) -> bool:
        if not isinstance(node.op, nn.LayerNorm) or "layer_norm" in self.settings.lower:
            return False
        row = node.inputs[0].shape[-1:]
        constants = [x.data is not None and x.shape == row for x in node.inputs[1:]]
        return bool(constants) and all(constants)

    def _rewritten(self) -> Equalized:
        built: dict[Value, Value] = {}
        taken: dict[int, Value] = {}

        def rule(node: Node, operands: tuple[Value, ...]) -> Sequence[Value]:
            if node in self.intakes or (node in self.absorbed and node in self.layers):
                if (intake := self.intakes.get(node)) and id(intake) not in taken:
                    taken[id(intake)] = self._taken(intake, built.get(intake.source, intake.source))
                x = taken[id(intake)] if intake else operands[0]
                results = node.op.apply(x, *self._layer_constants(node))
            elif node in self.absorbed:
                results = node.op.apply(operands[0], *self._norm_constants(node))
            else:
                results = rebuild(node, operands)
            built.update(zip(node.outputs, results, strict=True))
            return results

        graph = rewrite(self.graph, rule) if self.intakes else self.graph
        channels = dict(self.profile.channels)
        for node, intake in self.intakes.items():
            channels[f"{self.keys[node.outputs[0]]}/input"] = intake.channels
        tensors = {**self.profile.tensors, **self.histograms}
        tensors |= {key: tensors[key.removesuffix("/centered")] for key in self._centered(graph)}
        return Equalized(
            graph,
            attrs.evolve(self.profile, tensors=tensors, channels=channels),
            {self.keys[node.outputs[0]]: each for node, each in self.noises.items()},
            frozenset(self.rescaled - {""}),
        )

    def _centered(self, graph: Graph) -> list[str]:
        return [node.name for node in graph.nodes if node.name.endswith(f"{EQUALIZED}/centered")]

    def _taken(self, intake: _Intake, x: Value) -> Value:
        if not intake.shift.any() and (intake.gain == 1).all():
            return x
        if intake.shift.any():
            x = nn.Sub()(x, const(intake.shift, FLOAT32)).named(f"{intake.name}/centered")
        return nn.Mul()(x, const(intake.gain, FLOAT32)).named(intake.name)

    def _layer_constants(self, layer: Node) -> list[Value]:
        _, w, *given = layer.inputs
        weights = _weights(layer)
        bias = np.asarray(given[0].data, float) if given else np.zeros(len(weights))
        if intake := self.intakes.get(layer):
            bias = bias + _scaled(layer, intake.offset).reshape(len(bias), -1).sum(1, dtype=float)
            weights = _scaled(layer, intake.scale)
        if layer in self.absorbed:
            shift, gain = self.absorbed[layer]
            bias = (bias - shift) * gain
            weights = weights * gain.astype(FLOAT32).reshape(-1, *[1] * (w.rank - 1))
        biases = [const(bias, FLOAT32, name=given[0].name if given else "")]
        return [const(adopt(weights), name=w.name), *(biases if given or bias.any() else [])]

    def _norm_constants(self, norm: Node) -> list[Value]:
        (shift, gain), (_, scale, *bias) = self.absorbed[norm], norm.inputs
        offset = np.asarray(bias[0].data if bias else 0, float)
        return [
            const(np.asarray(scale.data) * gain, FLOAT32, name=scale.name),
            const((offset - shift) * gain, FLOAT32, name=bias[0].name if bias else ""),
        ]


def _is_uneven(x: Channels) -> bool:
    return bool(x.count >= _ENOUGH_ROWS and x.variance.max() > _UNEVEN**2 * np.median(x.variance))


def _groups(layer: Node) -> int:
    return layer.op.groups if isinstance(layer.op, nn.Conv2d) else 1


def _weights(layer: Node) -> Array:
    return np.asarray(layer.inputs[1].data)


def _scaled(layer: Node, factors: Array) -> Array:
    """The layer's weights, with those of each input channel multiplied by its factor."""
    w, groups = _weights(layer), _groups(layer)
    by_group = w.reshape(groups, -1, w.shape[-1]) * factors.astype(w.dtype).reshape(groups, 1, -1)
    return np.asarray(by_group.reshape(w.shape))


def _affine(value: Value) -> tuple[Value, Array, Array] | None:
    """x, a and b if `value` is a * x + b, with constants that vary by channel at most."""
    step = value.node and affine(value.node, value.node.inputs)
    if not step or any(n != 1 for each in step[1:] for n in each.shape[:-1]):
        return None
    return step[0], step[1].ravel(), step[2].ravel()


def _commutes(node: Node) -> bool:
    """Whether a gain on the channels may move ahead of the op.

    A clip's top stays where it is: no channel outgrows the widest, so saturation comes first.
    """
    op = node.op
    if isinstance(op, nn.Clip):
        return op.low == 0 < op.high
    if isinstance(op, nn.Pad):
        return op.widths[-1] == (0, 0) and (op.mode != "constant" or op.value == 0)
    if isinstance(op, prim.Reshape):
        return node.inputs[0].shape[-1:] == node.outputs[0].shape[-1:]
    if isinstance(op, nn.LeakyRelu):
        return op.alpha > 0
    return isinstance(op, nn.Relu | nn.MaxPool2d)

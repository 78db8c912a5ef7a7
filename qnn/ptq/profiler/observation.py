"""A copy of a float graph that returns its tensors, and the statistics of one call of it."""

from collections.abc import Collection, Iterable
from typing import TypeAlias

import attrs
import numpy as np

from qnn.errors import InputError, QnnError
from qnn.ir import Graph, Node, Value, dims, retype
from qnn.ir.graph import bodies
from qnn.ir.rewrite import replay
from qnn.op import prim
from qnn.ptq.batches import CallInputs
from qnn.ptq.engines import Runner
from qnn.ptq.profiler.channels import Channels
from qnn.ptq.profiler.exposure import expose
from qnn.ptq.profiler.histogram import Histogram
from qnn.ptq.profiler.profiles import Profile
from qnn.ptq.source.decomposition import Recurrence, decompose
from qnn.ptq.source.layers import checksums, input_key, is_grouped, is_layer
from qnn.ptq.source.naming import kind_of, known_kinds, origins, tensor_keys

#: A tensor's key, and whether its channels are wanted instead of its histogram.
Tap: TypeAlias = tuple[str, bool]


@attrs.frozen(eq=False)
class Observer:
    #: Its outputs are the tensors that `taps` names, then those of the model.
    graph: Graph
    taps: tuple[Tap, ...]
    checksums: dict[str, int]

    @classmethod
    def of(cls, graph: Graph, whole: Collection[str]) -> "Observer":
        """Observe a prepared graph, and the components of each op whose kind is not in `whole`."""
        sums = checksums(graph)
        parts, memo, taps = _Tapper(known_kinds(graph).difference(whole), sums).split(graph)
        if not taps:
            raise InputError("the model has no float32 tensor to profile")
        own = (memo.get(x, x) for x in parts.outputs)
        outputs = [retype(x, None) for x in (*taps.values(), *own)]
        states = [attrs.evolve(s, update=memo.get(s.update, s.update)) for s in parts.states]
        tapped = Graph(parts.inputs, outputs, states, definitions=list(memo.values()))
        return cls(tapped, tuple(taps), sums)

    def profile(self, run: Runner, calls: Iterable[CallInputs]) -> Profile:
        """The profile of one or more calls."""
        profiles = (self._measure(run, call) for call in calls)
        total = next(profiles)
        for profile in profiles:
            total = total.merge(profile)
        return total

    def _measure(self, run: Runner, call: CallInputs) -> Profile:
        try:
            arrays = run(call.arrays)
        except QnnError as error:
            raise type(error)(f"batch {call.batch}: {error}") from None
        tensors, channels = {}, {}
        tapped = list(zip(self.taps, arrays, strict=False))
        if any(np.isnan(x).any() for x in arrays[len(tapped) :]):
            first = next((key for (key, _), x in tapped if np.isnan(x).any()), "an output")
            raise InputError(f"batch {call.batch}: the tensor {first!r} holds NaN")
        for (key, by_channel), array in tapped:
            if not by_channel:
                tensors[key] = Histogram.of(array)
            elif array.size:
                channels[key] = Channels.of(array)
        return Profile(tensors, channels, self.checksums, call.samples)


@attrs.frozen
class _Tapper:
    #: The kinds of op to split.
    kinds: Collection[str]
    layers: Collection[str]

    def split(self, graph: Graph) -> tuple[Graph, dict[Value, Value], dict[Tap, Value]]:
        """The graph's components, and what `tapped` gives for them."""
        parts = decompose(graph, lambda node: kind_of(node.op) in self.kinds, self.kinds)
        memo, taps = self.tapped(parts)
        taps |= {tap: memo.get(x, x) for tap, x in _by_channel(parts, self.layers).items()}
        return parts, memo, taps

    def tapped(self, graph: Graph) -> tuple[dict[Value, Value], dict[Tap, Value]]:
        """Copy the nodes. Return what each value became, and the tensors in execution order."""
        keys, roots = tensor_keys(graph), origins(graph)
        memo: dict[Value, Value] = {}
        taps: dict[Tap, Value] = {(keys[x], False): x for x in graph.sources if x in keys}

        def open_bodies(node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...] | None:
            op = node.op
            if isinstance(op, Recurrence):
                copies, inner = self.tapped(op.body)
                outputs = [*(copies.get(x, x) for x in op.body.outputs), *inner.values()]
                last = op.over(Graph(op.body.inputs, outputs)).apply(*operands)
                results, found = last[: len(node.outputs)], last[len(node.outputs) :]
                taps.update(zip(inner, found, strict=True))
                return results
            if not isinstance(op, prim.If | prim.Scan):
                return None
            opened = [self._exposing(body) for body in bodies(op)]
            stem = "rows of " + next((key for _, inner in opened for key, _ in inner), "")
            results, found = expose(op, operands, [body for body, _ in opened], stem)
            taps.update(zip((tap for _, inner in opened for tap in inner), found, strict=True))
            return results

        for node in graph.nodes:
            replay([node], memo, open_bodies)
            taps.update({(keys[x], False): memo[x] for x in node.outputs if roots.get(x) is x})
        return memo, taps

    def _exposing(self, body: Graph) -> tuple[Graph, list[Tap]]:
        """The body with each tensor as a further output, in rows."""
        parts, memo, taps = self.split(body)
        outputs = [memo.get(x, x) for x in parts.outputs]
        for (_, by_channel), x in taps.items():
            row = x.shape[-1:] if by_channel else ()
            outputs.append(prim.Reshape((dims.product(x.shape[: x.rank - len(row)]), *row))(x))
        return Graph(parts.inputs, outputs, definitions=list(memo.values())), list(taps)


def _by_channel(parts: Graph, layers: Collection[str]) -> dict[Tap, Value]:
    """The input of each layer, and the product of each grouped convolution that was split."""
    keys, taps = tensor_keys(parts), {}
    for node in filter(is_layer, parts.nodes):
        key = keys[node.outputs[0]]
        if (name := input_key(key, layers)) and node.inputs[0].data is None:
            taps[name, True] = node.inputs[0]
        if is_grouped(node) and key not in layers:
            taps[key, True] = node.outputs[0]
    return taps

"""Finds the few ops that need more than 8 bits for the outputs to stay within a bound."""

import bisect
import itertools
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from qnn import ir
from qnn.dtypes import BOOL, INT16, Array
from qnn.ir import Graph, Node, Value
from qnn.ir.rewrite import rebuild, replay
from qnn.op.builder import Builder
from qnn.op.quantized.quantization import dequantize
from qnn.ptq import engines
from qnn.ptq.batches import CallInputs
from qnn.ptq.quantizer.conversion import Converter
from qnn.ptq.quantizer.settings import Settings
from qnn.ptq.source.layers import checksums, is_embedding, is_layer
from qnn.ptq.source.naming import all_keys, is_activation, tensor_keys

FALLBACKS = ("float", "int16")
#: Ranking runs the model once for each op, so it takes only about this many samples.
_RANKING_SAMPLES = 16


def within_bound(
    converter: Callable[[Settings], Converter],
    settings: Settings,
    bound: float,
    data: Sequence[CallInputs],
    fallback: str,
) -> tuple[Graph, Settings]:
    """Raise the shortest run of the most sensitive ops that meets the bound."""
    first = converter(settings)
    expected = _outputs(first.prepared, data)

    def attempt(wide: Sequence[str], floats: Sequence[str]) -> tuple[Graph, Settings] | None:
        changed = attrs.evolve(
            settings,
            in_int16=settings.in_int16.union(wide),
            in_float=settings.in_float.union(floats),
        )
        graph = converter(changed).convert()
        return (graph, changed) if _error(expected, _outputs(graph, data)) <= bound else None

    if plain := attempt([], []):
        return plain
    ranked = list(sensitivities(first, data))
    outer = set(tensor_keys(first.prepared).values())
    ranked += [key for key in checksums(first.prepared) if key not in outer]  # the layers in bodies
    # Each plan raises one more op. Where all in int16 are not enough, float follows.
    counts = range(1, len(ranked) + 1)
    widens = fallback == "int16" and settings.schema.dtype != INT16
    plans = [(ranked[:n], ranked[:0]) for n in counts if widens]
    plans += [(ranked if widens else [], ranked[:n]) for n in counts]
    found: dict[int, tuple[Graph, Settings]] = {}

    def suffices(index: int) -> bool:
        if outcome := attempt(*plans[index]):
            found.clear()  # the search only ever moves on to earlier plans
            found[index] = outcome
        return outcome is not None

    low, high = 0, 1
    while low < len(plans) and not suffices(min(high, len(plans)) - 1):
        low, high = high, 2 * high
    if not found:
        every = frozenset(all_keys(first.prepared).values())
        return first.prepared, attrs.evolve(settings, in_float=every)
    return found[bisect.bisect_left(range(len(plans)), True, low, min(found), key=suffices)]


def error_on(source: Graph, quantized: Graph, data: Sequence[CallInputs]) -> float:
    """The relative RMS error of the worst float output."""
    floats = [at for at, value in enumerate(source.outputs) if value.dtype.kind == "f"]
    sides = ([[row[at] for at in floats] for row in _outputs(g, data)] for g in (source, quantized))
    return _error(*sides) if floats else 0.0


def _outputs(graph: Graph, data: Sequence[CallInputs]) -> list[Sequence[Array]]:
    run = engines.runner(graph, "native")
    return [run(call.arrays) for call in data]


def _error(expected: Sequence[Sequence[Array]], actual: Sequence[Sequence[Array]]) -> float:
    """The relative RMS error of the worst output. For integers, the share that differs."""
    errors: list[float] = []
    for wanted, got in zip(zip(*expected, strict=True), zip(*actual, strict=True), strict=True):
        pairs = map(engines.of_one_shape, wanted, got)
        a, b = (np.concatenate([x.ravel() for x in side]) for side in zip(*pairs, strict=True))
        if a.dtype.kind != "f":
            errors.append(int(np.count_nonzero(a != b)) / max(a.size, 1))
            continue
        a, b = (side[np.isfinite(a)].astype(float) for side in (a, b))
        noise, signal = np.linalg.norm(a - b), np.linalg.norm(a)
        errors.append(float(noise / signal if signal else noise))
    return float(np.nan_to_num(errors, nan=np.inf).max())


def sensitivities(converter: Converter, data: Sequence[CallInputs]) -> dict[str, float]:
    """By its key, the error that each integer op causes when it alone is quantized, worst first."""
    owners = converter.parts.owners
    units = {
        node: owners[node]
        for node in converter.parts.graph.nodes
        if node in converter.placed
        and (is_embedding(node) or converter.settings.role(node.op) != "shared")
    }
    keys = list(dict.fromkeys(units.values()))
    if len(keys) < 2:
        return dict.fromkeys(keys, 1.0)
    run = engines.runner(_switchable(converter, units, keys), "native")
    totals = itertools.accumulate(call.samples for call in data)
    some = data[: 1 + sum(total < _RANKING_SAMPLES for total in totals)]

    def outputs(key: str | None) -> list[Sequence[Array]]:
        switches = np.array([each == key for each in keys])
        return [run([*call.arrays, switches]) for call in some]

    clean = outputs(None)
    errors = {key: _error(clean, outputs(key)) for key in keys}
    return dict(sorted(errors.items(), key=lambda entry: -entry[1]))


def _switchable(converter: Converter, units: dict[Node, str], keys: list[str]) -> Graph:
    """The float graph, with one more input that switches on the rounding of each op.

    So one compilation serves all ops. A tensor's rounding is charged to the op that reads it.
    """
    graph, types, b = converter.parts.graph, converter.types, Builder()
    switches = ir.input("", (len(keys),), BOOL)

    def rounded(old: Value, new: Value) -> Value:
        return dequantize(converter.integers(new, types.of(old))) if is_activation(old) else new

    def rule(node: Node, operands: tuple[Value, ...]) -> list[Value] | None:
        if node not in units:
            return None
        if is_layer(node) and converter.placed[node] != INT16:
            total = converter.layer(node, operands, None)
            noisy = [dequantize(total) if total.qtype else total]
        elif is_layer(node) or is_embedding(node) or len(node.outputs) > 1:
            noisy = converter.rule(node, operands) or []
        else:
            noisy = list(rebuild(node, list(map(rounded, node.inputs, operands))))
        noisy = [
            rounded(old, new) if types.leaves(old) else new
            for old, new in zip(node.outputs, noisy, strict=True)
        ]
        switch = b.reshape(b.slice(switches, 0, keys.index(units[node]), 1), ())
        pairs = zip(noisy, rebuild(node, operands), strict=True)
        return [b.select(switch, *pair) for pair in pairs]

    memo: dict[Value, Value] = {}
    replay(graph.nodes, memo, rule)
    states = [attrs.evolve(state, update=state.value) for state in graph.states]
    return Graph(
        [*graph.inputs, switches],
        [memo.get(x, x) for x in graph.outputs],
        states,
        definitions=list(memo.values()),
    )

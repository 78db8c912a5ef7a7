"""WHILE, where constants decide the number of steps: the loops of Keras's recurrent layers.

The counters are stepped through ahead of time. That gives the length of a `prim.scan`, and shows
which entry of a list each step writes.
"""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from qnn import interpreter
from qnn.dtypes import BOOL, Array
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.file.model import Operator, Subgraph, TensorInfo
from qnn.frontend.tflite.registry import converter
from qnn.ir import Graph, Value, dims
from qnn.ir.graph import nodes_behind
from qnn.ir.rewrite import inline
from qnn.resources import limits
from qnn.transform.canonicalization import canonicalize, constant_value

#: The most elements that a tensor may have, if it is computed ahead of time for every step.
_COUNTER_SIZE = 64


@attrs.frozen
class _ListWrite:
    """`concatenate([list[:i], item, list[i + 1:]])`, whose slices have sizes that vary."""

    operators: tuple[Operator, ...]
    item: TensorInfo
    #: The starts and the sizes of the head, then those of the tail.
    bounds: tuple[TensorInfo, ...]


def _list_write(body: Subgraph, index: int) -> _ListWrite | None:
    """How the body updates a loop variable, if it only ever replaces one entry."""
    source, result = body.inputs[index], body.outputs[index]
    makers = {tensor: operator for operator in body.operators for tensor in operator.outputs}
    join = makers.get(result)
    if join is None or join.name != "CONCATENATION" or len(join.inputs) != 3:
        return None
    head, item, tail = join.inputs
    slices = [makers[part] for part in (head, tail) if part in makers]
    cuts = [each for each in slices if each.name == "SLICE" and each.inputs[:1] == (source,)]
    bounds = tuple(tensor for each in cuts for tensor in each.inputs[1:] if tensor is not None)
    reads = [tensor for operator in body.operators for tensor in operator.inputs]
    uses = [[*reads, *body.outputs].count(tensor) for tensor in (source, head, tail, result)]
    if item is None or len(bounds) != 4 or uses != [2, 1, 1, 1] or any(join.options.values()):
        return None
    return _ListWrite((*cuts, join), item, bounds)


def _sources(values: Sequence[Value]) -> set[Value]:
    operands = [*values, *(each for node in nodes_behind(values) for each in node.inputs)]
    return {value for value in operands if value.node is None and value.data is None}


def _run_ahead(
    call: TfliteOperator,
    going: Value,
    watched: Sequence[Value],
    updates: dict[Value, tuple[Value, Value]],
) -> list[list[Array]]:
    """What the `watched` values are at each step. `updates` has each carry's first and next."""
    counters: list[Value] = []
    starts: list[Array] = []
    while found := _sources([going, *watched, *(updates[c][1] for c in counters)]) - {*counters}:
        for counter in sorted(found, key=lambda value: value.serial):
            start = constant_value(updates[counter][0]) if counter in updates else None
            if start is None:
                call.unsupported("its steps depend on the model's inputs; expected a fixed count")
            counters.append(counter)
            starts.append(start)
    test = canonicalize(Graph(counters, [going]))
    step = canonicalize(Graph(counters, [going, *watched, *(updates[c][1] for c in counters)]))
    if any(math.prod(dims.static(value.shape)) > _COUNTER_SIZE for value in step.values()):
        call.unsupported("its steps depend on large tensors; expected a counter")
    steps: list[list[Array]] = []
    while interpreter.run(test, starts)[0]:
        limits.check("nodes", len(steps) * (len(step.nodes) + 1), "counting the steps of WHILE")
        results = interpreter.run(step, starts)[1:]
        steps.append(results[: len(watched)])
        starts = results[len(watched) :]
    return steps


def _written_entry(call: TfliteOperator, shape: tuple[int, ...], bounds: Sequence[Array]) -> int:
    head_start, head, tail_start, tail = (each.ravel().tolist() for each in bounds)
    entry, rest = head[0] if head else -1, [0] * (len(shape) - 1)

    def takes(sizes: list[int], first: int) -> bool:
        wanted = (first, *shape[1:])
        return len(sizes) == len(shape) and all(
            n in (-1, m) for n, m in zip(sizes, wanted, strict=True)
        )

    starts = (head_start, tail_start) == ([0, *rest], [entry + 1, *rest])
    if not (
        starts
        and 0 <= entry < shape[0]
        and takes(head, entry)
        and takes(tail, shape[0] - entry - 1)
    ):
        call.unsupported(f"its body slices a list of the shape {shape}, but not around one entry")
    return entry


def _filled(
    call: TfliteOperator, initial: Value, items: Value, bounds: Sequence[Sequence[Array]]
) -> Value:
    """A list after the loop: each entry is the last item written to it, or else as it began."""
    shape = dims.static(initial.shape)
    fits = bool(shape) and items.shape[1:] == (1, *shape[1:])
    if not fits:
        call.unsupported(f"its body puts {items.shape[1:]} into a list of the shape {shape}")
    items = b.reshape(items, (len(bounds), *shape[1:]))
    entries = [_written_entry(call, shape, each) for each in bounds]
    if len(entries) == shape[0] and entries == list(range(shape[0])):
        return items
    limits.check("nodes", shape[0], "a list, with one for each entry,")
    origins = np.arange(shape[0]) + len(entries)
    origins[entries] = np.arange(len(entries))
    return b.gather(b.concat([b.raw(items), b.raw(initial)], 0), origins, 0)


@converter("WHILE")
def loop(call: TfliteOperator) -> list[Value]:
    test, body = call.callee("cond_subgraph_index"), call.callee("body_subgraph_index")
    initial = call.inputs()
    counts = {len(initial), len(body.inputs), len(body.outputs)}
    call.require(len(counts) == 1 == len(test.outputs), "its subgraphs do not match its operands")
    changing = [at for at, tensor in enumerate(body.inputs) if body.outputs[at] is not tensor]
    writes = {at: write for at in changing if (write := _list_write(body, at))}
    carried = [at for at in changing if at not in writes]
    fixed = [at for at in range(len(initial)) if at not in changing]

    # Convert one step, with each list's item and bounds as outputs in place of the list.
    inner = [Value(value.type) for value in initial]
    seen = list(inner)
    for at in fixed:
        if (data := constant_value(initial[at])) is not None:
            seen[at] = b.const(data, initial[at].dtype)
    skipped = {operator for write in writes.values() for operator in write.operators}
    outputs = [*(body.outputs[at] for at in carried), *(write.item for write in writes.values())]
    bounds = [tensor for write in writes.values() for tensor in write.bounds]
    kept = tuple(operator for operator in body.operators if operator not in skipped)
    results = call.inline(Subgraph(body.inputs, (*outputs, *bounds), kept), seen)
    (going,) = call.inline(test, seen)
    call.require(going.dtype == BOOL, f"the condition is {going.type}; expected bool")
    if any(initial[at].shape != value.shape for at, value in zip(carried, results, strict=False)):
        call.unsupported("a loop variable changes its shape")

    updates = {inner[at]: (initial[at], new) for at, new in zip(carried, results, strict=False)}
    steps = _run_ahead(call, b.reshape(going, ()), results[len(outputs) :], updates)
    if not steps or not outputs:
        return initial
    one_step = Graph([inner[at] for at in (*carried, *fixed)], results[: len(outputs)])

    def step(
        carries: list[Value], _: list[Value], invariants: list[Value]
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        values = inline(one_step, [*carries, *invariants])
        return values[: len(carried)], values[len(carried) :]

    carries, invariants = ([initial[at] for at in group] for group in (carried, fixed))
    last, stacked = b.scan(step, carries, [], invariants, length=len(steps))
    final = dict(zip(carried, last, strict=True))
    for place, (at, items) in enumerate(zip(writes, stacked, strict=True)):
        written = [each[4 * place : 4 * place + 4] for each in steps]
        final[at] = _filled(call, initial[at], items, written)
    return [final.get(at, value) for at, value in enumerate(initial)]

"""Finds the length of a loop whose condition follows from constants, by running its counters."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from qnn import interpreter
from qnn.dtypes import Array
from qnn.errors import GraphError, InputError
from qnn.ir import Graph, Value, const, dims
from qnn.ir.graph import bodies, sizes_used
from qnn.op import prim
from qnn.transform.canonicalization import canonicalize, constant_value

#: The most elements that a tensor may have, if it is computed ahead of time for every step.
_COUNTER_SIZE = 64
#: The most nodes that are evaluated for one loop.
_MOST_WORK = 50_000
_ENDLESS = "the loop never ends"


def counted(op: prim.Scan, operands: Sequence[Value]) -> tuple[int, list[Value]] | None:
    """The number of steps and the results, from a loop without a condition, if that is known.

    The counters leave the loop: each step reads their values from a constant.
    """
    body, carries = op.body, range(op.carries)
    if op.sequences or not isinstance(op.length, int | None):
        return None
    starts = {
        at: data
        for at, x in enumerate(operands)
        if _is_small(body.inputs[at]) and (data := constant_value(x)) is not None
    }
    while True:
        known = _follow_from(body, [body.inputs[at] for at in starts])
        lost = [at for at in starts if at in carries and body.outputs[at] not in known]
        if not lost:
            break
        starts = {at: data for at, data in starts.items() if at not in lost}
    if 0 not in starts:
        return None
    if op.length is None and starts[0] and body.outputs[0].data:
        raise GraphError(_ENDLESS)
    counters = [at for at in starts if at in carries]
    watched = [at for at, x in enumerate(body.outputs) if at not in carries and x in known]
    step = Graph(
        [body.inputs[at] for at in starts], [body.outputs[at] for at in counters + watched]
    )
    if (ahead := _run(canonicalize(step), list(starts.values()), len(counters), op.length)) is None:
        return None
    length, columns = ahead

    def stack(entries: Sequence[Array], like: Value) -> Value:
        data = np.array(entries, like.dtype).reshape(length, *dims.static(like.shape))
        return const(data, like.type.element)

    histories = dict(zip(counters + watched, columns, strict=True))
    results = {at: const(histories[at][-1], operands[at].type.element) for at in counters}
    results |= {at: stack(histories[at], body.outputs[at]) for at in watched}
    if rest := [at for at in range(len(body.outputs)) if at not in results]:
        outputs, kept = [body.outputs[at] for at in rest], [at for at in rest if at in carries]
        users = Graph(body.inputs, outputs, definitions=body.definitions).users()
        read = [at for at in counters if users[body.inputs[at]] or body.inputs[at] in outputs]
        inputs = [*(body.inputs[at] for at in kept + read), *body.inputs[op.carries :]]
        plain = attrs.evolve(
            op,
            body=Graph(inputs, outputs, definitions=body.definitions),
            length=length,
            carries=len(kept),
            sequences=len(read),
            steps=None,
        )
        sequences = [stack(histories[at][:-1], body.inputs[at]) for at in read]
        last = plain.apply(*(operands[at] for at in kept), *sequences, *operands[op.carries :])
        results.update(zip(rest, last, strict=True))
    return length, [results[at] for at in sorted(results)]


def _is_small(x: Value) -> bool:
    plain = dims.is_static(x.shape) and x.type.channel_axis is None
    return plain and math.prod(dims.static(x.shape)) <= _COUNTER_SIZE


def _follow_from(body: Graph, inputs: Sequence[Value]) -> set[Value]:
    """The small values that these inputs and small constants decide."""
    known = {*inputs, *(x for x in body.values() if x.data is not None and _is_small(x))}
    for node in body.nodes:
        is_plain = not (bodies(node.op) or node.op.defines or sizes_used(node))
        if is_plain and known.issuperset(node.inputs):
            known.update(filter(_is_small, node.outputs))
    return known


def _run(
    step: Graph, starts: list[Array], counters: int, most: int | None
) -> tuple[int, list[list[Array]]] | None:
    """The number of steps, and each output's values. Those of a counter begin with its start."""
    columns = [[starts[at]] if at < counters else [] for at in range(len(step.outputs))]
    length = 0
    while starts[0] and length != most:
        if (length := length + 1) * (len(step.nodes) + 1) > _MOST_WORK:
            return None
        try:
            results = interpreter.run(step, starts)
        except InputError:
            return None  # It is an error only if the call comes to it.
        if most is None and all(map(np.array_equal, starts[:counters], results)):
            raise GraphError(_ENDLESS)
        starts[:counters] = results[:counters]
        for column, result in zip(columns, results, strict=True):
            column.append(result)
    return length, columns

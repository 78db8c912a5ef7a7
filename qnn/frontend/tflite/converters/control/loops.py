"""WHILE. A list that a loop fills, as Keras's recurrent layers do, becomes a stacked output."""

from collections.abc import Sequence

import attrs
import numpy as np

from qnn.dtypes import BOOL, INT32, INT64
from qnn.frontend.common import control
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.file.model import Operator, Subgraph, TensorInfo
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value
from qnn.op import nn, prim
from qnn.transform.canonicalization import constant_value

_ASTRAY = "its body slices a list, but not around one entry"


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


def _filled(call: TfliteOperator, initial: Value, items: Value, bounds: Sequence[Value]) -> Value:
    """A list after the loop: each entry is the last item written to it, or else as it began."""
    steps, rank = items.shape[0], initial.rank
    fits = rank and items.shape[1:2] == (1,) and items.rank == rank + 1
    if not fits or any(each.shape[1:] != (rank,) for each in bounds):
        call.unsupported(
            f"its body puts {items.shape[1:]} into a list of the shape {initial.shape}"
        )
    head_start, head, tail_start, tail = (b.cast(b.raw(each), INT64) for each in bounds)
    entries = b.slice(head, 1, 0, 1)
    first, whole = b.const(np.arange(rank) == 0, BOOL), prim.Sizes(initial.shape)()
    after = b.select(first, entries + 1, 0)
    sound = b.eq(head_start, 0) & b.eq(tail_start, after) & b.le(after, whole)
    sound &= b.select(first, b.ge(head, 0), b.eq(head, -1) | b.eq(head, whole))
    sound &= b.eq(tail, -1) | b.eq(tail, whole - after)
    faults = b.reduce("sum", b.cast(sound ^ True, INT32), [0, 1])
    holds = b.eq(b.reshape(faults, ()), 0)
    items = b.reshape(b.raw(items), (steps, *initial.shape[1:]))
    if (known := constant_value(holds)) is None:
        entries = prim.Check(_ASTRAY)(entries, holds)
    elif not known:
        call.unsupported(_ASTRAY)
    written = constant_value(b.slice(head, 1, 0, 1))
    in_order = written is not None and written.ravel().tolist() == list(range(len(written)))
    if in_order and steps == initial.shape[0]:
        return items if known else prim.Check(_ASTRAY)(items, holds)
    return nn.ScatterND()(b.raw(initial), entries, items)


@converter("WHILE")
def loop(call: TfliteOperator) -> list[Value]:
    test, body = call.callee("cond_subgraph_index"), call.callee("body_subgraph_index")
    initial = call.inputs()
    counts = {len(initial), len(body.inputs), len(body.outputs)}
    call.require(len(counts) == 1 == len(test.outputs), "its subgraphs do not match its operands")
    changing = [at for at, tensor in enumerate(body.inputs) if body.outputs[at] is not tensor]
    tested = {*test.outputs, *(each for operator in test.operators for each in operator.inputs)}
    unread = [
        at for at, tensor in enumerate(test.inputs) if at in changing and tensor not in tested
    ]
    writes = {at: write for at in unread if (write := _list_write(body, at))}
    carried = [at for at in changing if at not in writes]

    # One step has each list's item and bounds as outputs in place of the list.
    skipped = {operator for write in writes.values() for operator in write.operators}
    outputs = [body.outputs[at] for at in carried]
    outputs += [tensor for write in writes.values() for tensor in (write.item, *write.bounds)]
    kept = tuple(operator for operator in body.operators if operator not in skipped)

    def variables(carries: Sequence[Value]) -> list[Value]:
        changed = dict(zip(carried, carries, strict=False))
        return [changed.get(at, value) for at, value in enumerate(initial)]

    def going(carries: Sequence[Value]) -> Value:
        (holds,) = call.inline(test, variables(carries))
        call.require(holds.dtype == BOOL, f"the condition is {holds.type}; expected bool")
        return b.reshape(holds, ())

    def step(inputs: list[Value]) -> list[Value]:
        results = call.inline(Subgraph(body.inputs, tuple(outputs), kept), variables(inputs[1:]))
        return [going(results), *results]

    carries = [initial[at] for at in carried]
    _, *last = control.loop(step, [going(carries), *carries], [], None, call.data_sizes, True)
    final = variables(last)
    for place, at in enumerate(writes):
        items, *bounds = last[len(carried) + 5 * place :][:5]
        final[at] = _filled(call, initial[at], items, bounds)
    return final

"""Loop and Scan. Each becomes one `prim.scan`, unless its body differs from step to step."""

from collections.abc import Callable, Sequence

from onnx import GraphProto

from qnn.dtypes import INT32, INT64
from qnn.errors import GraphError, ModelError, UnsupportedError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.control.branch import truth
from qnn.frontend.onnx.converters.math.reduction import axis_first
from qnn.frontend.onnx.layout import Bound, Laid, b, reshaped, stacked
from qnn.frontend.onnx.registry import converter
from qnn.ir import Graph, Size, Tensor, Value, const, dims
from qnn.ir.graph import nodes_behind
from qnn.ir.node import next_serial
from qnn.ir.rewrite import replay
from qnn.op import prim

#: Exporters write "until the condition fails" as a trip count at least this large.
_ENDLESS = 2**31 - 1
_EARLY = "a Loop that stacks outputs ended before its trip count"


def _alike(x: Value, y: Value) -> bool:
    return (x.dtype, x.rank) == (y.dtype, y.rank) and all(map(dims.may_equal, x.shape, y.shape))


def _scan(
    step: Callable[[list[Value]], list[Value]],
    carries: list[Value],
    sequences: list[Value],
    length: Size,
) -> list[Value]:
    """Like `b.scan`, for a step that may use any outside value. What it can, it computes once."""
    mark = next_serial()
    inputs = [Value(value.type) for value in carries]
    inputs += [Value(Tensor(value.shape[1:], value.type.element)) for value in sequences]
    results = step(inputs)
    if not all(map(_alike, results, carries)):
        raise UnsupportedError("what it carries changes its shape from step to step")
    varying, nodes = set(inputs), []
    for node in nodes_behind(results, mark):
        if varying.intersection(node.inputs):
            varying.update(node.outputs)
            nodes.append(node)
    used = [*(value for node in nodes for value in node.inputs), *results]
    outside = list(dict.fromkeys(x for x in used if x not in varying and x.data is None))
    memo = {value: Value(value.type) for value in outside}
    inputs += memo.values()
    replay(nodes, memo)
    body = Graph(inputs, [memo.get(value, value) for value in results])
    op = prim.Scan(body, length, len(carries), len(sequences))
    return list(op.apply(*carries, *sequences, *outside))


def _tensors(results: Sequence[Bound]) -> list[Value]:
    tensors = [each.plain for each in results if isinstance(each, Laid)]
    if len(tensors) < len(results):
        raise UnsupportedError("it carries a sequence")
    return tensors


def _body(call: OnnxNode, outputs: int, carried: int) -> GraphProto:
    body = call.graph("body")
    if len(body.output) != outputs or not 0 <= carried <= outputs:
        raise ModelError(f"its body has {len(body.output)} outputs; expected {outputs}")
    return body


def _trip_count(call: OnnxNode) -> Size | None:
    if not call.has(0):
        return None
    counts = call.sizes(0)
    if len(counts) != 1:
        raise ModelError(f"the trip count is {list(counts)}; expected one number")
    return (
        None if isinstance(counts[0], int) and counts[0] >= _ENDLESS else dims.maximum(counts[0], 0)
    )


def _rolled(call: OnnxNode, body: GraphProto, start: Value, count: Size) -> list[Value]:
    """Run all `count` steps. Those after the condition has failed change nothing."""
    carries = _tensors([call.bound(at) for at in range(2, call.count)])
    starts = truth(call, start) == 1

    def step(inputs: list[Value]) -> list[Value]:
        running, *old, index = inputs
        # A step only counts while the condition holds, so the body may take that for granted.
        given = [index, const(True), *old]
        more, *results = _tensors(call.scope.run_branch(body, list(map(Laid.of, given))))
        if (truth(call, more) == 1 and starts) or not call.has(1):
            return [running, *results]
        pairs, outputs = zip(results, old, strict=False), results[len(old) :]
        new = [b.select(running, b.reshape(x, y.shape), y) if _alike(x, y) else x for x, y in pairs]
        # Ending early would shorten the stacked outputs, so the gather refuses it.
        stopped = b.cast(running ^ True, INT32)
        outputs = [b.gather(b.reshape(x, (1, *x.shape)), stopped, 0).named(_EARLY) for x in outputs]
        return [running & reshaped(more, ()), *new, *outputs]

    return _scan(step, [reshaped(start, ()), *carries], [b.iota(count, INT64)], count)[1:]


def _unrolled(call: OnnxNode, body: GraphProto, start: Value, count: int | None) -> list[Bound]:
    carried = [call.bound(at) for at in range(2, call.count)]
    steps, condition = list[list[Value]](), start
    while len(steps) != count and (known := truth(call, condition)) != 0:
        if known != 1:
            raise UnsupportedError(
                "its number of steps is known only at run time; it needs a trip count that is "
                "a constant, or follows from shapes (which load(..., shapes=...) can pin)"
            )
        call.scope.count_node()
        given = [Laid.of(const(len(steps), INT64)), Laid.of(const(True)), *carried]
        more, *results = call.scope.run_branch(body, given, f"{len(steps)}/")
        condition = _tensors([more])[0] if call.has(1) else start
        carried, outputs = results[: len(carried)], results[len(carried) :]
        steps.append(_tensors(outputs))
    if not steps and len(carried) < len(call.node.output):
        raise UnsupportedError("it has no steps to stack")
    return [*carried, *(Laid.of(stacked(each, 0)) for each in zip(*steps, strict=True))]


@converter("Loop", folds=False)
def loop(call: OnnxNode) -> Sequence[Value | Bound]:
    body = _body(call, len(call.node.output) + 1, max(call.count - 1, 1))
    start, count = call.optional(1) or const(True), _trip_count(call)
    if count is None:
        if not call.has(1):
            raise ModelError("it never ends")
        return _unrolled(call, body, start, None)
    try:
        return _rolled(call, body, start, count)
    except (GraphError, ModelError, UnsupportedError) as error:
        if not isinstance(count, int):
            raise UnsupportedError(
                f"{error}; to unroll it, pin its {count} steps with load(..., shapes=...)"
            ) from None
    return _unrolled(call, body, start, count)


def _flipped(x: Value, flip: int) -> Value:
    return b.slice(x, 0, x.shape[0] - 1, x.shape[0], -1) if flip and x.shape[0] != 0 else x


@converter("Scan", folds=False)
def scan(call: OnnxNode) -> list[Value | Laid]:
    if call.opset < 9:
        raise UnsupportedError("the form before opset 9 is not supported")
    scanned = call.integer("num_scan_inputs")
    if not 0 < scanned <= call.count:
        raise ModelError(f"num_scan_inputs is {scanned}, but there are {call.count} inputs")
    carried = call.count - scanned
    body = _body(call, len(call.node.output), carried)

    def options(kind: str, count: int) -> list[tuple[int, int]]:
        lists = [call.integers(f"scan_{kind}_{n}", [0] * count) for n in ("axes", "directions")]
        if any(len(each) != count for each in lists):
            raise ModelError(f"the {kind} axes and directions need {count} entries")
        return list(zip(*lists, strict=True))

    sequences = []
    for at, (axis, flip) in enumerate(options("input", scanned), carried):
        sequences.append(_flipped(axis_first(Laid.of(call.value(at)), axis).stored, flip))
    results = _scan(
        lambda inputs: _tensors(call.scope.run_branch(body, list(map(Laid.of, inputs)))),
        [call.value(at) for at in range(carried)],
        sequences,
        sequences[0].shape[0],
    )
    outputs = []
    for x, (axis, flip) in zip(
        results[carried:], options("output", len(results) - carried), strict=True
    ):
        axis = dims.normalize_axis(axis, x.rank)
        outputs.append(Laid(_flipped(x, flip), (axis, *(at for at in range(x.rank) if at != axis))))
    return [*results[:carried], *outputs]

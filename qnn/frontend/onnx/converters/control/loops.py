"""Loop and Scan. Each becomes one `prim.scan`, unless unrolling gives shapes that it would not."""

import contextlib
import math
from collections import Counter
from collections.abc import Sequence

from qnn.dtypes import INT64
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.common import control
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.control.branch import truth
from qnn.frontend.onnx.converters.math.reduction import axis_first
from qnn.frontend.onnx.file import structure
from qnn.frontend.onnx.file.protos import GraphProto
from qnn.frontend.onnx.layout import Bound, Permuted, Stack, b, reshaped, stacked
from qnn.frontend.onnx.registry import converter
from qnn.ir import Size, Value, const, dims
from qnn.op import prim

#: Exporters write "until the condition fails" as a trip count at least this large.
_ENDLESS = 2**31 - 1
#: The most steps that are unrolled only to keep shapes known.
_MOST_UNROLLED = 256


class _EndsEarly(Exception):
    """The body's condition is not always true."""


def _tensors(results: Sequence[Bound]) -> list[Value]:
    tensors = [each.plain for each in results if isinstance(each, Permuted)]
    if len(tensors) < len(results):
        raise UnsupportedError("it carries a sequence, and does more than append to it")
    return tensors


def _body(call: OnnxNode, outputs: int, carried: int) -> GraphProto:
    body = call.graph("body")
    if len(body.output) != outputs or not 0 <= carried <= outputs:
        raise ModelError(f"its body has {len(body.output)} outputs; expected {outputs}")
    return body


def _trip_count(call: OnnxNode) -> Size | Value | None:
    """A size, a value that is known only at run time, or None if there is no bound."""
    if not call.has(0):
        return None
    count = call.value(0)
    if count.dtype != INT64 or not dims.may_equal(dims.product(count.shape), 1):
        raise ModelError(f"the trip count is {count.type}; expected one int64")
    if (entries := call.scope.folder.entries(count)) is None:
        return reshaped(count, ())
    size = dims.maximum(dims.as_size(entries.item()), 0)
    return None if isinstance(size, int) and size >= _ENDLESS and call.has(1) else size


def _appended(call: OnnxNode, body: GraphProto) -> list[int]:
    """The inputs that are empty sequences, to which each step only appends one tensor."""
    reads = Counter(name for node in body.node for name in structure.names_read(node))
    reads.update(each.name for each in body.output)
    inserts = {
        (node.input[0], *node.output)
        for node in body.node
        if node.op_type == "SequenceInsert" and len([*filter(None, node.input)]) == 2
    }
    pairs = zip(range(2, call.count), body.input[2:], body.output[1:], strict=False)
    return [
        at
        for at, old, new in pairs
        if call.bound(at) == [] and (old.name, new.name) in inserts
        if reads[old.name] == reads[new.name] == 1
    ]


def _rolled(
    call: OnnxNode, body: GraphProto, start: Value, count: Size | Value | None
) -> list[Value]:
    """The last carries, then the stacked outputs, then the items that each list is given."""
    lists, sizes = _appended(call, body), call.scope.sizes
    carries = _tensors([call.bound(at) for at in range(2, call.count) if at not in lists])

    def run(index: Value, old: Sequence[Value]) -> list[Value]:
        # A step only runs while the condition holds, so the body may take that for granted.
        given: list[Bound] = list(map(Permuted.of, [index, const(True), *old]))
        for at in lists:
            given.insert(at, [])
        bounds = call.scope.run_branch(body, given)
        items = [x for at in lists if isinstance(found := bounds[at - 1], list) for x in found]
        more, *results = _tensors(
            [*(x for at, x in enumerate(bounds, 1) if at not in lists), *items]
        )
        always = not call.has(1) or truth(call, more) == 1
        return [const(True) if always else reshaped(more, ()), *results]

    def counted(inputs: list[Value]) -> list[Value]:
        more, *results = run(inputs[-1], inputs[:-1])
        if more.data is None or not more.data:
            raise _EndsEarly
        return results

    def bounded(going: Value, index: Value) -> Value:
        return going & b.lt(index, count) if isinstance(count, Value) else going

    def conditional(inputs: list[Value]) -> list[Value]:
        more, *results = run(inputs[1], inputs[2:])
        following = inputs[1] + 1
        return [bounded(more, following), following, *results]

    length, zero = None if isinstance(count, Value) else count, const(0, INT64)
    if length is not None and truth(call, start) == 1:
        with contextlib.suppress(_EndsEarly):
            return control.loop(counted, carries, [b.iota(length, INT64)], length, sizes)
    first = [bounded(reshaped(start, ()), zero), zero, *carries]
    return control.loop(conditional, first, [], length, sizes, conditional=True)[2:]


def _unrolled(
    call: OnnxNode, body: GraphProto, start: Value, count: int | None, most: float = math.inf
) -> list[Bound] | None:
    """None if the steps are not known now, or there are none to stack, or too many."""
    carried = [call.bound(at) for at in range(2, call.count)]
    steps, condition = list[list[Value]](), start
    while len(steps) != count and (known := truth(call, condition)) != 0:
        if known != 1 or len(steps) == most:
            return None
        call.scope.count_node()
        given = [Permuted.of(const(len(steps), INT64)), Permuted.of(const(True)), *carried]
        more, *results = call.scope.run_branch(body, given, f"{len(steps)}/")
        condition = _tensors([more])[0] if call.has(1) else start
        carried, outputs = results[: len(carried)], results[len(carried) :]
        steps.append(_tensors(outputs))
    if not steps and len(carried) < len(call.node.output):
        return None
    return [*carried, *(Permuted.of(stacked(each, 0)) for each in zip(*steps, strict=True))]


def _opens_sizes(results: Sequence[Value]) -> bool:
    """Whether the loop, if one is left, has shapes that only running it would tell."""
    for op in (x.node.op for x in results if x.node):
        if isinstance(op, prim.Scan):
            stacks = len(op.body.outputs) > op.carries
            return bool(op.growing or op.body.defined_sizes or (op.steps and stacks))
    return False


@converter("Loop", folds=False)
def loop(call: OnnxNode) -> Sequence[Value | Bound]:
    body = _body(call, len(call.node.output) + 1, max(call.count - 1, 1))
    start, count = call.optional(1) or const(True), _trip_count(call)
    if count is None and not call.has(1):
        raise ModelError("it never ends")
    truth(call, start)
    if not isinstance(count, int | None):
        return _with_lists(call, body, _rolled(call, body, start, count))
    has_lists = any(isinstance(call.bound(at), list) for at in range(2, call.count))
    if has_lists and (unrolled := _unrolled(call, body, start, count)):
        return unrolled
    try:
        results = _rolled(call, body, start, count)
    except (ModelError, UnsupportedError):
        # As when the body needs the step's number as a constant.
        if (unrolled := _unrolled(call, body, start, count)) is None:
            raise
        return unrolled
    if _opens_sizes(results):
        # A step that fails is an error only if the call comes to it.
        with contextlib.suppress(ModelError, UnsupportedError):
            if unrolled := _unrolled(call, body, start, count, _MOST_UNROLLED):
                return unrolled
    return _with_lists(call, body, results)


def _with_lists(call: OnnxNode, body: GraphProto, results: list[Value]) -> list[Value | Bound]:
    """What `_rolled` gives, in the node's order."""
    lists = _appended(call, body)
    tensors = len(results) - len(lists)
    ordered: list[Value | Bound] = [*results[:tensors]]
    for at, items in zip(lists, results[tensors:], strict=True):
        ordered.insert(at - 2, Stack(items))
    return ordered


def _flipped(x: Value, flip: int) -> Value:
    return b.slice(x, 0, x.shape[0] - 1, x.shape[0], -1) if flip and x.shape[0] != 0 else x


@converter("Scan", folds=False)
def scan(call: OnnxNode) -> list[Value | Permuted]:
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
        sequences.append(_flipped(axis_first(Permuted.of(call.value(at)), axis).stored, flip))
    results = control.loop(
        lambda inputs: _tensors(call.scope.run_branch(body, list(map(Permuted.of, inputs)))),
        [call.value(at) for at in range(carried)],
        sequences,
        sequences[0].shape[0],
        call.scope.sizes,
    )
    outputs = []
    for x, (axis, flip) in zip(
        results[carried:], options("output", len(results) - carried), strict=True
    ):
        axis = dims.normalize_axis(axis, x.rank)
        outputs.append(
            Permuted(_flipped(x, flip), (axis, *(at for at in range(x.rank) if at != axis)))
        )
    return [*results[:carried], *outputs]

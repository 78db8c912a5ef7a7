"""Sequences of tensors: a list of them, or one stack if their number is open."""

from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.common.operands import as_scalar
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.layout import Permuted, Stack, b, joined, stacked
from qnn.frontend.onnx.registry import converter
from qnn.ir import Size, Value, dims
from qnn.ir.node import next_serial
from qnn.resources import limits


def _position(call: OnnxNode, index: int, length: int, default: int | None = None) -> int:
    """A position from the front. Only an insertion may be at the very end."""
    position, last = call.scalar(index, default), length - (call.op_type != "SequenceInsert")
    if not isinstance(position, int) or not -length <= position <= last:
        raise ModelError(f"the position {position} is outside a sequence of {length}")
    return position + length * (position < 0)


@converter("SequenceEmpty", "SequenceConstruct", ignores=("dtype",), folds=False)
def construct(call: OnnxNode) -> list[list[Permuted]]:
    return [[call.laid(at) for at in range(call.count)]]


@converter("SequenceInsert", folds=False)
def insert(call: OnnxNode) -> list[list[Permuted]]:
    items = call.sequence(0)
    at = _position(call, 2, len(items), len(items))
    return [[*items[:at], call.laid(1), *items[at:]]]


@converter("SequenceErase", folds=False)
def erase(call: OnnxNode) -> list[list[Permuted]]:
    items = call.sequence(0)
    at = _position(call, 1, len(items), -1)
    return [items[:at] + items[at + 1 :]]


@converter("SequenceAt", folds=False)
def item(call: OnnxNode) -> Permuted:
    found, at = call.bound(0), call.entry(1)
    if not isinstance(found, Stack):
        items = call.sequence(0)
        if isinstance(at, int) or not items:
            return items[_position(call, 1, len(items))]
        if len({x.shape for x in items}) > 1:
            raise UnsupportedError("it picks at run time among tensors of different shapes")
        found = Stack(stacked([x.plain for x in items], 0))
    index, count = as_scalar(at), as_scalar(found.items.shape[0])
    return Permuted.of(b.gather(found.items, b.select(b.lt(index, 0), index + count, index), 0))


@converter("SequenceLength", folds=False)
def length(call: OnnxNode) -> Value:
    found, mark = call.bound(0), next_serial()
    count = found.items.shape[0] if isinstance(found, Stack) else len(call.sequence(0))
    return call.scope.folder.fold(as_scalar(count), mark)


def _lengths(call: OnnxNode, whole: Size) -> list[Size]:
    given = call.sizes(1) if call.has(1) else (1,)
    if call.has(1) and call.value(1).rank == 1:
        if not dims.may_equal(sum(given), whole):
            raise ModelError(f"{whole} entries do not split into {list(given)}")
        return list(given)
    if not dims.is_static((whole, *given)):
        raise UnsupportedError(f"the number of parts depends on {whole}; pin it with shapes=")
    total, each, *others = dims.static((whole, *given, *[0] * (not given)))
    if each < 1 or others:
        raise ModelError(f"cannot split into parts of {list(given)}")
    limits.check("nodes", total // each, "the split")
    return [min(each, total - start) for start in range(0, total, each)]


@converter("SplitToSequence", folds=False)
def split(call: OnnxNode) -> list[list[Permuted] | Stack]:
    x, axis = call.laid(0), call.integer("axis", 0)
    at, keep = x.position(axis), call.flag("keepdims", True) or call.has(1)
    if not isinstance(x.stored.shape[at], int) and not call.has(1):
        axis = dims.normalize_axis(axis, x.rank)
        others = [each for each in range(x.rank) if each != axis]
        items = b.transpose(x.plain, [axis, *others])
        kept = (*items.shape[: axis + 1], *[1] * keep, *items.shape[axis + 1 :])
        return [Stack(b.reshape(items, kept))]
    parts, start = [], dims.as_size(0)
    for size in _lengths(call, x.stored.shape[at]):
        part = b.slice(x.stored, at, start, size)
        rest = part.shape[:at] + part.shape[at + 1 :]
        parts.append(x.like(part) if keep else Permuted(b.reshape(part, rest), x.without([axis])))
        start += size
    return [parts]


def _unstacked(items: Value, axis: int, new_axis: bool) -> Value:
    axis = dims.normalize_axis(axis, items.rank - (not new_axis))
    x = b.transpose(items, [*range(1, axis + 1), 0, *range(axis + 1, items.rank)])
    if new_axis:
        return x
    return b.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


@converter("ConcatFromSequence", folds=False)
def concat(call: OnnxNode) -> Value | Permuted:
    if isinstance(found := call.bound(0), Stack):
        return _unstacked(found.items, call.integer("axis"), call.flag("new_axis"))
    items, axis = call.sequence(0), call.integer("axis")
    if not items:
        raise ModelError("the sequence is empty")
    if call.flag("new_axis"):
        return stacked([x.plain for x in items], dims.normalize_axis(axis, items[0].rank + 1))
    return joined(items, axis)

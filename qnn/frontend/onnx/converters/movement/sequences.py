"""Sequences of tensors. They exist only while importing, so their length must be known then."""

from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.layout import Laid, b, joined, stacked
from qnn.frontend.onnx.registry import converter
from qnn.ir import Size, Value, const, dims
from qnn.resources import limits


def _position(call: OnnxNode, index: int, length: int, default: int | None = None) -> int:
    """A position from the front. Only an insertion may be at the very end."""
    position, last = call.scalar(index, default), length - (call.op_type != "SequenceInsert")
    if not isinstance(position, int) or not -length <= position <= last:
        raise ModelError(f"the position {position} is outside a sequence of {length}")
    return position + length * (position < 0)


@converter("SequenceEmpty", "SequenceConstruct", ignores=("dtype",), folds=False)
def construct(call: OnnxNode) -> list[list[Laid]]:
    return [[call.laid(at) for at in range(call.count)]]


@converter("SequenceInsert", folds=False)
def insert(call: OnnxNode) -> list[list[Laid]]:
    items = call.sequence(0)
    at = _position(call, 2, len(items), len(items))
    return [[*items[:at], call.laid(1), *items[at:]]]


@converter("SequenceErase", folds=False)
def erase(call: OnnxNode) -> list[list[Laid]]:
    items = call.sequence(0)
    at = _position(call, 1, len(items), -1)
    return [items[:at] + items[at + 1 :]]


@converter("SequenceAt", folds=False)
def item(call: OnnxNode) -> Laid:
    items = call.sequence(0)
    return items[_position(call, 1, len(items))]


@converter("SequenceLength", folds=False)
def length(call: OnnxNode) -> Value:
    return const(len(call.sequence(0)), "int64")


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
def split(call: OnnxNode) -> list[list[Laid]]:
    x, axis = call.laid(0), call.integer("axis", 0)
    at, keep = x.position(axis), call.flag("keepdims", True) or call.has(1)
    parts, start = [], dims.as_size(0)
    for size in _lengths(call, x.stored.shape[at]):
        part = b.slice(x.stored, at, start, size)
        rest = part.shape[:at] + part.shape[at + 1 :]
        parts.append(x.like(part) if keep else Laid(b.reshape(part, rest), x.without([axis])))
        start += size
    return [parts]


@converter("ConcatFromSequence", folds=False)
def concat(call: OnnxNode) -> Value | Laid:
    items, axis = call.sequence(0), call.integer("axis")
    if not items:
        raise ModelError("the sequence is empty")
    if call.flag("new_axis"):
        return stacked([x.plain for x in items], dims.normalize_axis(axis, items[0].rank + 1))
    return joined(items, axis)

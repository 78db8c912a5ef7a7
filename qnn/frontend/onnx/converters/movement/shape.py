"""Constants, shapes, and ops that only relabel or repeat elements."""

import math

from qnn.dtypes import FLOAT32, INT64
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.common import operands, symbolic
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.file import constants
from qnn.frontend.onnx.layout import Permuted, b, channels_last, reshaped
from qnn.frontend.onnx.registry import converter
from qnn.ir import Dim, Shape, Size, Tensor, Value, broadcast, const, dims
from qnn.op import nn, prim


@converter("Constant")
def constant(call: OnnxNode) -> Value:
    match list(call.attributes):
        case ["value"]:
            return const(call.tensor("value"))
        case ["value_float" as name]:
            return const(call.number(name), FLOAT32)
        case ["value_floats" as name]:
            return const(call.numbers(name), FLOAT32)
        case ["value_int" as name]:
            return const(call.integer(name), INT64)
        case ["value_ints" as name]:
            return const(call.integers(name), INT64)
    raise UnsupportedError(f"it has the attributes {list(call.attributes)}; takes one dense number")


@converter("ConstantOfShape")
def filled(call: OnnxNode) -> Value:
    fill = const(call.tensor("value")) if "value" in call.attributes else const(0, FLOAT32)
    return b.broadcast(reshaped(fill, ()), call.counts(0))


@converter("Shape")
def shape_of(call: OnnxNode) -> Value:
    shape = call.laid(0).shape
    return prim.Sizes(shape[call.integer("start", 0) : call.integer("end", len(shape))])()


@converter("Size")
def size_of(call: OnnxNode) -> Value:
    return b.reshape(prim.Sizes([dims.product(call.laid(0).shape)])(), ())


@converter("Range", ignores=("stash_type",))
def arange(call: OnnxNode) -> Value:
    given = [reshaped(call.value(at), ()) for at in range(3)]
    start, _, delta = given
    if any(each.dtype != start.dtype for each in given) or delta.data == 0:
        raise ModelError("takes three scalars of one type, and a step that is not 0")
    known = delta.data is not None and all(call.scope.folder.knows(call.value(at)) for at in (0, 1))
    count = _known_length(call) if known else operands.range_length(call.scope.sizes, given)
    return b.iota(count, start.dtype) * delta + start


def _known_length(call: OnnxNode) -> Size:
    bounds, step = [*call.symbols(0), *call.symbols(1)], call.scalar(2)
    if call.value(0).dtype.kind != "f":
        length = bounds[1] - bounds[0] if step > 0 else bounds[0] - bounds[1]
        count = (length + abs(step) - 1) // abs(step)
    elif not all(symbolic.is_open(each) or math.isfinite(each) for each in (*bounds, step)):
        raise ModelError(f"the range from {bounds[0]} to {bounds[1]} by {step} is not finite")
    else:
        span = dims.formula("sub", "float64", bounds[1], bounds[0])
        steps = dims.formula("div", "float64", span, step)
        count = dims.truncated(dims.formula("ceil", "float64", steps))
    return dims.maximum(count, 0)


def _unless_zero(entry: operands.Entry, size: Size) -> operands.Entry:
    if isinstance(entry, Value):
        return b.select(b.eq(entry, 0), b.size(size, INT64), entry)
    return size if entry == 0 else entry


def _with_empty_axes_copied(entries: list[operands.Entry], shape: Shape) -> list[operands.Entry]:
    """An open size that comes to 0 copies its axis too, which gives another empty tensor.

    Only outputs heed that, since it would keep the sizes of later nodes from cancelling.
    """
    exact = [
        entry + size * symbolic.less(entry, 1)
        if isinstance(entry, Dim) and entry != size
        else entry
        for entry, size in zip(entries, shape, strict=False)
    ] + entries[len(shape) :]
    sizes = [entry for entry in exact if not isinstance(entry, Value)]
    if exact == entries or len(sizes) < len(exact) or sizes.count(-1) > 1:
        return exact
    rest = dims.product(shape) // dims.maximum(-dims.product(sizes), 1)
    return [rest if size == -1 else size for size in sizes]


@converter("Reshape")
def reshape(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    entries: list[operands.Entry]
    entries = call.entries(1) if call.opset >= 5 else list(call.integers("shape"))
    if not call.flag("allowzero"):
        if 0 in entries[x.rank :]:
            raise ModelError(f"the shape {entries} copies an axis that {x.shape} lacks")
        entries[: x.rank] = map(_unless_zero, entries, x.shape)
        if -1 in entries and call.node.output[0] in call.scope.source.outputs:
            entries = _with_empty_axes_copied(entries, x.shape)
    data, (*shape,) = operands.reshape_target(call.scope.sizes, x.stored, entries)
    x = x if data is x.stored else x.like(data)
    batch = call.scope.source.batch
    if batch is not None and shape[:1] == [1] and x.shape[:1] == (batch,):
        shape[0] = batch
    return x.reshaped(prim.Reshape(shape).infer(Tensor(x.shape, x.stored.dtype)).shape)


@converter("Flatten")
def flatten(call: OnnxNode) -> Permuted:
    x, axis = call.laid(0), call.integer("axis", 1)
    axis = axis if axis == x.rank else dims.normalize_axis(axis, x.rank)
    return x.reshaped((dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@converter("Squeeze")
def squeeze(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    axes = call.listed("axes", 1)
    if not axes:
        axes = tuple(axis for axis, size in enumerate(x.shape) if size == 1)
        if not dims.is_static(x.shape):
            condition = dims.product(size - 1 for size in x.shape if not isinstance(size, int))
            complaint = (
                "a Squeeze without axes drops an open size of 1, which changes the rank; "
                "pin it with load(..., shapes=...)"
            )
            x = x.like(nn.Assume(condition, complaint)(x.stored))
    gone = set(map(x.position, axes))
    if not all(dims.may_equal(x.stored.shape[at], 1) for at in gone):
        raise ModelError(f"the axes {list(axes)} of the shape {x.shape} are not all 1")
    shape = [size for at, size in enumerate(x.stored.shape) if at not in gone]
    return Permuted(reshaped(x.stored, shape), x.without(axes))


@converter("Unsqueeze")
def unsqueeze(call: OnnxNode) -> Permuted:
    x, listed = call.laid(0), call.listed("axes", 1)
    if listed is None:
        raise ModelError("the axes are missing")
    axes = {dims.normalize_axis(axis, x.rank + len(listed)) for axis in listed}
    if len(axes) < len(listed):
        raise ModelError(f"the axes {list(listed)} are not distinct")
    shape = list(x.shape)
    for axis in sorted(axes):
        shape.insert(axis, 1)
    return x.reshaped(tuple(shape))


@converter("Transpose")
def transpose(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    return x.transposed(call.integers("perm", range(x.rank)[::-1]))


@converter("Expand")
def expand(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    shape = broadcast(x.shape, call.counts(1))
    if len(shape) > x.rank:
        return Permuted.of(b.broadcast(x.plain, shape))
    return x.like(b.broadcast(x.stored, x.by_position(shape, 1)))


@converter("Tile")
def tile(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    return x.like(nn.Tile(x.by_position(call.counts(1), 1))(x.stored))


@converter("DepthToSpace", "SpaceToDepth")
def trade_depth_and_space(call: OnnxNode) -> Permuted:
    move = nn.DepthToSpace if call.op_type == "DepthToSpace" else nn.SpaceToDepth
    op = move(call.integer("blocksize"), call.choice("mode", "DCR", "CRD") == "DCR")
    return Permuted(op(call.laid(0).arranged(channels_last(4))), channels_last(4))


def _diagonals(rows: Size, columns: Size) -> Value:
    """Each cell's column less its row."""
    return b.iota(columns, INT64) - b.reshape(b.iota(rows, INT64), (rows, 1))


@converter("Trilu", "com.microsoft.Trilu")
def triangle(call: OnnxNode) -> Value:
    x = call.value(0)
    if x.rank < 2:
        raise ModelError(f"the data has the shape {x.shape}; expected matrices")
    k = reshaped(call.value(1), ()) if call.has(1) else 0
    kept = (b.ge if call.flag("upper", True) else b.le)(_diagonals(*x.shape[-2:]), k)
    return b.select(kept, x, 0)


@converter("EyeLike")
def eye(call: OnnxNode) -> Value:
    x, code = call.laid(0), call.integer("dtype", 0)
    if x.rank != 2:
        raise ModelError(f"the data has the shape {x.shape}; expected a matrix")
    ones = b.eq(_diagonals(*x.shape), call.integer("k", 0))
    return b.cast(ones, constants.element_type(code) if code else x.stored.dtype)

"""Gathers and scatters. Every index is checked when the model runs."""

from qnn.dtypes import INT32, INT64
from qnn.errors import ModelError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.layout import Permuted, b, folded, reshaped
from qnn.frontend.onnx.registry import converter
from qnn.ir import Op, Size, Value, const, dims
from qnn.op import nn
from qnn.op.nn.movement.indices import from_front as counted_from_front
from qnn.op.prim.scatter import Combination

_RENAMED: dict[str, Combination] = {"add": "sum", "mul": "prod"}


def from_front(indices: Value, size: Size) -> Value:
    """Indices that may count from the back. One that is out of range stays as it is."""
    if indices.dtype not in (INT32, INT64):
        raise ModelError(f"the indices are {indices.type}; expected int32 or int64")
    if indices.data is not None and isinstance(size, int):
        outside = (indices.data < -size) | (indices.data >= size)
        if outside.any():
            index = indices.data[outside][0]
            raise ModelError(f"the index {index} is out of range for {size} entries")
        return const(indices.data.astype(INT64) % max(size, 1))
    if indices.data is not None and (indices.data >= 0).all():
        return indices
    return counted_from_front(b, indices, size)


@converter("Gather")
def gather(call: OnnxNode) -> Permuted:
    x, indices = call.laid(0), call.value(1)
    axis = dims.normalize_axis(call.integer("axis", 0), x.rank)
    at, size = x.position(axis), x.shape[axis]
    checked = from_front(indices, size)
    if indices.rank == 0 and indices.data is not None:
        index = int(indices.data)
        entry = b.slice(x.stored, at, index + size * (index < 0), 1)
        return Permuted(
            b.reshape(entry, entry.shape[:at] + entry.shape[at + 1 :]), x.without([axis])
        )
    shifted = [n if n is None or n < axis else n + indices.rank - 1 for n in x.order]
    order = (*shifted[:at], *range(axis, axis + indices.rank), *shifted[at + 1 :])
    return Permuted(b.gather(x.stored, checked, at), order)


@converter("GatherElements")
def gather_elements(call: OnnxNode) -> Value:
    return nn.GatherElements(call.integer("axis", 0), from_back=True)(call.value(0), call.value(1))


@converter("GatherND")
def gather_nd(call: OnnxNode) -> Value:
    op = nn.GatherND(batch_dims=call.integer("batch_dims", 0), from_back=True)
    return op(call.value(0), call.value(1))


def _reduction(call: OnnxNode) -> Combination:
    chosen: Combination = call.choice("reduction", "none", "add", "mul", "max", "min")
    return _RENAMED.get(chosen, chosen)


def _scattered(call: OnnxNode, op: Op) -> Value:
    """The results of QuantizeLinear are plain integers here, whatever their scales."""
    return op(b.raw(call.value(0)), call.value(1), b.raw(call.value(2)))


@converter("ScatterElements", "Scatter")
def scatter_elements(call: OnnxNode) -> Value:
    op = nn.ScatterElements(call.integer("axis", 0), _reduction(call), from_back=True)
    return _scattered(call, op)


@converter("ScatterND")
def scatter_nd(call: OnnxNode) -> Value:
    return _scattered(call, nn.ScatterND(_reduction(call), from_back=True))


@converter("OneHot")
def one_hot(call: OnnxNode) -> Value:
    indices, values = b.cast(call.value(0), INT64), reshaped(call.value(2), (2,))
    if call.value(1).dtype.kind != "f":
        depths = call.counts(1)
    else:
        depths = (call.scope.sizes.define(folded(b.cast(reshaped(call.value(1), ()), INT64))),)
    if len(depths) != 1:
        raise ModelError(f"the depth is {list(depths)}; expected one number")
    off, on = (folded(b.gather(values, at, 0)) for at in range(2))
    return nn.OneHot(depths[0], call.integer("axis", -1), from_back=True)(indices, on, off)


@converter("ReverseSequence")
def reverse_sequence(call: OnnxNode) -> Value:
    op = nn.ReverseSequence(call.integer("time_axis", 0), call.integer("batch_axis", 1))
    return op(call.value(0), reshaped(call.value(1), (dims.product(call.value(1).shape),)))

"""NonZero, Compress and Unique, whose data decides how many results they have."""

from qnn.dtypes import BOOL, INT64
from qnn.errors import ModelError
from qnn.frontend.common import selection
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.layout import Permuted, b
from qnn.frontend.onnx.registry import converter
from qnn.ir import Value, dims
from qnn.op import prim


@converter("NonZero")
def non_zero(call: OnnxNode) -> Value | Permuted:
    """Before opset 11 had Range, exporters counted by finding the ones in a list of ones."""
    x = source = call.value(0)
    while source.node and isinstance(source.node.op, prim.Broadcast | prim.Cast | prim.Reshape):
        source = source.node.inputs[0]
    if x.rank == 1 and source.data is not None and (source.data == 1).all():
        return b.reshape(b.iota(x.shape[0], INT64), (1, *x.shape))
    return Permuted(selection.true_coordinates(call.scope.sizes, x), (1, 0))


def _along_axis(call: OnnxNode) -> tuple[Value, int]:
    """The data and the axis. Without an axis, the data is flattened."""
    x = call.value(0)
    if "axis" in call.attributes:
        return x, dims.normalize_axis(call.integer("axis"), x.rank)
    return b.reshape(x, (dims.product(x.shape),)), 0


@converter("Compress")
def compress(call: OnnxNode) -> Value:
    (x, axis), condition = _along_axis(call), call.value(1)
    if condition.rank != 1 or condition.dtype != BOOL:
        raise ModelError(f"the condition is {condition.type}; expected a list of bool")
    condition = b.slice(condition, 0, 0, dims.minimum(condition.shape[0], x.shape[axis]))
    return b.gather(x, selection.true_positions(call.scope.sizes, condition), axis)


@converter("Unique")
def unique(call: OnnxNode) -> list[Value]:
    return selection.unique(call.scope.sizes, *_along_axis(call), call.flag("sorted", True))

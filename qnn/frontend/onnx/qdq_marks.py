"""Records which operator moved a float tensor, since ONNX Runtime's QDQ fusions depend on it."""

from qnn.dtypes import FLOAT32
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.layout import Permuted
from qnn.ir import dims
from qnn.op import nn
from qnn.transform.pairing import Moved

#: ONNX Runtime drops these when they do nothing, before it looks for pairs.
_DROPPED = ("Cast", "CastLike", "Dropout", "Expand", "Identity")


def marked(call: OnnxNode, result: Permuted, since: int) -> Permuted:
    """The node's result, marked if the ops made after the serial `since` only moved it."""
    value = result.stored
    if value.dtype != FLOAT32 or value.data is not None:
        return result
    while value.node is not None and value.serial > since:
        # A mark here is from within a function or a branch.
        if not value.node.op.shares_parameters or isinstance(value.node.op, Moved):
            return result
        value = value.node.inputs[0]
    if call.op_type in _DROPPED and result.shape == call.laid(0).shape:
        return result
    mark = Moved(operator=call.op_type, padding=_zero_padding(result))
    return result.like(mark(result.stored).named(result.stored.name))


def _zero_padding(result: Permuted) -> tuple[int, ...] | None:
    op = result.stored.node.op if result.stored.node else None
    if not isinstance(op, nn.Pad) or (op.mode, op.value) != ("constant", 0):
        return None
    if result.rank not in (3, 4) or not all(map(dims.is_static, op.widths)):
        return None
    batch, channels, *image = (
        dims.static(op.widths[result.position(axis)]) for axis in range(result.rank)
    )
    (top, bottom), (left, right) = [(0, 0), *image][-2:]
    return None if any((*batch, *channels)) else (top, left, bottom, right)

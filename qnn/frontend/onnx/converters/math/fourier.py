"""DFT and STFT."""

from qnn.errors import ModelError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.layout import Permuted, b, reshaped
from qnn.frontend.onnx.registry import converter
from qnn.ir import Size, Value, dims
from qnn.op import nn


def _number(call: OnnxNode, index: int, default: Size) -> int:
    return dims.static([dims.product(call.sizes(index)) if call.has(index) else default])[0]


@converter("DFT")
def transform(call: OnnxNode) -> Permuted:
    x, inverse, onesided = call.laid(0), call.flag("inverse"), call.flag("onesided")
    given = _number(call, 2, -2) if call.opset >= 20 else call.integer("axis", 1)
    axis = dims.normalize_axis(given, x.rank)
    order = (*(at for at in range(x.rank - 1) if at != axis), axis, x.rank - 1)
    size = x.shape[axis]
    length = _number(call, 1, 2 * (size - 1) if inverse and onesided else size)
    return Permuted(nn.Dft(length, inverse, onesided)(x.arranged(order)), order)


@converter("STFT")
def short_time_transform(call: OnnxNode) -> Value:
    x, window = call.value(0), call.optional(2)
    if x.rank not in (2, 3):
        raise ModelError(f"the signal has the shape {x.shape}; expected (batch, length, 1 or 2)")
    x = b.reshape(x, (*x.shape[:2], dims.product(x.shape[2:])))
    length = _number(call, 3, dims.product(window.shape) if window else x.shape[1])
    op = nn.Stft(length, _number(call, 1, 0), call.flag("onesided", True))
    return op(x, reshaped(window, (length,))) if window else op(x)

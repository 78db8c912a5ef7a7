"""ONNX Runtime's own operators on quantized tensors, other than the products."""

from qnn.dtypes import INT8
from qnn.errors import ModelError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.layers.geometry import read_window
from qnn.frontend.onnx.converters.layers.normalization import along_rows
from qnn.frontend.onnx.converters.layers.pool import spatial_positions
from qnn.frontend.onnx.converters.math.arithmetic import elementwise
from qnn.frontend.onnx.converters.quantized.parameters import fixed_qtype, typed
from qnn.frontend.onnx.layout import Permuted, b, channels_last, common_order
from qnn.frontend.onnx.registry import converter
from qnn.ir import QType, Value
from qnn.op import nn
from qnn.op.compat.onnxruntime.activation import Squash
from qnn.op.compat.onnxruntime.arithmetic import SignedAdd, SignedMul
from qnn.op.compat.onnxruntime.pooling import SignedAvgPool2d
from qnn.op.compat.onnxruntime.steps import EVEN
from qnn.op.quantized import arithmetic, pooling
from qnn.op.quantized.movement import Concatenate
from qnn.op.quantized.quantization import Quantize, dequantize
from qnn.op.quantized.softmax import Softmax


def _operand(call: OnnxNode, index: int) -> Permuted:
    """An input, under the scale and the zero point that follow it."""
    x = call.laid(index)
    return x.like(typed(x.stored, fixed_qtype(call, index + 1, x.stored.dtype)))


def _unary(call: OnnxNode) -> tuple[Permuted, QType]:
    x = _operand(call, 0)
    return x, fixed_qtype(call, 3, x.stored.dtype)


@converter("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def binary(call: OnnxNode) -> Permuted:
    x, y = _operand(call, 0), _operand(call, 3)
    out = fixed_qtype(call, 6, x.stored.dtype)
    adds = call.op_type == "QLinearAdd"
    unsigned, signed = (arithmetic.Add, SignedAdd) if adds else (arithmetic.Mul, SignedMul)
    return elementwise((signed if out.dtype == INT8 else unsigned)(out, EVEN), x, y)


@converter("com.microsoft.QLinearSigmoid")
def sigmoid(call: OnnxNode) -> Permuted:
    x, out = _unary(call)
    return x.like(Squash("sigmoid", out)(x.stored))


@converter("com.microsoft.QLinearLeakyRelu")
def leaky_relu(call: OnnxNode) -> Permuted:
    x, out = _unary(call)
    leaky = nn.LeakyRelu(call.number("alpha", 0.01))
    return x.like(Quantize(out, EVEN)(leaky(dequantize(x.stored))))


@converter("com.microsoft.QLinearSoftmax")
def softmax(call: OnnxNode) -> Permuted:
    x, out = _unary(call)
    flatten = call.integer("opset") < 13
    axis = call.integer("axis", 1 if flatten else -1)
    return along_rows(x, axis, flatten, Softmax(out, rounding=EVEN))


def _image(call: OnnxNode) -> tuple[Permuted, QType, list[int]]:
    """The data with its channels second, the result's type, and the way back to the file's axes."""
    x, out = _unary(call)
    if not call.flag("channels_last") or x.rank < 3:
        return x, out, list(range(x.rank))
    return x.transposed((0, x.rank - 1, *range(1, x.rank - 1))), out, [0, *range(2, x.rank), 1]


@converter("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(call: OnnxNode) -> Permuted:
    x, out, axes = _image(call)
    return x.like(pooling.Mean(spatial_positions(x), out, True, EVEN)(x.stored)).transposed(axes)


@converter("com.microsoft.QLinearAveragePool")
def average_pool(call: OnnxNode) -> Permuted:
    x, out, axes = _image(call)
    window = read_window(call, x)
    kind = SignedAvgPool2d if out.dtype == INT8 else pooling.AvgPool2d
    geometry = window.size, window.strides, window.padding, window.dilation
    op = kind(*geometry, out=out, rounding=EVEN, count_padding=call.flag("count_include_pad"))
    return Permuted(op(x.nhwc), channels_last(x.rank)).transposed(axes)


@converter("com.microsoft.QLinearConcat")
def concat(call: OnnxNode) -> Permuted:
    if call.count < 5 or call.count % 3 != 2:
        raise ModelError(f"it has {call.count} inputs; expected 2, and then 3 for each tensor")
    parts = [_operand(call, index) for index in range(2, call.count, 3)]
    order = common_order(parts)
    values = [part.arranged(order) for part in parts]
    axis = Permuted(values[0], order).position(call.integer("axis"))
    return Permuted(Concatenate(axis, fixed_qtype(call, 0, values[0].dtype), EVEN)(*values), order)


@converter("com.microsoft.QLinearWhere")
def where(call: OnnxNode) -> Permuted:
    x, y = _operand(call, 1), _operand(call, 4)
    out = fixed_qtype(call, 7, x.stored.dtype)

    def select(condition: Value, *choices: Value) -> Value:
        alike = (c if c.qtype == out else Quantize(out, EVEN)(dequantize(c)) for c in choices)
        return typed(b.select(condition, *alike), out)

    return elementwise(select, call.laid(0), x, y)

"""The quantized forms that serve every arithmetic."""

from qnn.ir import Op, Value, dims
from qnn.op import nn, prim
from qnn.op.forms import Answer, FormBuilder, are_activations, quantized_form
from qnn.op.nn.reduction import sorted_axes
from qnn.op.quantized import arithmetic, pooling
from qnn.op.quantized.clipping import Clip
from qnn.op.quantized.layers import linear
from qnn.op.quantized.layers.conv_transpose import Conv2dTranspose
from qnn.op.quantized.layers.matmul import BatchMatmul
from qnn.op.quantized.movement import Concatenate, Pad
from qnn.op.quantized.softmax import Softmax
from qnn.op.quantized.table import FLOAT_OPS, Unary

_AS_WRITTEN = "the file's runtime computes it in float"
_MOVES = (prim.Reshape, prim.Transpose, prim.Slice, prim.Broadcast, prim.Gather, nn.ResizeNearest)


@quantized_form(*_MOVES, role="shared", any_operands=True)
def move_integers(b: FormBuilder, op: Op, x: Value, *indices: Value) -> Answer:
    if x.qtype is None or (x.dtype not in linear.NARROW and x.data is None):
        return b.decline("takes 8 or 16 bits, or a quantized constant")
    return op(x, *indices)


@quantized_form(prim.Identity, role="shared")
def rename_integers(b: FormBuilder, op: Op, x: Value) -> Answer:
    return b.decline(_AS_WRITTEN) if b.recognizing else prim.Identity(x.qtype)(x)


@quantized_form(nn.Pad, role="shared")
def pad_integers(b: FormBuilder, op: nn.Pad, x: Value) -> Answer:
    if op.mode != "constant":
        return op(x)
    if op.value == 0 or not b.recognizing:
        return Pad(op.widths, op.value)(x)
    return b.decline("the border is not zero")


@quantized_form(prim.Concat, role="shared")
def join_integers(b: FormBuilder, op: prim.Concat, *parts: Value) -> Answer:
    if len({x.qtype for x in parts}) == 1:
        return op(*parts)
    return Concatenate(op.axis, b.out, b.rounding)(*parts)


@quantized_form(nn.MaxPool2d, role="shared")
def pick_greatest_integers(b: FormBuilder, op: nn.MaxPool2d, x: Value) -> Answer:
    return pooling.MaxPool2d(op.size, op.strides, op.padding, op.dilation)(x)


@quantized_form(nn.Relu, nn.Clip, role="shared")
def clip_integers(b: FormBuilder, op: Op, x: Value) -> Answer:
    """The clip stays even where saturation does its work, so that both tensors keep a name."""
    if b.recognizing:
        return b.decline(_AS_WRITTEN)
    return Clip(min(op.low, op.high), op.high)(x) if isinstance(op, nn.Clip) else Clip(0.0)(x)


@quantized_form(nn.Add, nn.Sub, nn.Mul)
def combine_integers(b: FormBuilder, op: Op, x: Value, y: Value) -> Answer:
    kinds = {"nn.add": arithmetic.Add, "nn.sub": arithmetic.Sub, "nn.mul": arithmetic.Mul}
    return kinds[op.name](b.out, b.rounding)(x, y)


@quantized_form(nn.AveragePool2d)
def average_windows(b: FormBuilder, op: nn.AveragePool2d, x: Value) -> Answer:
    if any(op.counted) and any(op.uncounted):
        return b.decline("only a part of the padding counts")
    geometry, counts = (op.size, op.strides, op.padding, op.dilation), any(op.counted)
    return pooling.AvgPool2d(*geometry, out=b.out, rounding=b.rounding, count_padding=counts)(x)


@quantized_form(nn.Mean)
def average_axes(b: FormBuilder, op: nn.Mean, x: Value) -> Answer:
    return pooling.Mean(sorted_axes(op.axes, x.rank), b.out, op.keepdims, b.rounding)(x)


@quantized_form(nn.Softmax)
def normalize_powers(b: FormBuilder, op: nn.Softmax, x: Value) -> Answer:
    return Softmax(b.out, op.axis, rounding=b.rounding)(x)


@quantized_form(nn.Elu, nn.Gelu, nn.HardSwish, nn.Sigmoid, nn.Silu, nn.Softplus, nn.Tanh)
@quantized_form(nn.Abs, nn.Cos, nn.Erf, nn.Exp, nn.Log, nn.Rsqrt, nn.Sin, nn.Sqrt, role="fragile")
def tabulate_function(b: FormBuilder, op: Op, x: Value) -> Answer:
    function = next((name for name, each in FLOAT_OPS.items() if each == op), None)
    if b.recognizing or function is None:
        return b.decline(_AS_WRITTEN if function else "qnn.unary has no such function")
    return Unary(function, b.out)(x)


def integer_layer(op: Op, x: Value, w: Value) -> linear.Linear | BatchMatmul | None:
    """The op that gives a float layer's accumulator, if the operands are integers that it takes."""
    if not are_activations(x) or w.qtype is None or w.dtype not in linear.NARROW:
        return None
    if isinstance(op, nn.Conv2d):
        return linear.Conv2d(op.strides, op.padding, op.dilation, op.groups)
    if not isinstance(op, nn.Conv2dTranspose):
        return linear.Dense() if isinstance(op, nn.Dense) else BatchMatmul()
    top, left, bottom, right = dims.static(op.padding)
    return Conv2dTranspose(
        strides=op.strides,
        padding=(top, left, max(bottom, 0), max(right, 0)),
        output_padding=(max(-bottom, 0), max(-right, 0)),
        dilation=op.dilation,
        groups=op.groups,
    )

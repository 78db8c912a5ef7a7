"""The quantized forms of TFLite: ops that its builtin operators compute, in the types they take.

Some kernels fix the type of their result. Their forms return that type, whatever `b.out` is.
"""

import math

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import INT8, INT16, INT64, Array
from qnn.ir import Op, QType, Value, const, dims, retype
from qnn.op import nn, prim
from qnn.op.builder import qtype_of
from qnn.op.compat.tflite import nonlinear
from qnn.op.compat.tflite.functions import Tabulated
from qnn.op.compat.tflite.normalization import LogSoftmax
from qnn.op.forms import Answer, FormBuilder, are_activations, quantized_form
from qnn.op.quantized import arithmetic, leaky, pooling, reduction, sigmoids
from qnn.op.quantized.clipping import Clip, confine
from qnn.op.quantized.forms import integer_layer
from qnn.op.quantized.layers import linear
from qnn.op.quantized.layers.matmul import BatchMatmul
from qnn.op.quantized.movement import Pad
from qnn.op.quantized.quantization import Requantize
from qnn.op.quantized.resizing import Resize
from qnn.op.quantized.softmax import INT16_PROBABILITIES, Softmax, probabilities
from qnn.op.quantized.table import FLOAT_OPS, every_integer, lookup
from qnn.op.rounding import Rounding
from qnn.op.runtimes import TFLITE
from qnn.op.support import window
from qnn.resources import limits

_LAYERS = (nn.Conv2d, nn.Conv2dTranspose, nn.Dense, nn.MatMul)


@quantized_form(*_LAYERS, arithmetic=TFLITE, role="costly", any_operands=True)
def sum_products(b: FormBuilder, op: Op, x: Value, w: Value, bias: Value | None = None) -> Answer:
    if isinstance(op, nn.MatMul) and w.data is not None and w.rank == 2:
        # Only a dense layer has a scale for each column.
        op, w = nn.Dense(), const(w.data.T, b.transpose(w, (1, 0)).type.element, name=w.name)
    elif isinstance(op, nn.Dense) and w.data is None and bias is None and x.rank > 1:
        op, w = nn.MatMul(), b.transpose(w, (1, 0))
    layer = integer_layer(op, x, w)
    if layer is None or (w.data is None and not isinstance(layer, BatchMatmul)):
        return b.decline("takes integer data, and constant integer weights")
    if bias is not None and (bias.data is None or bias.qtype is None):
        return b.decline("takes a constant integer bias")
    wide = x.dtype.itemsize > 1
    rounding = Rounding.TFLITE_INT16 if wide else b.rounding
    if isinstance(layer, linear.Dense):
        rounding = Rounding.FLOAT64_AWAY
    if not wide:
        return Requantize(b.out, rounding)(layer(x, w, *([bias] if bias else [])))
    biases = [const(bias.data, INT64, name=bias.name)] if bias and bias.data is not None else []
    return attrs.evolve(layer, out=b.out, rounding=rounding)(x, w, *biases)


def with_axis_last(x: Value, axis: int) -> Value:
    """Swap an axis with the last, along which TFLite's kernels work. Doing it again undoes it."""
    order = list(range(x.rank))
    order[axis], order[-1] = order[-1], order[axis]
    return x if order == sorted(order) else prim.Transpose(order)(x)


def _constant(reals: Array | float, like: Value) -> Value:
    """Symmetric constants, in the dtype of the tensor that they meet."""
    peak = np.abs(reals).max(initial=0) or 1.0
    qtype = QType(like.dtype, np.float32(peak / np.iinfo(like.dtype).max))
    return const(qtype.from_real(reals), qtype)


@quantized_form(nn.AveragePool2d, arithmetic=TFLITE)
def average_in_one_type(b: FormBuilder, op: nn.AveragePool2d, x: Value) -> Answer:
    """The kernel leaves out only SAME padding. Any other counts, and a factor takes it back."""
    if op.dilation != (1, 1):
        return b.decline("TFLite has no dilated pool")
    pool = pooling.AvgPool2d(op.size, op.strides, out=qtype_of(x), rounding=b.rounding)
    name = window.padding_name(x.shape[1:3], op.size, op.strides, op.dilation, op.padding)
    if name == "VALID" or (name == "SAME" and not any(op.counted)):
        return attrs.evolve(pool, padding=op.padding)(x)
    means = pool(Pad(window.pad_widths(op.padding))(x))
    if not any(op.uncounted):
        return means
    factors = _constant(np.prod(op.size) / op.counts(x.shape), x)
    return arithmetic.Mul(b.out, b.rounding)(means, factors)


@quantized_form(nn.Sum, arithmetic=TFLITE)
def sum_axes(b: FormBuilder, op: nn.Sum, x: Value) -> Answer:
    return reduction.Sum(op.axes, b.out, op.keepdims, b.rounding)(x)


@quantized_form(nn.ReduceMax, nn.ReduceMin, arithmetic=TFLITE, role="shared")
def reduce_to_extreme(b: FormBuilder, op: nn.ReduceMax | nn.ReduceMin, x: Value) -> Answer:
    shape = op.infer(b.cast(x, "float32").type).shape
    return b.reshape(retype(b.reduce(op.kind, x, op.axes), x.qtype), shape)


@quantized_form(nn.Maximum, nn.Minimum, arithmetic=TFLITE, role="shared")
def pick_extreme(b: FormBuilder, op: Op, x: Value, y: Value) -> Answer:
    if x.qtype != y.qtype:
        return b.decline("takes operands of one type")
    return retype((b.max if isinstance(op, nn.Maximum) else b.min)(x, y), x.qtype)


@quantized_form(prim.Select, arithmetic=TFLITE, role="shared")
def choose(b: FormBuilder, op: Op, condition: Value, x: Value, y: Value) -> Answer:
    if x.qtype != y.qtype:
        return b.decline("takes operands of one type")
    return retype(b.select(condition, x, y), x.qtype)


def bilinear_flags(op: nn.Resize, x: Value) -> tuple[bool, bool] | None:
    """`align_corners` and `half_pixel_centers`, if TFLite's operator interpolates as `op` does."""
    changed = op.changed_axes(x.shape)
    if op.cubic is not None or op.antialias or x.rank != 4 or not set(changed) <= {1, 2}:
        return None
    for axis in changed if op.scales else ():
        old, new = dims.static((x.shape[axis], op.shape[axis]))
        if not math.isclose(old * op.scale(axis, old), new, rel_tol=1e-6):
            return None
    coordinates: str = op.coordinates
    if all(op.shape[axis] != 1 for axis in changed):
        coordinates = coordinates.removeprefix("pytorch_")
    known = coordinates in ("align_corners", "asymmetric", "half_pixel")
    return (coordinates == "align_corners", coordinates == "half_pixel") if known else None


@quantized_form(nn.Resize, arithmetic=TFLITE)
def interpolate_in_one_type(b: FormBuilder, op: nn.Resize, x: Value) -> Answer:
    """What TFLite's operator interpolates otherwise is a dense layer along each axis."""
    if (flags := bilinear_flags(op, x)) is not None:
        return Resize(op.shape[1:3], "bilinear_fixed", *flags)(x)
    source, keeping = x.shape, attrs.evolve(b, goal=x.qtype)
    for axis in op.changed_axes(source):
        shape = dims.static((op.shape[axis], source[axis]))
        limits.check("arena_bytes", 8 * math.prod(shape), f"the weights that resize {x}")
        weights = np.zeros(shape)
        for indices, shares in op.taps(axis, source):
            weights[np.arange(len(weights)), indices] += shares.ravel()
        # Each row sums to the same, so that a flat image stays flat.
        total = int(126 / np.abs(weights).max())
        steps = np.rint(weights * total)
        steps[np.arange(len(steps)), steps.argmax(1)] += total - steps.sum(1)
        w = const(steps.clip(-127, 127), QType(INT8, np.float32(1 / total)))
        rows = sum_products(keeping, nn.Dense(), with_axis_last(x, axis), w)
        assert isinstance(rows, Value)
        x = with_axis_last(rows, axis)
    return x


@quantized_form(nn.Softmax, arithmetic=TFLITE)
def normalize_powers(b: FormBuilder, op: nn.Softmax, x: Value) -> Answer:
    out = INT16_PROBABILITIES if x.dtype == INT16 else probabilities(x.dtype)
    return Softmax(out, op.axis, rounding=b.rounding)(x)


@quantized_form(nn.LogSoftmax, arithmetic=TFLITE)
def normalize_logarithms(b: FormBuilder, op: nn.LogSoftmax, x: Value) -> Answer:
    return with_axis_last(LogSoftmax()(with_axis_last(x, op.axis)), op.axis)


@quantized_form(nn.Div, arithmetic=TFLITE, any_operands=True)
def multiply_by_reciprocal(b: FormBuilder, op: Op, x: Value, y: Value) -> Answer:
    if are_activations(x) and y.data is not None and y.qtype is None and y.data.all():
        return arithmetic.Mul(b.out, b.rounding)(x, _constant(1 / y.data, x))
    if x.data is not None and x.qtype is None and are_activations(y):
        x = _constant(x.data, y)
    if are_activations(y) and qtype_of(y).real_range[0] == 0:
        # LiteRT fails the whole call if a divisor is zero, as a small norm is once it is rounded.
        y = Clip(qtype_of(y).scale)(y)
    return nonlinear.Div(b.out)(x, y)


@quantized_form(nn.SquaredDifference, arithmetic=TFLITE)
def square_difference(b: FormBuilder, op: Op, x: Value, y: Value) -> Answer:
    if x.dtype != INT16:
        return nonlinear.SquaredDifference(b.out)(x, y)
    # LiteRT has no kernel for 16 bits.
    root = QType(INT16, np.float32(math.sqrt(b.out.real_range[1]) / dtypes.qmax(INT16)))
    difference = arithmetic.Sub(root, b.rounding)(x, y)
    return arithmetic.Mul(b.out, b.rounding)(difference, difference)


@quantized_form(nn.PRelu, arithmetic=TFLITE)
def scale_negatives(b: FormBuilder, op: Op, x: Value, slope: Value) -> Answer:
    if x.dtype == INT8:
        return leaky.PRelu(b.out, b.rounding)(x, slope)
    # TFLite's kernel takes only 8-bit slopes.
    leaked = arithmetic.Mul(b.out, b.rounding)(Clip(high=0.0)(x), slope)
    return arithmetic.Add(b.out, b.rounding)(Clip(0.0)(x), leaked)


@quantized_form(
    *(nn.Atan, nn.Cos, nn.Elu, nn.Erf, nn.Expm1, nn.HardSwish, nn.Log1p, nn.Mish),
    *(nn.Reciprocal, nn.Round, nn.Sign, nn.Sin, nn.Softplus, nn.Softsign, nn.Sqrt),
    arithmetic=TFLITE,
    role="fragile",
)
def look_up_function(b: FormBuilder, op: Op, x: Value) -> Answer:
    """What has no operator of its own is gathered from a table."""
    with np.errstate(all="ignore"):
        reals = op.reference(qtype_of(x).to_real(every_integer(x.dtype)))
    return lookup(x, const(b.out.from_real(np.nan_to_num(reals)), b.out))


@quantized_form(nn.Elu, nn.Gelu, nn.HardSwish, arithmetic=TFLITE)
@quantized_form(nn.Exp, nn.Log, nn.Rsqrt, arithmetic=TFLITE, role="fragile")
def tabulate_function(b: FormBuilder, op: Op, x: Value) -> Answer:
    function = next((name for name, each in FLOAT_OPS.items() if each == op), None)
    if function is None or (x.dtype == INT16 and function in ("elu", "gelu", "gelu_tanh")):
        return look_up_function(b, op, x)
    return Tabulated(function, b.out)(x)


@quantized_form(nn.Sigmoid, nn.Silu, nn.Tanh, arithmetic=TFLITE)
def squash(b: FormBuilder, op: Op, x: Value) -> Answer:
    wide = x.dtype == INT16
    if isinstance(op, nn.Tanh):
        return sigmoids.Tanh(INT16_PROBABILITIES if wide else QType(INT8, 2.0**-7), "litert")(x)
    gate = sigmoids.Logistic(INT16_PROBABILITIES if wide else probabilities(INT8), "litert")(x)
    return arithmetic.Mul(b.out, b.rounding)(x, gate) if isinstance(op, nn.Silu) else gate


@quantized_form(nn.HardSigmoid, arithmetic=TFLITE)
def shift_clip_and_scale(b: FormBuilder, op: nn.HardSigmoid, x: Value) -> Answer:
    """Accelerators have no gather. The sum's type saturates where the function does."""
    if op.alpha <= 0:
        return look_up_function(b, op, x)
    low, high = dtypes.int_range(x.dtype)
    zero = 0 if x.dtype == INT16 else low
    ramp = QType(x.dtype, np.float32(1 / op.alpha / (high - zero)), zero)
    shifted = arithmetic.Add(ramp, b.rounding)(x, _constant(op.beta / op.alpha, x))
    return arithmetic.Mul(b.out, b.rounding)(confine(shifted, 0, math.inf), _constant(op.alpha, x))


@quantized_form(nn.LeakyRelu, arithmetic=TFLITE)
@quantized_form(nn.Abs, arithmetic=TFLITE, role="fragile")
def leak_negatives(b: FormBuilder, op: Op, x: Value) -> Answer:
    alpha = np.float32(op.alpha if isinstance(op, nn.LeakyRelu) else -1)
    return leaky.LeakyRelu(alpha, b.out, b.rounding)(x)


@quantized_form(nn.Neg, nn.Square, arithmetic=TFLITE, role="fragile")
def multiply(b: FormBuilder, op: Op, x: Value) -> Answer:
    factor = x if isinstance(op, nn.Square) else _constant(-1.0, x)
    return arithmetic.Mul(b.out, b.rounding)(x, factor)

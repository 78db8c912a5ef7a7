"""For each float op, the integer ops that do its work on dequantized operands."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT32, INT8, INT32, INT64
from qnn.ir import Op, QType, Value, const, dims
from qnn.op import nn, prim
from qnn.op.builder import qtype_of
from qnn.op.compat.onnxruntime.activation import Squash
from qnn.op.compat.onnxruntime.arithmetic import SignedAdd, SignedMul
from qnn.op.compat.onnxruntime.bilinear import Bilinear, bilinear_axes
from qnn.op.compat.onnxruntime.pooling import SignedAvgPool2d
from qnn.op.compat.onnxruntime.steps import EVEN, is_byte, nearest
from qnn.op.nn.reduction import sorted_axes
from qnn.op.quantized import arithmetic, linear, pooling
from qnn.op.quantized.clipping import Clip
from qnn.op.quantized.conv_transpose import Conv2dTranspose
from qnn.op.quantized.linear import NARROW
from qnn.op.quantized.matmul import BatchMatmul
from qnn.op.quantized.movement import Concatenate, Pad
from qnn.op.quantized.quantization import Dequantize, Requantize
from qnn.op.quantized.softmax import Softmax
from qnn.op.quantized.table import Unary


@attrs.frozen
class Site:
    """What is known of the place where an op stands."""

    #: The type that the result is then quantized to, if nothing else reads it.
    out: QType | None
    #: Every op that can takes its integer form, whatever ONNX Runtime would do.
    everywhere: bool
    #: ONNX Runtime would use its 8-bit kernel here, if the op has one; and would do so on int8.
    fused: bool
    signed: bool
    #: ONNX Runtime finds a pair on either side, and so quantizes a layer's float constants.
    paired: bool = True


#: Takes the op, its site and its float operands. Returns quantized or float values, or None.
Form = TypeVar("Form", bound=Callable[..., Value | None])
_FORMS: dict[type[Op], Callable[..., Value | None]] = {}


def _form(*ops: type[Op]) -> Callable[[Form], Form]:
    def register(function: Form) -> Form:
        _FORMS.update(dict.fromkeys(ops, function))
        return function

    return register


def build(op: Op, site: Site, operands: Sequence[Value]) -> Value | None:
    """The op's integer form, or None to leave it as written."""
    form = _FORMS.get(type(op))
    return form(op, site, *operands) if form else None


def stored(x: Value) -> Value | None:
    """The integers that `x` was dequantized from."""
    return x.node.inputs[0] if x.node is not None and isinstance(x.node.op, Dequantize) else None


def _activations(*operands: Value) -> list[Value]:
    """The 8- or 16-bit integers behind all the operands, each with one scale; or nothing."""
    found = [x for x in map(stored, operands) if x and x.dtype in NARROW]
    usable = len(found) == len(operands) and not any(qtype_of(x).channels for x in found)
    return found if usable else []


@_form(prim.Reshape, prim.Transpose, prim.Slice, prim.Broadcast, prim.Gather, nn.ResizeNearest)
def _moved(op: Op, site: Site, x: Value, *indices: Value) -> Value | None:
    source = stored(x)
    movable = source is not None and (source.dtype in NARROW or source.data is not None)
    return op(source, *indices) if source and movable else None


@_form(nn.Pad)
def _padded(op: nn.Pad, site: Site, x: Value) -> Value | None:
    for source in _activations(x):
        if op.mode != "constant":
            return op(source)
        if op.value == 0:
            return Pad(op.widths)(source)
        if site.out and source.qtype == site.out and not math.isnan(op.value):
            return Pad(op.widths, float(site.out.to_real(nearest(op.value, site.out))))(source)
    return None


@_form(nn.MaxPool2d)
def _max_pool(op: nn.MaxPool2d, site: Site, x: Value) -> Value | None:
    pool = pooling.MaxPool2d(op.size, op.strides, op.padding, op.dilation)
    return next(map(pool, _activations(x)), None)


def integer_clip(op: Op, out: QType) -> Clip | None:
    """What remains of a float clip once its result is quantized to `out`, which saturates."""
    if not isinstance(op, nn.Relu | nn.Clip):
        return None
    bounds = (min(op.low, op.high), op.high) if isinstance(op, nn.Clip) else (0.0, math.inf)
    ends = dtypes.int_range(out.dtype)
    low, high = (int(nearest(np.nan_to_num(bound), out)) for bound in bounds)
    if (low, high) == ends:
        return None
    return Clip(
        -math.inf if low == ends[0] else float(out.to_real(low)),
        math.inf if high == ends[1] else float(out.to_real(high)),
    )


@_form(nn.Relu, nn.Clip)
def _clipped(op: Op, site: Site, x: Value) -> Value | None:
    if site.out is None or not (found := _activations(x)):
        return None
    (source,) = found
    if source.qtype != site.out:
        if not site.everywhere:
            return None
        source = Requantize(site.out, EVEN)(source)
    clip = integer_clip(op, site.out)
    return clip(source) if clip else source


@_form(prim.Concat)
def _joined(op: prim.Concat, site: Site, *parts: Value) -> Value | None:
    if not (sources := _activations(*parts)):
        return None
    if len({source.qtype for source in sources}) == 1:
        return op(*sources)
    return Concatenate(op.axis, site.out, EVEN)(*sources) if site.out else None


def _kernel_operands(site: Site, out: QType, *operands: Value) -> list[Value]:
    """The integers behind the operands, unless their 8-bit kernel is not what would run."""
    sources = _activations(*operands)
    kernel = is_byte(out) and all(is_byte(qtype_of(source)) for source in sources)
    return sources if site.fused or not kernel else []


@_form(nn.Add, nn.Mul)
def _arithmetic(op: Op, site: Site, x: Value, y: Value) -> Value | None:
    if site.out is None or not (sources := _kernel_operands(site, site.out, x, y)):
        return None
    kinds = (arithmetic.Add, SignedAdd) if isinstance(op, nn.Add) else (arithmetic.Mul, SignedMul)
    return kinds[site.signed](site.out, EVEN)(*sources)


@_form(nn.Sub)
def _difference(op: Op, site: Site, x: Value, y: Value) -> Value | None:
    sources = _activations(x, y)
    return arithmetic.Sub(site.out, EVEN)(*sources) if site.out and sources else None


@_form(nn.AveragePool2d)
def _average_pool(op: nn.AveragePool2d, site: Site, x: Value) -> Value | None:
    if site.out is None or not (sources := _kernel_operands(site, site.out, x)):
        return None
    if any(op.counted) and any(op.uncounted):
        return None
    kind = SignedAvgPool2d if site.signed else pooling.AvgPool2d
    geometry = op.size, op.strides, op.padding, op.dilation
    return kind(*geometry, out=site.out, rounding=EVEN, count_padding=any(op.counted))(*sources)


@_form(nn.Mean)
def _mean(op: nn.Mean, site: Site, x: Value) -> Value | None:
    if site.out is None or not (sources := _kernel_operands(site, site.out, x)):
        return None
    return pooling.Mean(sorted_axes(op.axes, x.rank), site.out, op.keepdims, EVEN)(*sources)


@_form(nn.Softmax)
def _softmax(op: nn.Softmax, site: Site, x: Value) -> Value | None:
    if site.out is None or not (sources := _kernel_operands(site, site.out, x)):
        return None
    return Softmax(site.out, op.axis, rounding=EVEN)(*sources)


@_form(nn.Resize)
def _interpolated(op: nn.Resize, site: Site, x: Value) -> Value | None:
    if not (site.out and (axes := bilinear_axes(op, x)) and (sources := _activations(x))):
        return None
    return Bilinear(op.shape, op.coordinates, op.scales, axes=axes, out=site.out)(*sources)


@_form(nn.Sigmoid, nn.Tanh)
def _squashed(op: Op, site: Site, x: Value) -> Value | None:
    if site.out is None or not (sources := _activations(x)):
        return None
    return Squash("tanh" if isinstance(op, nn.Tanh) else "sigmoid", site.out)(*sources)


#: The float ops that `qnn.unary` can stand for, by the name that it knows them by.
TABLE_FUNCTIONS: dict[Op, str] = {
    nn.Abs(): "abs",
    nn.Cos(): "cos",
    nn.Elu(): "elu",
    nn.Erf(): "erf",
    nn.Exp(): "exp",
    nn.Gelu(): "gelu",
    nn.Gelu(approximate=True): "gelu_tanh",
    nn.HardSwish(): "hard_swish",
    nn.Log(): "log",
    nn.Rsqrt(): "rsqrt",
    nn.Silu(): "swish",
    nn.Sin(): "sin",
    nn.Softplus(): "softplus",
    nn.Sqrt(): "sqrt",
}


@_form(*map(type, TABLE_FUNCTIONS))
def _tabulated(op: Op, site: Site, x: Value) -> Value | None:
    if not (site.out and site.everywhere and op in TABLE_FUNCTIONS and (found := _activations(x))):
        return None
    return Unary(TABLE_FUNCTIONS[op], site.out)(*found)


def _layer_operands(site: Site, x: Value, w: Value, convert: bool) -> tuple[Value, Value] | None:
    """With `convert`, float weights are quantized, as ONNX Runtime does between pairs."""
    data, weights = _activations(x), stored(w)
    if weights is None and convert and site.out and site.paired and not site.everywhere:
        weights = _quantized_weights(w)
    if not data or weights is None or weights.dtype not in NARROW:
        return None
    wide = data[0].dtype.itemsize > 1 or weights.dtype.itemsize > 1
    return None if wide and site.out is None else (data[0], weights)


def _quantized_weights(w: Value) -> Value | None:
    if w.data is None or w.dtype != FLOAT32 or not np.isfinite(w.data).all():
        return None
    low, high = w.data.min(initial=0), w.data.max(initial=0)
    scale = (high - low) / np.float32(255) or np.float32(1)
    qtype = QType(INT8, scale, np.rint(np.clip(-128 - low / scale, -128, 127)))
    return const(nearest(w.data, qtype), qtype, name=w.name)


def _integer_bias(bias: Value, x: Value, w: Value, site: Site) -> Value | None:
    """The bias in steps of the accumulator, where it is given so or ONNX Runtime would round it."""
    scale = qtype_of(x).scale * qtype_of(w).scale
    qtype = QType(INT32, scale, 0, 0 if np.ndim(scale) else None)
    if (source := stored(bias)) is not None:
        given = qtype_of(source)
        alike = np.allclose(given.scale, scale, rtol=1e-2, atol=0) and not np.any(given.zero_point)
        if source.dtype != INT32 or not alike:
            return None
        if source.data is None:
            return prim.Identity(qtype)(source)
        return const(source.data, qtype, name=source.name)
    if bias.data is None or site.out is None or not site.paired:
        return None
    with np.errstate(all="ignore"):
        steps = np.rint(bias.data / np.asarray(scale, FLOAT32))
    if (np.abs(steps) < 2.0**31).all():
        return const(steps, qtype, name=bias.name)
    fits = x.dtype.itemsize > 1 and (np.abs(steps) < 2.0**62).all()
    return const(steps, INT64, name=bias.name) if fits else None


def _layer(
    op: linear.Linear | BatchMatmul, site: Site, x: Value, w: Value, bias: Value | None = None
) -> Value | None:
    """Apply an op that returns its accumulator, or requantizes by itself given `out`."""
    whole = None if bias is None else _integer_bias(bias, x, w, site)
    operands = [x, w, *([whole] if whole else [])]
    narrow = x.dtype.itemsize == w.dtype.itemsize == 1
    if bias is not None and whole is None:
        return nn.Add()(Dequantize()(op(*operands)), bias) if narrow else None
    if narrow:
        result = op(*operands)
        return Requantize(site.out, EVEN)(result) if site.out else result
    return attrs.evolve(op, out=site.out, rounding=EVEN)(*operands)


@_form(nn.Conv2d)
def _conv2d(op: nn.Conv2d, site: Site, x: Value, w: Value, *bias: Value) -> Value | None:
    found = _layer_operands(site, x, w, convert=not any(map(stored, bias)))
    conv = linear.Conv2d(op.strides, op.padding, op.dilation, op.groups)
    return _layer(conv, site, *found, *bias) if found else None


@_form(nn.Conv2dTranspose)
def _conv2d_transpose(
    op: nn.Conv2dTranspose, site: Site, x: Value, w: Value, *bias: Value
) -> Value | None:
    found = _layer_operands(site, x, w, convert=not any(map(stored, bias)))
    top, left, bottom, right = dims.static(op.padding)
    conv = Conv2dTranspose(
        strides=op.strides,
        padding=(top, left, max(bottom, 0), max(right, 0)),
        output_padding=(max(-bottom, 0), max(-right, 0)),
        dilation=op.dilation,
        groups=op.groups,
    )
    return _layer(conv, site, *found, *bias) if found else None


@_form(nn.Dense)
def _dense(op: nn.Dense, site: Site, x: Value, w: Value, *bias: Value) -> Value | None:
    found = _layer_operands(site, x, w, convert=bool(bias) and not stored(bias[0]))
    return _layer(linear.Dense(), site, *found, *bias) if found else None


@_form(nn.MatMul)
def _matmul(op: nn.MatMul, site: Site, x: Value, w: Value) -> Value | None:
    found = _layer_operands(site, x, w, convert=False)
    return _layer(BatchMatmul(), site, *found) if found else None

"""The quantized forms of ONNX Runtime: what it makes of a float op between pairs."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT32, INT8, INT32, INT64
from qnn.ir import Op, QType, Value, const
from qnn.op import nn, prim
from qnn.op.builder import Declined, qtype_of
from qnn.op.compat.onnxruntime.activation import Squash
from qnn.op.compat.onnxruntime.arithmetic import SignedAdd, SignedMul
from qnn.op.compat.onnxruntime.bilinear import Bilinear, bilinear_axes
from qnn.op.compat.onnxruntime.pooling import SignedAvgPool2d
from qnn.op.compat.onnxruntime.steps import EVEN, has_kernel, nearest
from qnn.op.forms import Answer, FormBuilder, apply_form, quantized_form, stored
from qnn.op.quantized.arithmetic import Add, Mul
from qnn.op.quantized.clipping import Clip
from qnn.op.quantized.forms import integer_layer
from qnn.op.quantized.movement import Pad
from qnn.op.quantized.pooling import AvgPool2d, Mean
from qnn.op.quantized.quantization import Dequantize, Requantize
from qnn.op.quantized.softmax import Softmax
from qnn.op.runtimes import ONNXRUNTIME

_KERNELS = (Add, Mul, AvgPool2d, Mean, Softmax)
#: The kernels for int8 that the optimizer has left signed.
_SIGNED: dict[type[Op], type[Op]] = {Add: SignedAdd, Mul: SignedMul, AvgPool2d: SignedAvgPool2d}


@attrs.frozen(kw_only=True)
class QdqBuilder(FormBuilder):
    """The site of an op in a QDQ file."""

    arithmetic: str = ONNXRUNTIME
    recognizing: bool = True
    #: ONNX Runtime would use its 8-bit kernel here, if the op has one; and would do so on int8.
    fused: bool = True
    signed: bool = False
    #: It finds a pair on either side, and so quantizes a layer's float constants.
    paired: bool = True

    def build(self, op: Op, operands: Sequence[Value]) -> Answer:
        """The op's form, unless that is an 8-bit kernel which ONNX Runtime would not use here."""
        result = apply_form(self, op, operands)
        if isinstance(result, Declined) or result.node is None or result in map(stored, operands):
            return result
        made, sources = result.node.op, result.node.inputs
        if not isinstance(made, _KERNELS):
            return result
        if not self.fused and has_kernel(qtype_of(result), *sources):
            return self.decline("ONNX Runtime leaves it in float")
        signed = _SIGNED.get(type(made)) if self.signed else None
        return signed(**attrs.asdict(made, recurse=False))(*sources) if signed else result


@quantized_form(
    *(nn.BatchNorm, nn.Div, nn.HardSigmoid, nn.LeakyRelu, nn.Mish, nn.PRelu, nn.Softsign),
    arithmetic=ONNXRUNTIME,
    any_operands=True,
)
def stay_between_pairs(b: FormBuilder, op: Op, *operands: Value) -> Answer:
    """These are cheap enough to run between quantized tensors."""
    return b.decline("ONNX Runtime computes it in float")


@quantized_form(nn.Pad, arithmetic=ONNXRUNTIME, role="shared")
def round_the_border(b: FormBuilder, op: nn.Pad, x: Value) -> Answer:
    if op.mode != "constant" or op.value == 0 or math.isnan(op.value) or x.qtype != b.goal:
        return b.decline("takes a border of another number than zero, and one type")
    return Pad(op.widths, float(b.out.to_real(nearest(op.value, b.out))))(x)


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


@quantized_form(nn.Relu, nn.Clip, arithmetic=ONNXRUNTIME, role="shared")
def drop_idle_clip(b: FormBuilder, op: Op, x: Value) -> Answer:
    if not b.recognizing or x.qtype != b.out:
        return b.decline("takes a file's clip between pairs of one type")
    clip = integer_clip(op, b.out)
    return clip(x) if clip else x


@quantized_form(nn.Resize, arithmetic=ONNXRUNTIME)
def interpolate_in_float32(b: FormBuilder, op: nn.Resize, x: Value) -> Answer:
    if (axes := bilinear_axes(op, x)) is None:
        return b.decline("takes linear interpolation of an image")
    return Bilinear(op.shape, op.coordinates, op.scales, axes=axes, out=b.out)(x)


@quantized_form(nn.Sigmoid, nn.Tanh, arithmetic=ONNXRUNTIME)
def squash(b: FormBuilder, op: Op, x: Value) -> Answer:
    return Squash("tanh" if isinstance(op, nn.Tanh) else "sigmoid", b.out)(x)


@quantized_form(
    *(nn.Conv2d, nn.Conv2dTranspose, nn.Dense, nn.MatMul),
    arithmetic=ONNXRUNTIME,
    role="costly",
    any_operands=True,
)
def sum_products(b: FormBuilder, op: Op, x: Value, w: Value, bias: Value | None = None) -> Answer:
    """Without a goal, the result is the accumulator."""
    rounds = b.goal is not None and (not isinstance(b, QdqBuilder) or b.paired)
    if w.qtype is None and rounds and b.recognizing and _converts_weights(op, bias):
        w = _quantized_weights(w) or w
    if (layer := integer_layer(op, x, w)) is None:
        return b.decline("its data or its weights are not of 8 or 16 bits")
    whole = bias and _integer_bias(bias, x, w, rounds)
    operands = [x, w, *([whole] if whole else [])]
    narrow = x.dtype.itemsize == w.dtype.itemsize == 1
    if bias is not None and whole is None:
        if not narrow:
            return b.decline("a 16-bit layer takes an integer bias")
        return nn.Add()(Dequantize()(layer(*operands)), Dequantize()(bias) if bias.qtype else bias)
    if not narrow:
        return attrs.evolve(layer, out=b.out, rounding=EVEN)(*operands)
    return Requantize(b.goal, EVEN)(layer(*operands)) if b.goal else layer(*operands)


def _converts_weights(op: Op, bias: Value | None) -> bool:
    """Whether ONNX Runtime quantizes the float weights of such a layer between pairs."""
    if bias is None:
        return not isinstance(op, nn.Dense | nn.MatMul)
    return bias.qtype is None


def _quantized_weights(w: Value) -> Value | None:
    if w.data is None or w.dtype != FLOAT32 or not np.isfinite(w.data).all():
        return None
    low, high = w.data.min(initial=0), w.data.max(initial=0)
    scale = (high - low) / np.float32(255) or np.float32(1)
    qtype = QType(INT8, scale, np.rint(np.clip(-128 - low / scale, -128, 127)))
    return const(nearest(w.data, qtype), qtype, name=w.name)


def _integer_bias(bias: Value, x: Value, w: Value, rounds: bool) -> Value | None:
    """The bias in steps of the accumulator, where it is given so or ONNX Runtime would round it."""
    scale = qtype_of(x).scale * qtype_of(w).scale
    qtype = QType(INT32, scale, 0, 0 if np.ndim(scale) else None)
    if (given := bias.qtype) is not None:
        alike = np.allclose(given.scale, scale, rtol=1e-2, atol=0) and not np.any(given.zero_point)
        if bias.dtype != INT32 or not alike:
            return None
        if bias.data is None:
            return prim.Identity(qtype)(bias)
        return const(bias.data, qtype, name=bias.name)
    if bias.data is None or not rounds:
        return None
    with np.errstate(all="ignore"):
        steps = np.rint(bias.data / np.asarray(scale, FLOAT32))
    if (np.abs(steps) < 2.0**31).all():
        return const(steps, qtype, name=bias.name)
    fits = x.dtype.itemsize > 1 and (np.abs(steps) < 2.0**62).all()
    return const(steps, INT64, name=bias.name) if fits else None

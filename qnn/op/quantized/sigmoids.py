"""The quantized logistic function and hyperbolic tangent."""

import math
from typing import ClassVar, Literal, TypeAlias

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT32, FLOAT64, INT8, INT16, INT32, Array
from qnn.ir import Op, QType, Tensor, Value, const, define_op
from qnn.op.builder import Builder, Declined, qtype_of
from qnn.op.compat.tflite import fixed_point
from qnn.op.lowering import lowering
from qnn.op.quantized.linear import NARROW
from qnn.op.quantized.table import FUNCTIONS, Unary, every_integer, lookup
from qnn.op.rounding import double_round, split_multiplier
from qnn.op.support.checks import per_tensor, require, require_qtype

#: The runtime whose kernel an op repeats, where the two differ by more than a rounding rule.
Kernel: TypeAlias = Literal["litert", "tflite-micro"] | None

#: Where TFLite's table of 65536 * logistic(i / 24) is one above the nearest integer.
_RAISED = (
    *(4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39, 40),
    *(41, 43, 44, 45, 46, 49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255),
)
_TABLE = np.rint(65536 * FUNCTIONS["sigmoid"](np.arange(256) / 24)).astype(INT32)
_TABLE[list(_RAISED)] += 1


def check_kernel(kernel: Kernel) -> None:
    known = kernel in (None, "litert", "tflite-micro")
    require(known, "kernel", repr(kernel), "None, 'litert' or 'tflite-micro'")


def exponent_of(scale: float) -> int | None:
    """The power of two that TFLite takes `scale` for, if it is close enough to one."""
    power = math.log2(scale)
    return round(power) if abs(power - round(power)) < 1e-3 else None


def _interpolate(b: Builder, x: Value, bits: int, limit: int) -> Value:
    """The table at |x| / 2^bits, times 2^bits. Past its end, `limit`."""
    bases = np.append(_TABLE[:-1] << bits, limit).astype(INT32)
    slopes = np.append(np.diff(_TABLE), 0).astype(INT32)
    index = b.abs(x) >> bits
    return b.lut(index, bases) + b.lut(index, slopes) * (b.abs(x) & ((1 << bits) - 1))


def table_logistic(b: Builder, x: Value) -> Value:
    """The logistic function of int32 x in the scale 2^-12 / 3, as int32 in the scale 2^-15."""
    upper = _interpolate(b, x, 9, 0x7FFF << 10)
    return (b.select(b.ge(x, 0), upper, (2**25 - 1) - upper) + 2**9) >> 10


def table_tanh(b: Builder, x: Value) -> Value:
    """tanh of int32 x in the scale 2^-12 / 3, as int32 in the scale 2^-15."""
    upper = _interpolate(b, x, 8, 0xFFFF << 8) - 2**23
    return (b.select(b.ge(x, 0), upper, -1 - upper) + 2**7) >> 8


@attrs.frozen
class Sigmoid(Op):
    """What the two functions share."""

    free_output = True
    function: ClassVar[str]
    out: QType
    kernel: Kernel = None

    def infer(self, x: Tensor) -> Tensor:
        per_tensor("x", x, *NARROW)
        require_qtype("out", self.out)
        require(self.out.channels is None, "out", self.out, "one scale and zero point")
        check_kernel(self.kernel)
        return Tensor(x.shape, self.out)

    def reference(self, x: Array) -> Array:
        with np.errstate(over="ignore"):
            return FUNCTIONS[self.function](x)


@define_op("qnn.logistic")
@attrs.frozen
class Logistic(Sigmoid):
    """1 / (1 + exp(-x)) in the type `out`, for x of 8 or 16 bits. Both have one scale.

    The result is the nearest value, unless `kernel` names a runtime to agree with.
    """

    function = "sigmoid"


@define_op("qnn.tanh")
@attrs.frozen
class Tanh(Sigmoid):
    """tanh(x) in the type `out`, for x of 8 or 16 bits. Both have one scale.

    The result is the nearest value, unless `kernel` names a runtime to agree with.
    """

    function = "tanh"


@lowering(Logistic)
@lowering(Tanh)
def nearest_values(b: Builder, op: Sigmoid, x: Value) -> Value:
    return Unary(op.function, op.out)(x)


@lowering(Logistic)
@lowering(Tanh)
def float32_table(b: Builder, op: Sigmoid, x: Value) -> Value | Declined:
    if op.kernel is None or x.dtype.itemsize != 1 or op.out.dtype != x.dtype:
        return b.decline("takes a kernel and 8 bits")
    with np.errstate(all="ignore"):
        reals = qtype_of(x).to_real(every_integer(x.dtype)).astype(FLOAT32).astype(FLOAT64)
        # Through float64, since NumPy's float32 functions vary with the CPU.
        if isinstance(op, Tanh):
            results = np.tanh(reals).astype(FLOAT32)
        else:
            results = 1 / (1 + np.exp(-reals).astype(FLOAT32))
        steps = results * (1 / np.float32(op.out.scale))
    table = attrs.evolve(op.out, scale=1.0).from_real(steps)
    return lookup(x, const(table, op.out))


@lowering(Logistic)
@lowering(Tanh)
def fixed_point_table(b: Builder, op: Sigmoid, x: Value) -> Value | Declined:
    """tflite-micro's Q4 polynomials, on every int8 at once."""
    is_tanh = isinstance(op, Tanh)
    out = QType(INT8, 2.0**-7) if is_tanh else QType(INT8, 2.0**-8, -128)
    multiplier, shift = split_multiplier(qtype_of(x).scale * 2**27)
    if op.kernel != "tflite-micro" or x.dtype != INT8 or op.out != out or shift < 0:
        return b.decline("takes tflite-micro's kernel and its int8 types")
    centered = every_integer(INT8).astype(INT32) - qtype_of(x).zero_point
    radius = min((15 << 27) >> int(shift), 256)
    q4 = double_round(b.const(centered, INT32), multiplier, shift)
    q0 = fixed_point.tanh(q4, 4) if is_tanh else fixed_point.logistic(q4, 4)
    inside = b.narrow(b.shr_round(q0, 24 if is_tanh else 23), out)
    ends = np.where(centered <= -radius, *dtypes.int_range(INT8))
    return lookup(x, b.select(const(np.abs(centered) < radius), inside, ends))


@lowering(Logistic)
@lowering(Tanh)
def interpolated_table(b: Builder, op: Sigmoid, x: Value) -> Value | Declined:
    qtype = qtype_of(x)
    symmetric = x.dtype == INT16 and qtype.zero_point == 0
    if op.kernel is None or not symmetric or op.out != QType(INT16, 2.0**-15):
        return b.decline("takes a kernel and its int16 types")
    exponent = exponent_of(qtype.scale)
    if exponent == -12 or (exponent == -11 and isinstance(op, Tanh)):
        scaled = b.centered(x) * (3 << (exponent + 12))
    else:
        multiplier, shift = qtype.scale * 4096 * 3, 0
        while multiplier <= 32767 / 2 and shift <= 30:
            multiplier, shift = 2 * multiplier, shift + 1
        # Any greater multiplier could wrap, and nearly every x is past the table's end anyway.
        scaled = (b.centered(x) * min(int(multiplier), 65535) + ((1 << shift) >> 1)) >> shift
    return b.cast((table_tanh if isinstance(op, Tanh) else table_logistic)(b, scaled), INT16)


def logistic(x: Value, out: QType) -> Value:
    """The value of type `out` nearest to 1 / (1 + exp(-x)), for x of 8 or 16 bits."""
    return Logistic(out)(x)


def tanh(x: Value, out: QType) -> Value:
    """The value of type `out` nearest to tanh(x), for x of 8 or 16 bits."""
    return Tanh(out)(x)

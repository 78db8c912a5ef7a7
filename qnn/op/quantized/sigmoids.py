"""The quantized logistic function and hyperbolic tangent."""

import math
from typing import ClassVar, Literal, TypeAlias

import attrs
import numpy as np

from qnn.dtypes import INT32, Array
from qnn.ir import Op, QType, Tensor, Value, define_op
from qnn.op import runtimes
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.quantized.layers.linear import NARROW
from qnn.op.quantized.table import FLOAT_OPS, FUNCTIONS, Unary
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

    def in_float(self) -> Op:
        return FLOAT_OPS[self.function]

    @property
    def arithmetic(self) -> str | None:
        return runtimes.of_kernel(self.kernel)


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


def logistic(x: Value, out: QType) -> Value:
    """The value of type `out` nearest to 1 / (1 + exp(-x)), for x of 8 or 16 bits."""
    return Logistic(out)(x)


def tanh(x: Value, out: QType) -> Value:
    """The value of type `out` nearest to tanh(x), for x of 8 or 16 bits."""
    return Tanh(out)(x)

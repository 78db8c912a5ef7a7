"""The tables that TFLite's kernels fill before they run, rounding for rounding.

They call the C library's float32 functions, which are not correctly rounded. So does this module,
to give the integers that LiteRT gives on the same machine.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import attrs
import numpy as np
from numpy.typing import ArrayLike

from qnn import dtypes
from qnn.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, Array
from qnn.ir import Op, QType, Tensor, Value, const, define_op
from qnn.op import runtimes
from qnn.op.builder import Builder, Declined, qtype_of
from qnn.op.lowering import lowering
from qnn.op.quantized.sigmoids import Kernel, check_kernel
from qnn.op.quantized.table import Unary, every_integer, lookup
from qnn.op.rounding import double_round, split_multiplier
from qnn.op.support import fixed_point, interpolation
from qnn.op.support.checks import per_tensor, require

FUNCTIONS = ("elu", "exp", "gelu", "gelu_tanh", "hard_swish", "log", "rsqrt", "sqrt")

#: Maps float32 to float32.
Function: TypeAlias = Callable[[Array], Array]


@functools.cache
def c_function(name: str) -> Function:
    """A function of <math.h> for float32, by the name of its double version."""
    try:
        function = getattr(ctypes.CDLL(None), f"{name}f")
        function.argtypes, function.restype = [ctypes.c_float], ctypes.c_float
    except (AttributeError, OSError, TypeError):
        # The process exports no C library. Rounding from float64 comes closest.
        function = getattr(np, name, None) or getattr(math, name)
    return np.vectorize(lambda x: function(float(x)), otypes=[FLOAT32])


@define_op("qnn.tabulated")
@attrs.frozen
class Tabulated(Op):
    """`qnn.unary` through the table of TFLite's kernel. x and `out` have one dtype.

    The functions are elu, exp, gelu, gelu_tanh, hard_swish, log, rsqrt and sqrt.
    """

    function: str
    out: QType
    kernel: Kernel = "litert"

    def infer(self, x: Tensor) -> Tensor:
        require(self.function in FUNCTIONS, "function", repr(self.function), ", ".join(FUNCTIONS))
        check_kernel(self.kernel)
        result = Unary(self.function, self.out).infer(x)
        scale = per_tensor("x", x, INT8, UINT8, INT16).scale
        require(self.out.dtype == x.dtype, "out", self.out, x.dtype.name)
        if self.function == "hard_swish":
            per_tensor("x", x, INT8, UINT8)
            fits = self.hard_swish_multipliers(scale)[0][1] <= 0
            require(fits, "x", x, "a scale under 128 times that of out")
        return result

    def reference(self, x: Array) -> Array:
        return Unary(self.function, self.out).reference(x)

    def in_float(self) -> Op:
        return Unary(self.function, self.out).in_float()

    @property
    def arithmetic(self) -> str:
        return runtimes.of_kernel(self.kernel) or runtimes.TFLITE

    @property
    def micro(self) -> bool:
        return self.arithmetic == runtimes.TFLITE_MICRO

    def hard_swish_multipliers(self, scale: float) -> list[tuple[int, int]]:
        """Those of the result and of the gate, each with its exponent."""
        with np.errstate(all="ignore"):
            fine_scale = (np.float64 if self.micro else np.float32)(scale) / 128
            ratios = fine_scale / np.float32(self.out.scale), fine_scale / (3 / 32768)
            return list(map(_short_multiplier, ratios))


def _gelu(x: Array) -> Array:
    return np.asarray(0.5 * x * c_function("erfc")(x * -math.sqrt(0.5)))


def _gelu_by_tanh(x: Array) -> Array:
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
    return np.asarray(0.5 * x * (1 + c_function("tanh")(inner)))


def _short_multiplier(ratio: ArrayLike) -> tuple[int, int]:
    multiplier, exponent = split_multiplier(ratio)
    return min((int(multiplier) + 2**15) >> 16, 32767), int(exponent)


def _in_float32(op: Tabulated) -> Function:
    least, most = (
        (end - op.out.zero_point) * np.float32(op.out.scale)
        for end in dtypes.int_range(op.out.dtype)
    )
    expm1 = (lambda x: c_function("exp")(x) - 1) if op.micro else c_function("expm1")
    functions: dict[str, Function] = {
        "elu": lambda x: np.where(x < 0, expm1(x), x),
        "exp": c_function("exp"),
        "gelu": _gelu,
        "gelu_tanh": _gelu_by_tanh,
        "log": lambda x: np.where(x > 0, c_function("log")(x), least),
        "rsqrt": lambda x: np.where(x > 0, 1 / np.sqrt(x), most),
    }
    return functions[op.function]


@lowering(Tabulated)
def fill_in_float32(b: Builder, op: Tabulated, x: Value) -> Value:
    """256 entries for 8 bits, and 513 for int16 but for its square root."""
    qtype, out = qtype_of(x), op.out
    reals = (every_integer(x.dtype).astype(FLOAT32) - qtype.zero_point) * np.float32(qtype.scale)
    with np.errstate(all="ignore"):
        if op.function == "sqrt":
            steps = np.trunc(np.sqrt(np.maximum(reals, 0)) / np.float32(out.scale))
        elif x.dtype == INT16:
            return lookup(x, const(interpolation.sample(_in_float32(op), qtype, out, FLOAT32), out))
        else:
            steps = dtypes.round_away_from_zero(
                _in_float32(op)(reals) * (1 / np.float32(out.scale))
            )
    low, high = dtypes.int_range(out.dtype)
    return lookup(x, const(np.fmin(np.fmax(steps + out.zero_point, low), high), out))


def _centered_inputs(x: Value) -> Value:
    return const(every_integer(x.dtype).astype(INT32) - qtype_of(x).zero_point, INT32)


@lowering(Tabulated)
def invert_root_in_fixed_point(b: Builder, op: Tabulated, x: Value) -> Value | Declined:
    if op.function != "rsqrt" or (x.dtype == INT16 and not op.micro):
        return b.decline("takes rsqrt, of 8 bits or in tflite-micro")
    ratio = 1 / (math.sqrt(qtype_of(x).scale) * op.out.scale)
    steps = _centered_inputs(x)
    multiplier, shift = fixed_point.inverse_sqrt(steps)
    roots = fixed_point.scale(b.const(1, INT32), multiplier, shift - 20)
    scaled = double_round(roots, *split_multiplier(ratio / 2**20))
    return lookup(x, b.narrow(b.select(b.gt(steps, 0), scaled, 1 << 16), op.out))


@lowering(Tabulated)
def gate_in_fixed_point(b: Builder, op: Tabulated, x: Value) -> Value | Declined:
    """The kernel multiplies x by a gate in [0, 1], both in 16-bit fixed point."""
    if op.function != "hard_swish":
        return b.decline("takes hard_swish")
    of_result, of_gate = op.hard_swish_multipliers(qtype_of(x).scale)
    (multiplier, exponent), (gate_multiplier, gate_exponent) = of_result, of_gate

    def shift_up(word: Value, count: int) -> Value:
        return b.saturate(b.cast(word, INT32) << min(count, 16), INT16) if count > 0 else word

    fine = b.cast(_centered_inputs(x) << 7, INT16)
    gate = b.mulh_round(shift_up(fine, gate_exponent - 1), gate_multiplier)
    gate = b.shr_round(b.cast(shift_up(gate, min(gate_exponent, 1)), INT32), -gate_exponent)
    product = ((gate + 2**15) >> 1) * b.cast(b.mulh_round(fine, multiplier), INT32) / 2**15
    return lookup(x, b.narrow(b.shr_round(product, -exponent), op.out))

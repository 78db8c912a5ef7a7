"""Comparisons, and operators on truth values and bits."""

import operator

import numpy as np

from qnn import dtypes
from qnn.dtypes import BOOL, INT16, INT32, UINT8
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.file.constants import WIDENED
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value
from qnn.op.rounding import double_round, split_multiplier
from qnn.op.support.checks import per_tensor, require_dtype

_RELATIONS = {
    "EQUAL": b.eq,
    "NOT_EQUAL": b.ne,
    "LESS": b.lt,
    "LESS_EQUAL": b.le,
    "GREATER": b.gt,
    "GREATER_EQUAL": b.ge,
}
_BITWISE = {"LOGICAL_AND": operator.and_, "LOGICAL_OR": operator.or_, "BITWISE_XOR": operator.xor}


def _in_256ths(x: Value) -> Value:
    """The real numbers of x, as the kernels round them before they compare."""
    scale = per_tensor("an operand", x.type).scale
    return double_round(b.centered(x, INT32) << 8, *split_multiplier(scale))


@converter(*_RELATIONS)
def compare(call: TfliteOperator) -> Value:
    x, y = call.input(0), call.input(1)
    # The kernels order int16 by the stored integers.
    rescales = x.dtype.itemsize == 1 or (x.dtype == INT16 and call.name in ("EQUAL", "NOT_EQUAL"))
    if rescales and x.qtype is not None:
        x, y = _in_256ths(x), _in_256ths(y)
    return _RELATIONS[call.name](x, y)


@converter(*_BITWISE)
def combine_bits(call: TfliteOperator) -> Value:
    result: Value = _BITWISE[call.name](b.raw(call.input(0)), b.raw(call.input(1)))
    return result


@converter("LOGICAL_NOT")
def logical_not(call: TfliteOperator) -> Value:
    require_dtype("the input", call.input().type, BOOL)
    return call.input() ^ True


@converter("RIGHT_SHIFT")
def right_shift(call: TfliteOperator) -> Value:
    x = b.raw(call.input(0))
    return x >> b.clamp(call.input(1), 0, 8 * x.dtype.itemsize - 1)


@converter("CAST")
def cast(call: TfliteOperator) -> Value:
    x, dtype = call.input(), call.out_dtype()
    if dtype == BOOL != x.dtype:
        return b.ne(x, 0)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        # LiteRT saturates, in such a way that NaN gives the greatest integer.
        greatest = b.const(dtypes.int_range(dtype)[1], dtype)
        return b.select(b.eq(x, x), b.cast(x, dtype), greatest)
    return b.cast(x, dtype)


@converter("BITCAST")
def bitcast(call: TfliteOperator) -> Value:
    """A wider number is a row of narrower ones, which starts with its lowest bits."""
    x, dtype = b.raw(call.input()), call.out_dtype()
    for tensor in (call.tensor(0), call.output()):
        if tensor.type_name in WIDENED:
            call.unsupported(f"tensor {tensor.name!r} has the type {tensor.type_name}")
    x = b.cast(x, UINT8) if x.dtype == BOOL else x
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new:
        return b.bitcast(x, dtype)
    words, unsigned = b.bitcast(x, np.dtype(f"u{old}")), np.dtype(f"u{new}")
    wide, narrow = max(old, new), min(old, new)
    shifts = b.const(np.arange(0, 8 * wide, 8 * narrow), np.dtype(f"u{wide}"))
    if old > new:
        return b.bitcast(b.cast(b.reshape(words, (*x.shape, 1)) >> shifts, unsigned), dtype)
    call.require(x.shape[-1:] == shifts.shape, f"the rows of {x.type} are not as wide as {dtype}")
    rows = b.reduce("sum", b.cast(words, unsigned) << shifts, [x.rank - 1])
    return b.bitcast(b.reshape(rows, x.shape[:-1]), dtype)

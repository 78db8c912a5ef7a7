"""Comparisons, and operators on truth values and bits."""

import operator

from qnn.dtypes import BOOL, INT16, INT32
from qnn.frontend.tflite.call import Call, b
from qnn.frontend.tflite.registry import converts
from qnn.ir import Value
from qnn.op.checks import per_tensor, require_dtype
from qnn.op.rounding import double_round, split_multiplier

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


@converts(*_RELATIONS)
def compare(call: Call) -> Value:
    x, y = call.input(0), call.input(1)
    # The kernels order int16 by the stored integers.
    rescales = x.dtype.itemsize == 1 or (x.dtype == INT16 and call.name in ("EQUAL", "NOT_EQUAL"))
    if rescales and x.qtype is not None:
        x, y = _in_256ths(x), _in_256ths(y)
    return _RELATIONS[call.name](x, y)


@converts(*_BITWISE)
def combine_bits(call: Call) -> Value:
    result: Value = _BITWISE[call.name](b.raw(call.input(0)), b.raw(call.input(1)))
    return result


@converts("LOGICAL_NOT")
def logical_not(call: Call) -> Value:
    require_dtype("the input", call.input().type, BOOL)
    return call.input() ^ True


@converts("RIGHT_SHIFT")
def right_shift(call: Call) -> Value:
    x = b.raw(call.input(0))
    return x >> b.clamp(call.input(1), 0, 8 * x.dtype.itemsize - 1)


@converts("CAST")
def cast(call: Call) -> Value:
    x, dtype = call.input(), call.out_dtype()
    return b.ne(x, 0) if dtype == BOOL != x.dtype else b.cast(x, dtype)


@converts("BITCAST")
def bitcast(call: Call) -> Value:
    x, dtype = call.input(), call.out_dtype()
    if x.dtype.itemsize != dtype.itemsize:
        call.unsupported(f"{x.dtype} and {dtype} differ in width")
    return b.bitcast(x, dtype)

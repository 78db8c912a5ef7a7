"""The tables that TFLite's kernels fill before they run, rounding for rounding.

They call the C library's float32 functions, which are not correctly rounded. So does this module,
to give the integers that LiteRT gives on the same machine.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT32, INT8, INT16, UINT8, Array
from qnn.ir import QType, Value, const
from qnn.op.quantized.table import every_integer, lookup
from qnn.op.support import interpolation
from qnn.op.support.checks import per_tensor, require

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


def domain(x: Value, out: QType) -> QType:
    """The QType of an x that a table can map to `out`."""
    qtype = per_tensor("the input", x.type, INT8, UINT8, INT16)
    usable = out.dtype == x.dtype and out.channels is None
    require(usable, "the output", out, f"{x.dtype} with one scale")
    return qtype


def real_inputs(qtype: QType) -> Array:
    """The float32 that each integer stands for, in the order of a table."""
    steps = every_integer(qtype.dtype).astype(FLOAT32) - qtype.zero_point
    return np.asarray(steps * np.float32(qtype.scale))


def look_up_steps(x: Value, steps: Array, out: QType) -> Value:
    """Map x through a table, which is given less the zero point of `out`."""
    low, high = dtypes.int_range(out.dtype)
    return lookup(x, const(np.fmin(np.fmax(steps + out.zero_point, low), high), out))


def tabulated(x: Value, function: Function, out: QType) -> Value:
    """A function of 8-bit x through 256 entries, or of int16 x through 513."""
    qtype = domain(x, out)
    with np.errstate(all="ignore"):
        if x.dtype == INT16:
            return lookup(x, const(interpolation.sample(function, qtype, out, FLOAT32), out))
        steps = function(real_inputs(qtype)) * (1 / np.float32(out.scale))
        return look_up_steps(x, dtypes.round_away_from_zero(steps), out)

"""Tells whether a runtime's float32 function, once quantized, surely gives qnn's integers."""

from collections.abc import Callable

import numpy as np

from qnn.dtypes import FLOAT32, FLOAT64, Array
from qnn.ir import Op, QType, Value, const
from qnn.op.builder import qtype_of
from qnn.op.compat.onnxruntime.steps import nearest, scale_of
from qnn.op.quantized.table import every_integer
from qnn.transform.canonicalization import constant_value

#: How far a runtime's function may be from the truth, as a part of |x| + |result| + 1.
_FUNCTION_ERROR = 5e-7


def table_of(function: Callable[[Value], Value], domain: QType) -> Value:
    """What `function` makes of each integer of the domain, as a constant."""
    result = function(const(every_integer(domain.dtype), domain))
    entries = constant_value(result)
    assert entries is not None
    return const(entries, result.qtype)


def every_real(domain: QType) -> Array:
    steps = every_integer(domain.dtype).astype(FLOAT32) - domain.zero_point
    return np.asarray(steps * scale_of(domain))


def survives_float_error(function: Op, domain: QType, table: Value) -> bool:
    """Whether no entry of the function's table is so near a tie that float32 could tip it."""
    reals = every_real(domain).astype(FLOAT64)
    with np.errstate(all="ignore"):
        exact = np.asarray(function.reference(reals))
        margin = _FUNCTION_ERROR * (np.abs(exact) + np.abs(reals) + 1)
        nearby = [nearest(exact + sign * margin, qtype_of(table)) for sign in (-1, 1)]
    return all(np.array_equal(each, np.asarray(table.data)) for each in nearby)

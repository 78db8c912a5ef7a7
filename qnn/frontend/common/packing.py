"""Integers of 2 or 4 bits, several to a byte."""

import numpy as np

from qnn.dtypes import UINT8, Array, DType


def unpacked(data: Array, bits: int, dtype: DType = UINT8) -> Array:
    """The numbers in the bytes of the last axis, the lowest bits first, as uint8 or int8."""
    raised = data[..., None] << np.arange(8 - bits, -1, -bits, dtype=UINT8)
    fields = raised.view(dtype) >> (8 - bits)
    return np.asarray(fields.reshape(*data.shape[:-1], data.shape[-1] * (8 // bits)))

"""The scale and zero point that a quantized operator takes beside each of its tensors."""

from __future__ import annotations

from collections.abc import Callable

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, UINT8, DType
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.layout import b, reshaped
from qnn.ir import QType, Value, const, retype
from qnn.op import prim


@attrs.frozen
class Parameters:
    """A float32 scale and an integer zero point, each a constant or known only at run time."""

    scale: Value
    zero_point: Value

    @staticmethod
    def read(call: OnnxNode, index: int, dtype: DType | None = None) -> Parameters:
        """The scale at `index` and the zero point after it. `dtype` is that of the integers."""
        return Parameters(read_scale(call, index), read_zero_point(call, index + 1, dtype))

    @property
    def is_single(self) -> bool:
        return self.scale.rank == self.zero_point.rank == 0

    def map(self, function: Callable[[Value], Value]) -> Parameters:
        """Rearrange each of the two that is not a single number."""
        return Parameters(*(function(x) if x.rank else x for x in (self.scale, self.zero_point)))

    def in_blocks(self, name: str, axis: int, block: int) -> QType | None:
        """The same as a type with blocks, if they are constants that one can hold."""
        scale, zero = self.scale.data, self.zero_point.data
        if scale is None or zero is None or not scale.size or not np.isfinite(scale).all():
            return None
        usable = scale.ndim and zero.shape in ((), scale.shape)
        return QType(name, scale, zero, axis, block) if usable else None

    def qtype(self, axis: int | None = None) -> QType | None:
        """The same as a type, if they are constants that one can hold, varying along `axis`."""
        scale, zero = self.scale.data, self.zero_point.data
        if scale is None or zero is None or not (np.isfinite(scale) & (scale > 0)).all():
            return None
        if self.is_single:
            return QType(zero.dtype, scale, zero)
        if axis is None or max(scale.ndim, zero.ndim) > 1:
            return None
        alike = zero.size and (zero == zero.flat[0]).all()
        scales = np.broadcast_to(scale, zero.shape) if scale.ndim == 0 else scale
        return QType(zero.dtype, scales, zero.flat[0] if alike else zero, axis)


def _squeezed(value: Value) -> Value:
    return reshaped(value, ()) if all(size == 1 for size in value.shape) else value


def read_scale(call: OnnxNode, index: int) -> Value:
    scale = call.value(index)
    if scale.dtype != FLOAT32:
        raise ModelError(f"the scale (input {index}) is {scale.type}; expected floats")
    return _squeezed(scale)


def read_zero_point(call: OnnxNode, index: int, dtype: DType | None) -> Value:
    if not call.has(index):
        return const(0, dtype or UINT8)
    zero = call.value(index)
    if zero.dtype.kind not in "iu" or zero.dtype != (dtype or zero.dtype):
        expected = dtype or "integers"
        raise ModelError(f"the zero point (input {index}) is {zero.type}; expected {expected}")
    return _squeezed(b.raw(zero))


def fixed_qtype(call: OnnxNode, index: int, dtype: DType | None = None) -> QType:
    """The parameters at `index`, for an operator that takes only single constants."""
    qtype = Parameters.read(call, index, dtype).qtype()
    if qtype is None:
        raise UnsupportedError(
            f"inputs {index} and {index + 1} must be one constant positive scale and one "
            "constant zero point"
        )
    return qtype


def typed(x: Value, qtype: QType) -> Value:
    """The integers of x under this type. A constant keeps its name."""
    # PyTorch casts what it has quantized to the dtype that it has already.
    source = x.node.inputs[0] if x.node and isinstance(x.node.op, prim.Identity) else x
    for candidate in (x, source):
        if candidate.qtype == qtype:
            return candidate
    result = retype(x, qtype)
    return result if x.data is None else result.named(x.name)

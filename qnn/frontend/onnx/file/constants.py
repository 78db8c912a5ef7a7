"""Reads the tensors that a file stores, within itself or beside it."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qnn import dtypes
from qnn.dtypes import FLOAT32, UINT8, Array, DType
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.onnx.file.external_data import DataFiles
from qnn.ir.ownership import adopt
from qnn.resources import limits

#: Types that are held in a wider one.
HALF_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
#: Each with its name in a QType. ONNX numbers uint2 and int2 as 25 and 26.
NARROW: dict[int, str] = {
    TensorProto.INT4: "int4",
    TensorProto.UINT4: "uint4",
    25: "uint2",
    26: "int2",
}


def type_name(code: int) -> str:
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not an ONNX element type in onnx {onnx.__version__}")
    return str(TensorProto.DataType.Name(code)).lower()


def element_type(code: int) -> DType:
    """The dtype in which values of an ONNX element type are computed."""
    name = type_name(code)
    dtype = FLOAT32 if code in HALF_FLOATS else helper.tensor_dtype_to_np_dtype(code)
    if dtype not in dtypes.SUPPORTED:
        raise UnsupportedError(f"the element type {name} is not supported")
    return dtypes.as_dtype(dtype)


def carrier(code: int) -> tuple[DType, int]:
    """Like `element_type`, for a tensor that may be narrow, and with the bits of an element."""
    return dtypes.carrier(NARROW.get(code) or element_type(code))


def read_tensor(tensor: TensorProto, files: DataFiles) -> Array:
    """The tensor's elements, read-only. 16-bit floats and narrow integers are widened."""
    try:
        array = _read(tensor, files)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"the tensor {tensor.name!r}: {error}") from None
    return adopt(array)


def _read(tensor: TensorProto, files: DataFiles) -> Array:
    dtype, bits = carrier(tensor.data_type)
    shape = tuple(tensor.dims)
    limits.check("rank", len(shape), f"the tensor {tensor.name!r}")
    if any(size < 0 for size in shape):
        raise ModelError(f"the shape {shape} has a negative size")
    if tensor.data_location == TensorProto.EXTERNAL:
        count = math.prod(shape)
        width = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        data = files.read(tensor, -(-count * bits // 8) if bits < 8 else count * width)
        if dtype.kind != "b" and tensor.data_type not in (*NARROW, *HALF_FLOATS):
            return np.frombuffer(data, dtype).reshape(shape)
        tensor = TensorProto(data_type=tensor.data_type, dims=shape, raw_data=bytes(data))
    try:
        array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError, OverflowError, onnx.checker.ValidationError):
        raise ModelError(f"its data does not fill the shape {shape}") from None
    # A stored bool may be any byte, where compiled code expects 0 or 1.
    return np.asarray(array.view(UINT8) != 0 if dtype.kind == "b" else array, dtype)

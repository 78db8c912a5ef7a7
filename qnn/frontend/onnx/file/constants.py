"""Reads the tensors that a file stores, within itself or beside it."""

import math
from importlib import metadata

import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT16, FLOAT32, FLOAT64, UINT8, UINT16, Array, DType
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.onnx.file.external_data import DataFiles
from qnn.frontend.onnx.file.protos import TensorProto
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
_DTYPES = {each.name: each for each in dtypes.SUPPORTED if each.kind != "f"} | {
    "float": FLOAT32,
    "double": FLOAT64,
    "float16": FLOAT32,
    "bfloat16": FLOAT32,
}
#: Where a tensor without raw data lists its entries, if not in `int32_data`.
_LISTS: dict[int, str] = {
    TensorProto.FLOAT: "float_data",
    TensorProto.DOUBLE: "double_data",
    TensorProto.INT64: "int64_data",
    TensorProto.UINT32: "uint64_data",
    TensorProto.UINT64: "uint64_data",
}


def type_name(code: int) -> str:
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not an ONNX element type in onnx {metadata.version('onnx')}")
    return str(TensorProto.DataType.Name(code)).lower()


def element_type(code: int) -> DType:
    """The dtype in which values of an ONNX element type are computed."""
    name = type_name(code)
    if name not in _DTYPES:
        raise UnsupportedError(f"the element type {name} is not supported")
    return _DTYPES[name]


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
    code, count = tensor.data_type, math.prod(shape)
    stored = UINT16 if code in HALF_FLOATS else UINT8 if bits < 8 or dtype.kind == "b" else dtype
    try:
        flat = _entries(tensor, stored, -(-count * bits // 8) if bits < 8 else count, files)
        if bits < 8:
            flat = dtypes.unpacked(flat, bits, dtype)[:count]
        elif code == TensorProto.BFLOAT16:
            flat = (flat.astype(np.uint32) << 16).view(FLOAT32)
        elif code == TensorProto.FLOAT16:
            flat = flat.view(FLOAT16)
        # The cast also turns a stored bool, which may be any byte, into 0 or 1.
        return np.asarray(flat, dtype).reshape(shape)
    except ValueError:
        raise ModelError(f"its data does not fill the shape {shape}") from None


def _entries(tensor: TensorProto, stored: DType, count: int, files: DataFiles) -> Array:
    if tensor.HasField("segment"):
        raise UnsupportedError("it is a segment of a larger tensor")
    if tensor.data_location == TensorProto.EXTERNAL:
        return np.frombuffer(files.read(tensor, count * stored.itemsize), stored)
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, stored)
    field = _LISTS.get(tensor.data_type, "int32_data")
    listed = np.array(getattr(tensor, field), field.removesuffix("_data"))
    return listed.astype(stored)

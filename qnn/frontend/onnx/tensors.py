"""Reads the tensors that a file stores, within itself or beside it."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qnn import dtypes
from qnn.dtypes import FLOAT32, INT8, UINT8, Array, DType
from qnn.errors import ModelError, UnsupportedError
from qnn.resources import limits

#: Types that are held in a wider one.
HALF_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FOUR_BIT: dict[int, DType] = {TensorProto.INT4: INT8, TensorProto.UINT4: UINT8}


def type_name(code: int) -> str:
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not an ONNX element type")
    return str(TensorProto.DataType.Name(code)).lower()


def element_type(code: int) -> DType:
    """The dtype in which values of an ONNX element type are computed."""
    name = type_name(code)
    dtype = FLOAT32 if code in HALF_FLOATS else helper.tensor_dtype_to_np_dtype(code)
    if dtype not in dtypes.SUPPORTED:
        raise UnsupportedError(f"the element type {name} is not supported")
    return dtypes.as_dtype(dtype)


def read_tensor(tensor: TensorProto, folder: Path | None) -> Array:
    """The tensor's elements, read-only. 16-bit floats and 4-bit integers are widened."""
    try:
        array = _read(tensor, folder)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"the tensor {tensor.name!r}: {error}") from None
    array.flags.writeable = False
    return array


def _read(tensor: TensorProto, folder: Path | None) -> Array:
    dtype = FOUR_BIT.get(tensor.data_type) or element_type(tensor.data_type)
    shape = tuple(tensor.dims)
    limits.check("rank", len(shape), f"the tensor {tensor.name!r}")
    if any(size < 0 for size in shape):
        raise ModelError(f"the shape {shape} has a negative size")
    if tensor.data_location == TensorProto.EXTERNAL:
        data = _external_bytes(tensor, folder)
        tensor = TensorProto(data_type=tensor.data_type, dims=shape, raw_data=data)
    try:
        array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError, OverflowError, onnx.checker.ValidationError):
        raise ModelError(f"its data does not fill the shape {shape}") from None
    # A stored bool may be any byte, where compiled code expects 0 or 1.
    return np.asarray(array.view(UINT8) != 0 if dtype.kind == "b" else array, dtype)


def _external_bytes(tensor: TensorProto, folder: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if folder is None:
        raise ModelError(f"its data is in the file {location!r}; load the model by its path")
    count = math.prod(tensor.dims)
    width: int = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    length = (count + 1) // 2 if tensor.data_type in FOUR_BIT else count * width
    try:
        offset = int(entries.get("offset", 0))
        path: Path = (folder / location).resolve()
        if not path.is_relative_to(folder.resolve()):
            raise ModelError(f"its data file {location!r} is outside the model's folder")
        if not path.is_file():
            raise ModelError(f"its data file {location!r} is not in {folder}")
        stated = int(entries.get("length", 0)) or length
        if stated != length or not 0 <= offset <= path.stat().st_size - length:
            raise ModelError(f"{location!r} does not hold its {length} bytes at offset {offset}")
        limits.check("file_bytes", length, f"the tensor {tensor.name!r}")
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise ModelError(f"its data in {location!r} cannot be read: {error}") from None

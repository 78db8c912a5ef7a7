"""Checks what `call` of call.ll assumes of the insides of CPython and NumPy."""

import ctypes
import functools
import sys
from typing import Any

import numpy as np

from qnn import dtypes
from qnn.codegen.jit import memory
from qnn.dtypes import Array

#: The words of an object that come before its type.
HEAD_WORDS = object.__basicsize__ // 8 - 1

_NUMPY_ABI = 0x02000000
#: Places in NumPy's C API, which its ABI fixes.
_ABI_VERSION, _ARRAY_TYPE, _NEW_FROM_DESCR = 0, 2, 94
_C_CONTIGUOUS, _ALIGNED = 0x001, 0x100


class _Array(ctypes.Structure):
    _fields_ = (
        ("head", ctypes.c_int64 * HEAD_WORDS),
        ("type", ctypes.c_size_t),
        ("data", ctypes.c_size_t),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides_and_base", ctypes.c_size_t * 2),
        ("dtype", ctypes.c_size_t),
        ("flags", ctypes.c_int32),
    )


class _Dtype(ctypes.Structure):
    _fields_ = (
        ("head", ctypes.c_int64 * (HEAD_WORDS + 2)),
        ("kind_and_code", ctypes.c_char * 2),
        ("order", ctypes.c_char),
        ("unused", ctypes.c_char),
        ("number", ctypes.c_int32),
    )


@functools.cache
def array_constructor() -> int | None:
    """The address of PyArray_NewFromDescr, or None if objects are not as call.ll reads them."""
    if sys.implementation.name != "cpython":
        return None
    grid = np.zeros((2, 3), np.int32)
    arrays = (grid, grid.T, np.zeros(9, np.uint8)[1:].view(np.float32))
    kinds = [*dtypes.STORED, grid.dtype.newbyteorder()]
    if not (all(map(_is_known_array, arrays)) and all(map(_is_known_dtype, kinds))):
        return None
    try:
        api = _numpy_api()
    except (KeyError, AttributeError, ValueError):
        return None
    # The first comparison shows that this is the table, before anything in it is called.
    if api[_ARRAY_TYPE] != id(np.ndarray):
        return None
    version = ctypes.PYFUNCTYPE(ctypes.c_uint)(api[_ABI_VERSION])()
    return int(api[_NEW_FROM_DESCR]) if version == _NUMPY_ABI else None


def _is_known_array(array: Array) -> bool:
    if type(array).__basicsize__ < ctypes.sizeof(_Array):
        return False
    seen = _Array.from_address(id(array))
    flags = _C_CONTIGUOUS * array.flags.c_contiguous | _ALIGNED * array.flags.aligned
    return (
        (seen.type, seen.data, seen.rank) == (id(np.ndarray), memory.address_of(array), array.ndim)
        and (seen.dtype, seen.flags & (_C_CONTIGUOUS | _ALIGNED)) == (id(array.dtype), flags)
        # Last, since it follows a pointer.
        and tuple(seen.shape[: array.ndim]) == array.shape
    )


def _is_known_dtype(dtype: "np.dtype[Any]") -> bool:
    if type(dtype).__basicsize__ < ctypes.sizeof(_Dtype):
        return False
    seen = _Dtype.from_address(id(dtype))
    return (seen.order, seen.number) == (dtype.byteorder.encode(), dtype.num)


def _numpy_api() -> Any:
    table = ctypes.POINTER(ctypes.c_void_p)
    signature = ctypes.PYFUNCTYPE(table, ctypes.py_object, ctypes.c_char_p)
    open_capsule = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    return open_capsule(sys.modules["numpy._core._multiarray_umath"]._ARRAY_API, None)

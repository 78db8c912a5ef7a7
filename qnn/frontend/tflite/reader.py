"""Reads a TFLite flatbuffer, trusting none of its offsets, lengths or indices."""

import functools
import math
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np
import tflite

from qnn import dtypes
from qnn.dtypes import FLOAT32, INT8, Array, DType
from qnn.errors import GraphError, ModelError, UnsupportedError
from qnn.frontend.tflite.model import Operator, Subgraph, TensorInfo
from qnn.ir import QType, Tensor

Item = TypeVar("Item")

_SCHEMA_VERSION = 3
_MAX_RANK = 32
#: TFLite itself counts a tensor's elements in an int.
_MAX_ELEMENTS = 2**31 - 1
#: Stands in for the scale 0 of a dead channel. Any multiplier made from it is 0.
_DEAD_SCALE = 2.0**-126


def _names(enum: type) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if isinstance(code, int)}


_OPERATORS = _names(tflite.BuiltinOperator)
_OPTIONS = _names(tflite.BuiltinOptions)
_TYPES = _names(tflite.TensorType)
_DTYPES = {dtype.name.upper(): dtype for dtype in dtypes.SUPPORTED}
_WIDENED = {"FLOAT16": FLOAT32, "BFLOAT16": FLOAT32, "INT4": INT8}


def read(data: bytes) -> tuple[Subgraph, ...]:
    """Return the subgraphs of a file, or raise ModelError."""
    if data[4:8] != b"TFL3":
        found = f"{data[4:8]!r} at byte 4" if len(data) >= 8 else f"only {len(data)} bytes"
        raise ModelError(f"not a TFLite model: found {found}; expected the identifier b'TFL3'")
    try:
        return _Reader(data, tflite.Model.GetRootAs(data, 0), 4 * len(data)).subgraphs()
    except (struct.error, IndexError, TypeError, ValueError, OverflowError):
        # How the flatbuffers runtime reports an offset that leaves the file.
        raise ModelError(
            f"the TFLite model is truncated or damaged: it refers to data outside its "
            f"{len(data)} bytes"
        ) from None


@attrs.define
class _Reader:
    data: bytes
    root: Any
    #: Tables may be shared, so a small file could ask for any amount of work. This bounds it.
    entries_left: int

    def spend(self, entries: int) -> None:
        self.entries_left -= entries
        if self.entries_left < 0:
            raise ModelError("the TFLite model is damaged: its lists are longer than the file")

    def tables(self, get: Callable[[int], Any], length: int) -> Iterator[Any]:
        self.spend(32 * length)
        return map(get, range(length))

    def vector(self, array: Array | int) -> list[Any]:
        """A vector's entries. The schema package gives 0 for an absent one."""
        if isinstance(array, int):
            return []
        self.spend(array.size)
        return list(array.tolist())

    def text(self, raw: bytes | None) -> str:
        self.spend(len(raw or b""))
        return (raw or b"").decode(errors="replace")

    def subgraphs(self) -> tuple[Subgraph, ...]:
        root = self.root
        if root.Version() != _SCHEMA_VERSION:
            raise ModelError(f"the TFLite schema version is {root.Version()}; expected 3")
        if not root.SubgraphsLength():
            raise ModelError("the TFLite model has no subgraph")
        codes = self.tables(root.OperatorCodes, root.OperatorCodesLength())
        names = [self.operator_name(code) for code in codes]
        tables = self.tables(root.Subgraphs, root.SubgraphsLength())
        return tuple(self.subgraph(table, names) for table in tables)

    def operator_name(self, table: Any) -> str:
        code = max(table.BuiltinCode(), table.DeprecatedBuiltinCode())
        name = _OPERATORS.get(code, f"BUILTIN_{code}")
        return f"CUSTOM:{self.text(table.CustomCode())}" if name == "CUSTOM" else name

    def subgraph(self, table: Any, names: Sequence[str]) -> Subgraph:
        tensors: list[TensorInfo] = []
        taken: set[str] = set()
        for index, entry in enumerate(self.tables(table.Tensors, table.TensorsLength())):
            name = self.text(entry.Name()) or f"tensor_{index}"
            while name in taken:
                name = f"{name}_{index}"
            taken.add(name)
            try:
                tensors.append(self.tensor(entry, name))
            except (GraphError, ModelError) as error:
                raise ModelError(f"tensor {name!r}: {error}") from None
        operators = self.tables(table.Operators, table.OperatorsLength())
        return Subgraph(
            self.listed(tensors, table.InputsAsNumpy(), "the list of inputs"),
            self.listed(tensors, table.OutputsAsNumpy(), "the list of outputs"),
            tuple(self.operator(entry, names, tensors) for entry in operators),
        )

    def listed(
        self, tensors: Sequence[TensorInfo], indices: Array | int, owner: str
    ) -> tuple[TensorInfo, ...]:
        return tuple(_entry(tensors, index, owner, "tensor") for index in self.vector(indices))

    def operator(self, table: Any, names: Sequence[str], tensors: Sequence[TensorInfo]) -> Operator:
        name = _entry(names, table.OpcodeIndex(), "an operator", "operator code")
        inputs = [
            None if index == -1 else _entry(tensors, index, name, "tensor")
            for index in self.vector(table.InputsAsNumpy())
        ]
        return Operator(
            name,
            tuple(inputs),
            self.listed(tensors, table.OutputsAsNumpy(), name),
            self.listed(tensors, table.IntermediatesAsNumpy(), name),
            self.options(table),
            bytes(self.vector(table.CustomOptionsAsNumpy())),
        )

    def options(self, operator: Any) -> dict[str, Any]:
        union, kind = operator.BuiltinOptions(), _OPTIONS.get(operator.BuiltinOptionsType(), "")
        if union is None or not hasattr(tflite, kind):
            return {}
        table = getattr(tflite, kind)()
        table.Init(union.Bytes, union.Pos)
        options = {}
        for field, getter in _fields(kind).items():
            value = getattr(table, getter)()
            if getter.endswith("AsNumpy"):
                value = tuple(self.vector(value))
            options[field] = self.text(value) if isinstance(value, bytes) else value
        return options

    def tensor(self, table: Any, name: str) -> TensorInfo:
        shape = tuple(self.vector(table.ShapeAsNumpy()))
        if len(shape) > _MAX_RANK:
            raise ModelError(f"the rank is {len(shape)}; the limit is {_MAX_RANK}")
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
            raise ModelError(f"the shape {shape} is negative, or has 2^31 elements or more")
        signature = self.vector(table.ShapeSignatureAsNumpy())[: len(shape)]
        type_name = _TYPES.get(table.Type(), f"type {table.Type()}")
        dtype = _DTYPES.get(type_name)
        stored = self.buffer(table.Buffer())
        data = None
        if stored and table.Sparsity() is not None:
            raise UnsupportedError(f"tensor {name!r} is sparse; convert the model without sparsity")
        if stored and (dtype is not None or type_name in _WIDENED):
            data = _decode(stored, type_name, shape)
            dtype = data.dtype
        qtype = self.qtype(table.Quantization(), dtype, shape, data is not None)
        open_axes = tuple(axis for axis, size in enumerate(signature) if size < 0)
        return TensorInfo(name, shape, open_axes, type_name, dtype, qtype, data, table.IsVariable())

    def buffer(self, index: int) -> memoryview:
        if index == 0:
            return memoryview(b"")
        if index >= self.root.BuffersLength():
            raise ModelError(f"its buffer is {index}, but there are {self.root.BuffersLength()}")
        table = self.root.Buffers(index)
        if table.Offset() <= 1:
            return memoryview(table.DataAsNumpy() if table.DataLength() else b"")
        # Large models keep their weights after the flatbuffer.
        if table.Offset() + table.Size() > len(self.data):
            raise ModelError(f"its data lies past the end of the file's {len(self.data)} bytes")
        return memoryview(self.data)[table.Offset() : table.Offset() + table.Size()]

    def qtype(
        self, table: Any, dtype: DType | None, shape: tuple[int, ...], constant: bool
    ) -> QType | None:
        if table is None or dtype is None or dtype not in dtypes.QUANTIZED:
            return None
        if table.DetailsType():
            raise UnsupportedError("custom and blockwise quantization are not supported")
        scales = np.array(self.vector(table.ScaleAsNumpy()))
        zeros = np.array(self.vector(table.ZeroPointAsNumpy()) or [0])
        if not scales.any() and scales.size < 2:
            return None
        if scales.size == 1:
            return QType(dtype, scales[0], zeros[0])
        if constant:
            scales[scales == 0] = _DEAD_SCALE
        # Early converters gave a depthwise bias the axis of its weights.
        axis = 0 if len(shape) == 1 else table.QuantizedDimension()
        if zeros.size not in (1, scales.size):
            raise ModelError(f"it has {scales.size} scales, but {zeros.size} zero points")
        qtype = QType(dtype, scales, zeros[0] if (zeros == zeros[0]).all() else zeros, axis)
        return Tensor(shape, qtype).qtype


def _entry(items: Sequence[Item], index: int, owner: str, noun: str) -> Item:
    if not 0 <= index < len(items):
        raise ModelError(f"{owner} refers to {noun} {index}, but there are {len(items)}")
    return items[index]


@functools.cache
def _fields(kind: str) -> dict[str, str]:
    """The fields of an options table, by the schema's names, with the method that reads each."""
    methods = [name for name, member in vars(getattr(tflite, kind)).items() if callable(member)]
    vectors = [name.removesuffix("AsNumpy") for name in methods if name.endswith("AsNumpy")]
    helpers = {name + end for name in vectors for end in ("AsNumpy", "Length", "IsNone")}
    return {
        re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): name + "AsNumpy" * (name in vectors)
        for name in methods
        if name not in helpers and name not in ("Init", "__init__")
    }


def _decode(stored: memoryview, type_name: str, shape: tuple[int, ...]) -> Array:
    count = math.prod(shape)
    layout = np.dtype(
        {"INT4": "u1", "BFLOAT16": "u2", "BOOL": "u1"}.get(type_name, type_name.lower())
    )
    entries = (count + 1) // 2 if type_name == "INT4" else count
    if len(stored) < entries * layout.itemsize:
        raise ModelError(
            f"its buffer has {len(stored)} bytes; {type_name} of shape {shape} needs "
            f"{entries * layout.itemsize}"
        )
    flat = np.frombuffer(stored, layout.newbyteorder("<"), entries)
    if type_name == "INT4":
        flat = np.stack([flat << 4, flat], axis=1).view(INT8).ravel()[:count] >> 4
    elif type_name == "BFLOAT16":
        flat = (flat.astype(np.uint32) << 16).view(FLOAT32)
    array = np.require(flat, _WIDENED.get(type_name, _DTYPES.get(type_name)), "A").reshape(shape)
    array.flags.writeable = False
    return array

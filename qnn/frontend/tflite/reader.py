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
from flatbuffers.number_types import Int32Flags

from qnn import dtypes
from qnn.dtypes import Array, DType
from qnn.errors import GraphError, ModelError, UnsupportedError
from qnn.frontend.tflite import constants
from qnn.frontend.tflite.model import Operator, Subgraph, TensorInfo
from qnn.ir import QType, Tensor
from qnn.resources import limits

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
_LATER_OPTIONS = _names(tflite.BuiltinOptions2)
_INDEX_VECTORS = _names(tflite.SparseIndexVector)
# These are newer than the schema package.
_TYPES = _names(tflite.TensorType) | {19: "INT2", 20: "UINT4"}
_BLOCKWISE = 2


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
    #: The size of the constants that are no view of the file.
    expanded_bytes: int = 0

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
        # The schema package's BuiltinCode() gives the deprecated field, which some tools leave 0.
        code = max(_int_field(table._tab, 3), table.DeprecatedBuiltinCode())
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
                tensors.append(self.tensor(entry, name, table))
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
        if union is None:
            union = operator.BuiltinOptions2()
            kind = _LATER_OPTIONS.get(operator.BuiltinOptions2Type(), "")
        if union is None or not hasattr(tflite, kind):
            return {}
        table, options = _as_table(union, kind), {}
        for field, getter in _fields(kind).items():
            value = getattr(table, getter)()
            if getter.endswith("AsNumpy"):
                value = tuple(self.vector(value))
            options[field] = self.text(value) if isinstance(value, bytes) else value
        return options

    def shape(self, table: Any) -> tuple[int, ...]:
        shape = tuple(self.vector(table.ShapeAsNumpy()))
        if len(shape) > _MAX_RANK:
            raise ModelError(f"the rank is {len(shape)}; the limit is {_MAX_RANK}")
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
            raise ModelError(f"the shape {shape} is negative, or has 2^31 elements or more")
        return shape

    def tensor(self, table: Any, name: str, subgraph: Any) -> TensorInfo:
        shape = self.shape(table)
        signature = self.vector(table.ShapeSignatureAsNumpy())[: len(shape)]
        type_name = _TYPES.get(table.Type(), f"type {table.Type()}")
        data, quantization = self.constant(table, shape), table.Quantization()
        if quantization is not None and quantization.DetailsType():
            data, quantization = self.blockwise(data, quantization, subgraph), None
        dtype = constants.DTYPES.get(type_name) if data is None else data.dtype
        qtype = self.qtype(quantization, dtype, shape, data is not None)
        open_axes = tuple(axis for axis, size in enumerate(signature) if size < 0)
        return TensorInfo(name, shape, open_axes, type_name, dtype, qtype, data, table.IsVariable())

    def constant(self, table: Any, shape: tuple[int, ...]) -> Array | None:
        stored, type_name = self.buffer(table.Buffer()), _TYPES.get(table.Type(), "")
        if not stored or type_name not in constants.DTYPES | constants.WIDENED:
            return None
        if (sparsity := table.Sparsity()) is None:
            data = constants.decode(stored, type_name, shape)
        else:
            levels = self.tables(sparsity.DimMetadata, sparsity.DimMetadataLength())
            axes = map(self.vector, (sparsity.TraversalOrderAsNumpy(), sparsity.BlockMapAsNumpy()))
            layout = constants.Sparsity(next(axes), next(axes), list(map(self.level, levels)))
            data = layout.decode(stored, type_name, shape)
        if sparsity is not None or type_name in constants.WIDENED:
            self.expanded_bytes += data.nbytes
            limits.check("file_bytes", self.expanded_bytes, "the model, once unpacked,")
        return data

    def level(self, table: Any) -> int | tuple[Array, Array]:
        if table.Format() == tflite.DimensionType.DENSE:
            return int(table.DenseSize())
        return (
            self.indices(table.ArraySegments(), table.ArraySegmentsType()),
            self.indices(table.ArrayIndices(), table.ArrayIndicesType()),
        )

    def indices(self, union: Any, kind: int) -> Array:
        if union is None or not hasattr(tflite, _INDEX_VECTORS.get(kind, "")):
            raise ModelError("it is sparse, but has no indices")
        values = _as_table(union, _INDEX_VECTORS[kind]).ValuesAsNumpy()
        return np.array(self.vector(values), np.int64)

    def blockwise(self, integers: Array | None, quantization: Any, subgraph: Any) -> Array:
        """The real numbers of weights whose scales are another tensor."""
        details = quantization.Details()
        known = quantization.DetailsType() == _BLOCKWISE and details is not None
        # The fields are the scales, the zero points, the block's size, and its shape.
        if not known or integers is None or _int_field(details, 1) >= 0 or details.Offset(10):
            raise UnsupportedError(
                "of the custom quantizations, only symmetric blocks along a row of constant "
                "weights are supported"
            )
        at = _entry(range(subgraph.TensorsLength()), _int_field(details, 0), "it", "tensor")
        table = subgraph.Tensors(at)
        scales = self.constant(table, self.shape(table))
        if scales is None:
            raise ModelError("the scales of its blocks are not a constant")
        return constants.scale_blocks(integers, scales, _int_field(details, 2))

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


def _as_table(union: Any, kind: str) -> Any:
    table = getattr(tflite, kind)()
    table.Init(union.Bytes, union.Pos)
    return table


def _int_field(table: Any, index: int) -> int:
    return int(table.GetSlot(4 + 2 * index, 0, Int32Flags))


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

"""Reads a TFLite flatbuffer, trusting none of its offsets, lengths or indices."""

import functools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import Array, DType
from qnn.errors import GraphError, ModelError, UnsupportedError
from qnn.frontend.tflite.file import constants, schema
from qnn.frontend.tflite.file.model import Operator, Subgraph, TensorInfo
from qnn.ir import QType, Tensor
from qnn.resources import limits

Item = TypeVar("Item")
#: An operator's name, and what the reader does not know of its code.
_Code: TypeAlias = tuple[str, str | None]

_SCHEMA_VERSION = 3
_MAX_RANK = 32
#: TFLite itself counts a tensor's elements in an int.
_MAX_ELEMENTS = 2**31 - 1
#: Stands in for the scale 0 of a dead channel. Any multiplier made from it is 0.
_DEAD_SCALE = 2.0**-126


def read(data: bytes) -> tuple[Subgraph, ...]:
    """Return the subgraphs of a file, or raise ModelError."""
    if data[4:8] != b"TFL3":
        found = f"{data[4:8]!r} at byte 4" if len(data) >= 8 else f"only {len(data)} bytes"
        raise ModelError(f"not a TFLite model: found {found}; expected the identifier b'TFL3'")
    try:
        root = schema.generated("Model").GetRootAs(data, 0)
        return _Reader(data, root, 4 * len(data)).subgraphs()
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
        codes = list(map(self.code, self.tables(root.OperatorCodes, root.OperatorCodesLength())))
        tables = self.tables(root.Subgraphs, root.SubgraphsLength())
        return tuple(self.subgraph(table, codes) for table in tables)

    def code(self, table: Any) -> _Code:
        # The schema package's BuiltinCode() gives the deprecated field, which some tools leave 0.
        code = max(schema.int_field(table._tab, 3), table.DeprecatedBuiltinCode())
        name = schema.OPERATORS.get(code, f"BUILTIN_{code}")
        name = f"CUSTOM:{self.text(table.CustomCode())}" if name == "CUSTOM" else name
        version = table.Version()
        if version > (newest := schema.NEWEST_VERSIONS.get(name, version)):
            return name, f"version {version}, which is past {newest},"
        return name, schema.unknown_field(table._tab, "OperatorCode")

    def subgraph(self, table: Any, codes: Sequence[_Code]) -> Subgraph:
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
            except UnsupportedError as error:
                raise UnsupportedError(f"tensor {name!r}: {error}") from None
        operators = self.tables(table.Operators, table.OperatorsLength())
        return Subgraph(
            self.listed(tensors, table.InputsAsNumpy(), "the list of inputs"),
            self.listed(tensors, table.OutputsAsNumpy(), "the list of outputs"),
            tuple(self.operator(entry, codes, tensors) for entry in operators),
        )

    def listed(
        self, tensors: Sequence[TensorInfo], indices: Array | int, owner: str
    ) -> tuple[TensorInfo, ...]:
        return tuple(_entry(tensors, index, owner, "tensor") for index in self.vector(indices))

    def operator(
        self, table: Any, codes: Sequence[_Code], tensors: Sequence[TensorInfo]
    ) -> Operator:
        name, unknown = _entry(codes, table.OpcodeIndex(), "an operator", "operator code")
        inputs = [
            None if index == -1 else _entry(tensors, index, name, "tensor")
            for index in self.vector(table.InputsAsNumpy())
        ]
        options, changed, unknown_option = self.options(table, name)
        custom = self.outside(table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize())
        self.spend(len(custom))
        return Operator(
            name,
            tuple(inputs),
            self.listed(tensors, table.OutputsAsNumpy(), name),
            self.listed(tensors, table.IntermediatesAsNumpy(), name),
            options,
            changed,
            bytes(self.vector(table.CustomOptionsAsNumpy()) or custom),
            unknown or unknown_option or schema.unknown_field(table._tab, "Operator"),
        )

    def options(
        self, operator: Any, name: str
    ) -> tuple[dict[str, Any], tuple[str, ...], str | None]:
        """The options, those that are not at their defaults, and one that is unknown."""
        union, code = operator.BuiltinOptions(), operator.BuiltinOptionsType()
        kinds = schema.OPTIONS
        if union is None or not code:
            union, code = operator.BuiltinOptions2(), operator.BuiltinOptions2Type()
            kinds = schema.LATER_OPTIONS
        if union is None or not code:
            return {}, (), None
        kind = kinds.get(code, f"options table {code}")
        unknown = schema.unknown_field(union, kind)
        if code not in kinds:
            return {}, (), unknown
        options = self.fields(schema.as_table(union, kind))
        defaults = _defaults(kind)
        changed = tuple(field for field in options if options[field] != defaults[field])
        # LiteRT reads no table but the operator's own.
        return options if schema.takes(name, kind) else {}, changed, unknown

    def fields(self, table: Any) -> dict[str, Any]:
        options = {}
        for field, getter in schema.fields(type(table).__name__).items():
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
        type_name = schema.TYPES.get(table.Type()) or f"type {table.Type()}"
        data, quantization = self.constant(table, shape), table.Quantization()
        if quantization is not None:
            _require_known(quantization)
        dtype = (
            (constants.DTYPES | constants.WIDENED).get(type_name) if data is None else data.dtype
        )
        bits = None if data is None else constants.PACKED_BITS.get(type_name)
        qtype: QType | None
        if quantization is not None and quantization.DetailsType():
            qtype = self.blockwise(data, bits, quantization, subgraph)
        elif (qtype := self.qtype(quantization, dtype, shape, data is not None)) and bits:
            low, high = dtypes.range_of_bits(qtype.dtype, bits)
            if low <= np.min(qtype.zero_point) and np.max(qtype.zero_point) <= high:
                qtype = attrs.evolve(qtype, bits=bits)
        open_axes = tuple(axis for axis, size in enumerate(signature) if size < 0)
        return TensorInfo(name, shape, open_axes, type_name, dtype, qtype, data, table.IsVariable())

    def constant(self, table: Any, shape: tuple[int, ...]) -> Array | None:
        _require_known(table)
        stored, type_name = self.buffer(table.Buffer()), schema.TYPES.get(table.Type(), "")
        if not stored or type_name not in constants.DTYPES | constants.WIDENED:
            return None
        if (sparsity := table.Sparsity()) is None:
            data = constants.decode(stored, type_name, shape)
        else:
            _require_known(sparsity)
            levels = self.tables(sparsity.DimMetadata, sparsity.DimMetadataLength())
            axes = map(self.vector, (sparsity.TraversalOrderAsNumpy(), sparsity.BlockMapAsNumpy()))
            layout = constants.Sparsity(next(axes), next(axes), list(map(self.level, levels)))
            data = layout.decode(stored, type_name, shape)
        if sparsity is not None or type_name in constants.WIDENED:
            self.expand(data.nbytes)
        return data

    def expand(self, size: int) -> None:
        self.expanded_bytes += size
        limits.check("file_bytes", self.expanded_bytes, "the model, once unpacked,")

    def level(self, table: Any) -> int | tuple[Array, Array]:
        _require_known(table)
        if table.Format() == schema.DimensionType.DENSE:
            return int(table.DenseSize())
        if table.Format() != schema.DimensionType.SPARSE_CSR:
            raise UnsupportedError(f"the sparse format {table.Format()} is not supported")
        return (
            self.indices(table.ArraySegments(), table.ArraySegmentsType()),
            self.indices(table.ArrayIndices(), table.ArrayIndicesType()),
        )

    def indices(self, union: Any, kind: int) -> Array:
        if union is None or not kind or kind not in schema.INDEX_VECTORS:
            raise ModelError("it is sparse, but has no indices")
        values = schema.as_table(union, schema.INDEX_VECTORS[kind]).ValuesAsNumpy()
        return np.array(self.vector(values), np.int64)

    def blockwise(
        self, integers: Array | None, bits: int | None, quantization: Any, subgraph: Any
    ) -> QType:
        """The type of weights whose scales are another tensor."""
        details, code = quantization.Details(), quantization.DetailsType()
        kind = schema.DETAILS.get(code, f"the quantization of kind {code}")
        if kind != "BlockwiseQuantization":
            raise UnsupportedError(f"{kind} is not supported")
        if details is None:
            raise ModelError(f"its {kind} is missing")
        if field := schema.unknown_field(details, kind):
            raise UnsupportedError(f"{field} is not supported")
        if integers is None or integers.dtype.kind not in "iu":
            raise UnsupportedError(f"{kind} is supported only for constant integers")
        # The fields are the scales, the zero points, the block's size, and its shape.
        scales, zeros, size = (schema.int_field(details, slot) for slot in range(3))
        block = self.vector(schema.ints_field(details, 3)) or [*[1] * (integers.ndim - 1), size]
        self.expand(4 * integers.size // max(block[-1], 1))
        return constants.blocked_type(
            integers,
            bits,
            self.parameters(subgraph, scales, "scales"),
            None if zeros < 0 else self.parameters(subgraph, zeros, "zero points"),
            block,
        )

    def parameters(self, subgraph: Any, index: int, role: str) -> Array:
        table = subgraph.Tensors(_entry(range(subgraph.TensorsLength()), index, "it", "tensor"))
        data = self.constant(table, self.shape(table))
        if data is None:
            raise ModelError(f"the {role} of its blocks are not a constant")
        return data

    def buffer(self, index: int) -> memoryview:
        if index == 0:
            return memoryview(b"")
        if index >= self.root.BuffersLength():
            raise ModelError(f"its buffer is {index}, but there are {self.root.BuffersLength()}")
        table = self.root.Buffers(index)
        _require_known(table)
        inside = table.DataAsNumpy() if table.DataLength() else b""
        return self.outside(table.Offset(), table.Size()) or memoryview(inside)

    def outside(self, offset: int, size: int) -> memoryview:
        """Large models keep weights and custom options after the flatbuffer. 0 and 1 mean none."""
        if offset <= 1:
            return memoryview(b"")
        if offset + size > len(self.data):
            raise ModelError(
                f"{size} bytes at {offset} lie past the end of the file's {len(self.data)} bytes"
            )
        return memoryview(self.data)[offset : offset + size]

    def qtype(
        self, table: Any, dtype: DType | None, shape: tuple[int, ...], constant: bool
    ) -> QType | None:
        if table is None or dtype is None or dtype not in dtypes.QUANTIZED:
            return None
        given = table.ScaleAsNumpy(), table.ZeroPointAsNumpy()
        with np.errstate(invalid="ignore"):  # QType refuses a NaN
            scales, zeros = np.array(given[0], np.float64, ndmin=1), np.atleast_1d(given[1])
        zeros = zeros if zeros.size else np.zeros(1, np.int64)
        self.spend(scales.size + zeros.size)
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


@functools.cache
def _defaults(kind: str) -> dict[str, Any]:
    return _Reader(b"", None, 0).fields(schema.empty_table(kind))


def _require_known(table: Any) -> None:
    if field := schema.unknown_field(table._tab, type(table).__name__):
        raise UnsupportedError(f"{field} is not supported")


def _entry(items: Sequence[Item], index: int, owner: str, noun: str) -> Item:
    if not 0 <= index < len(items):
        raise ModelError(f"{owner} refers to {noun} {index}, but there are {len(items)}")
    return items[index]

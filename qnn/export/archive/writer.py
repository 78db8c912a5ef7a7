"""A graph as a JSON document, with its arrays set aside."""

import enum
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from qnn.dtypes import STORED, Array, packed
from qnn.errors import UnsupportedError
from qnn.export.archive import schema
from qnn.ir import Dim, Graph, Node, Op, QType, Size, Value, dims
from qnn.op.support.blocks import narrowest

_ALIGNMENT = 8

#: The format shares no parts of an expression, so its length can double with each layer.
_MAX_PARTS = 100_000


class Writer:
    def __init__(self) -> None:
        #: The earliest version of the format that holds what was written.
        self.version = 1
        #: Each with the bits of an element, if it is stored packed.
        self._arrays: list[tuple[Array, int | None]] = []
        self._indices: dict[tuple[int, int | None], int] = {}
        self._qtypes: dict[tuple[QType, int | None], int] = {}

    def document(self, graph: Graph) -> dict[str, Any]:
        body = self._graph(graph)
        qtypes = [self._qtype(qtype) for qtype, _ in self._qtypes]
        arrays, offset = [], 0
        for array, bits in self._arrays:
            entry = {"dtype": array.dtype.name, "shape": array.shape, "offset": offset}
            arrays.append(entry | {"bits": bits} if bits else entry)
            size = -(-array.size * bits // 8) if bits else array.nbytes
            offset += size + -size % _ALIGNMENT
        return {"graph": body, "qtypes": qtypes, "arrays": arrays}

    def chunks(self) -> Iterator[bytes]:
        """The bytes of the arrays that `document` listed."""
        for array, bits in self._arrays:
            array = packed(array.reshape(-1), bits) if bits else array
            yield array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
            yield bytes(-array.nbytes % _ALIGNMENT)

    def _graph(self, graph: Graph) -> dict[str, Any]:
        constants = {value: value.data for value in graph.values() if value.data is not None}
        results = [value for node in graph.nodes for value in node.outputs]
        ids = {value: index for index, value in enumerate([*graph.sources, *constants, *results])}
        unrounded = {name: self._qtype_index(t) for name, t in graph.notes.unrounded.items()}
        notes = {"half_ports": dict(graph.notes.half_ports), "unrounded": unrounded}
        return {
            "inputs": [self._value(value) for value in graph.inputs],
            "states": [
                self._value(state.value)
                | {"initial": self._array(state.initial), "update": ids[state.update]}
                for state in graph.states
            ],
            "constants": [
                self._value(value) | {"data": self._array(data, value.qtype)}
                for value, data in constants.items()
            ],
            "nodes": [self._node(node, ids) for node in graph.nodes],
            "outputs": [ids[value] for value in graph.outputs],
            **{key: entries for key, entries in notes.items() if entries},
        }

    def _value(self, value: Value) -> dict[str, Any]:
        element = value.dtype.name if value.qtype is None else self._qtype_index(value.qtype)
        return {"name": value.name, "shape": [_size(size) for size in value.shape], "type": element}

    def _node(self, node: Node, ids: dict[Value, int]) -> dict[str, Any]:
        return {
            "op": node.op.name,
            "attrs": self._fields(node.op, node.op),
            "inputs": [ids[value] for value in node.inputs],
            "outputs": [value.name for value in node.outputs],
        }

    def _fields(self, record: Any, op: Op) -> dict[str, Any]:
        schema.check_fields(record)
        cls: Any = type(record)
        return {name: self._attr(getattr(record, name), op) for name in schema.fields(cls)}

    def _attr(self, value: Any, op: Op) -> Any:
        cls = type(value)
        if value is None or cls in (bool, int, str) or (cls is float and math.isfinite(value)):
            return value
        if cls is tuple:
            return [self._attr(item, op) for item in value]
        op_class: Any = type(op)
        if schema.named_classes(op_class).get(cls.__name__) is cls:
            if isinstance(value, enum.Enum):
                return {"enum": [cls.__name__, value.name]}
            return {"record": [cls.__name__, self._fields(value, op)]}
        match value:
            case np.generic() | np.ndarray() if value.dtype in STORED:
                kind = "array" if isinstance(value, np.ndarray) else "scalar"
                return {kind: self._array(np.asarray(value))}
            case float():
                return {"float": str(value)}
            case bytes():
                return {"bytes": self._array(np.frombuffer(value, np.uint8))}
            case np.dtype():
                return {"dtype": value.name}
            case QType():
                return {"qtype": self._qtype_index(value)}
            case Dim():
                return _size(value)
            case dims.Formula():
                return {"formula": _factor(value)}
            case Graph():
                return {"graph": self._graph(value)}
        raise UnsupportedError(
            f"{op.name} has an attr of type {cls.__name__}, which an archive cannot hold; use "
            "plain data, and name any enum or attrs class in the field's annotation"
        )

    def _array(self, array: Array, qtype: QType | None = None) -> int:
        bits = qtype.bits if qtype and qtype.bits < 8 and _fits(array, qtype) else None
        index = self._indices.setdefault((id(array), bits), len(self._arrays))
        if index == len(self._arrays):
            self._arrays.append((array, bits))
        return index

    def _qtype_index(self, qtype: QType) -> int:
        # QTypes with one scale are equal whatever their axis, and yet they keep it.
        return self._qtypes.setdefault((qtype, qtype.axis), len(self._qtypes))

    def _qtype(self, qtype: QType) -> dict[str, Any]:
        def entry(given: Any) -> Any:
            if not isinstance(given, np.ndarray):
                return given
            if qtype.block and given.dtype.kind == "f":
                return {"array": self._array(narrowest(given))}
            return {"array": self._array(given, qtype if qtype.block else None)}

        fields = {"scale": entry(qtype.scale), "zero_point": entry(qtype.zero_point)}
        blocks = {"block": qtype.block, "offset": entry(qtype.offset)} if qtype.block else {}
        if qtype.block or qtype.bits < 8:
            self.version = 2
        return {"dtype": qtype.name, **fields, "axis": qtype.axis, **blocks}


def _fits(integers: Array, qtype: QType) -> bool:
    """Not so if a constant was given a narrow type by `prim.identity`."""
    low, high = qtype.range
    return bool(low <= integers.min(initial=0) and integers.max(initial=0) <= high)


def _size(size: Size) -> Any:
    if not isinstance(size, Dim):
        return size
    if dims.weight(size) > _MAX_PARTS:
        raise UnsupportedError(
            "an open size is too long to write; pin it with load(..., shapes=...)"
        )
    return {"dim": [[coefficient, *map(_factor, factors)] for factors, coefficient in size.terms]}


def _factor(factor: dims.Factor | dims.Real) -> Any:
    if isinstance(factor, dims.Piecewise):
        return [factor.function, _size(factor.left), _size(factor.right)]
    if isinstance(factor, dims.Formula):
        return [factor.function, factor.dtype, *map(_factor, factor.operands)]
    return str(factor) if isinstance(factor, str | float) else _size(factor)

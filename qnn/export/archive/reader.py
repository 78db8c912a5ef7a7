"""A graph from a JSON document that nobody vouches for."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from qnn import dtypes, plugins
from qnn.dtypes import BOOL, Array, DType
from qnn.errors import GraphError, UnsupportedError
from qnn.export.archive import schema
from qnn.ir import Dim, Graph, Op, QType, Size, State, Tensor, Value, dims
from qnn.ir.ownership import adopt
from qnn.ir.registry import registered_ops

T = TypeVar("T")

_MAX_TERMS = 256


class Reader:
    def __init__(self, document: dict[str, Any], data: bytes) -> None:
        self._arrays = [_array(entry, data) for entry in document["arrays"]]
        self._qtypes = [self._qtype(entry) for entry in document["qtypes"]]
        _require_ops(document["graph"])

    def graph(self, body: dict[str, Any]) -> Graph:
        inputs = [self._value(entry) for entry in body["inputs"]]
        held = [self._value(entry) for entry in body["states"]]
        values = [*inputs, *held, *map(self._constant, body["constants"])]
        for entry in body["nodes"]:
            values.extend(self._node(entry, values))
        states = [
            State(value, _at(values, entry["update"]), _at(self._arrays, entry["initial"]))
            for value, entry in zip(held, body["states"], strict=True)
        ]
        outputs = [_at(values, index) for index in body["outputs"]]
        halves, unrounded = (_typed(body.get(key, {}), dict) for key in ("half_ports", "unrounded"))
        if any(name not in ("float16", "bfloat16") for name in halves.values()):
            raise GraphError(f"half_ports is {halves}; expected float16 or bfloat16")
        return Graph(inputs, outputs, states, definitions=values).noting(
            half_ports=halves, unrounded={k: _at(self._qtypes, at) for k, at in unrounded.items()}
        )

    def _value(self, entry: dict[str, Any]) -> Value:
        element = entry["type"]
        shape = [_size(size) for size in entry["shape"]]
        kind = _dtype(element) if isinstance(element, str) else _at(self._qtypes, element)
        return Value(Tensor(shape, kind), _typed(entry["name"], str))

    def _constant(self, entry: dict[str, Any]) -> Value:
        value, data = self._value(entry), _at(self._arrays, entry["data"])
        if (value.shape, value.dtype) != (data.shape, data.dtype):
            raise GraphError(f"the constant {value} holds {data.dtype}{list(data.shape)}")
        return Value(value.type, value.name, data=data)

    def _node(self, entry: dict[str, Any], values: Sequence[Value]) -> tuple[Value, ...]:
        names = [_typed(name, str) for name in entry["outputs"]]
        cls = registered_ops()[entry["op"]]
        try:
            op: Op = self._record(cls, entry["attrs"], cls)
            results = op.apply(*(_at(values, index) for index in entry["inputs"]))
            if len(results) != len(names):
                raise GraphError(f"{cls.name} has {len(results)} results, not {len(names)}")
        except GraphError as error:
            raise GraphError(f"at {', '.join(names) or cls.name}: {error}") from None
        for value, name in zip(results, names, strict=True):
            value.name = name
        return results

    def _record(self, cls: Any, entry: dict[str, Any], op: type[Op]) -> Any:
        if unknown := entry.keys() - schema.fields(cls).keys():
            raise GraphError(f"{cls.__name__} has no attr {min(unknown)!r}")
        aliases = {f.name: f.alias for f in attrs.fields(cls)} if attrs.has(cls) else {}
        record = cls(**{aliases.get(key, key): self._attr(entry[key], op) for key in entry})
        schema.check_fields(record)
        return record

    def _attr(self, entry: Any, op: Any) -> Any:
        match entry:
            case list():
                return tuple(self._attr(item, op) for item in entry)
            case {"enum": [name, member]}:
                members: Any = schema.named_classes(op)[name]
                return members[member]
            case {"record": [name, fields]} if schema.is_record(schema.named_classes(op)[name]):
                return self._record(schema.named_classes(op)[name], fields, op)
            case {"array": index}:
                return _at(self._arrays, index)
            case {"scalar": index}:
                return _at(self._arrays, index).reshape(())[()]
            case {"bytes": index}:
                return _at(self._arrays, index).tobytes()
            case {"float": str(text)}:
                return float(text)
            case {"formula": formula}:
                return _real(formula)
            case {"dtype": name}:
                return _dtype(name)
            case {"qtype": index}:
                return _at(self._qtypes, index)
            case {"graph": body}:
                _require_ops(body)
                return self.graph(body)
            case dict():
                return _size(entry)
        return entry

    def _qtype(self, entry: dict[str, Any]) -> QType:
        parameters: Iterable[Any] = (
            _at(self._arrays, given["array"]) if isinstance(given, dict) else given
            for given in (entry["scale"], entry["zero_point"], entry.get("offset"))
        )
        scale, zero_point, offset = parameters
        dtype = entry["dtype"] if entry["dtype"] in dtypes.NARROW else _dtype(entry["dtype"])
        return QType(dtype, scale, zero_point, entry["axis"], entry.get("block"), offset=offset)


def _require_ops(body: dict[str, Any]) -> None:
    plugins.load()
    names = {_typed(entry["op"], str) for entry in body["nodes"]}
    if missing := sorted(names - registered_ops().keys()):
        raise UnsupportedError(
            f"the archive uses ops that are not defined: {', '.join(missing)}; "
            "import or install the package that defines them first"
        )


def _typed(value: object, cls: type[T]) -> T:
    if type(value) is not cls:
        raise GraphError(f"found {value!r:.60}; expected a {cls.__name__}")
    return value


def _at(items: Sequence[T], index: object) -> T:
    position = _typed(index, int)
    if not 0 <= position < len(items):
        raise GraphError(f"the index {index} is out of range for {len(items)} earlier entries")
    return items[position]


def _dtype(name: object) -> DType:
    for dtype in dtypes.STORED:
        if dtype.name == name:
            return dtype
    raise GraphError(f"{name!r:.60} is not a dtype")


def _array(entry: dict[str, Any], data: bytes) -> Array:
    dtype, offset = _dtype(entry["dtype"]), _typed(entry["offset"], int)
    shape = [_typed(size, int) for size in entry["shape"]]
    count, bits = math.prod(shape), entry.get("bits")
    if bits is not None and (dtype, _typed(bits, int)) not in dtypes.NARROW.values():
        raise GraphError(f"an array of {dtype} cannot be packed in {bits} bits")
    size = -(-count * bits // 8) if bits else count * dtype.itemsize
    if min([offset, *shape]) < 0 or offset + size > len(data):
        raise GraphError(f"{dtype}{shape} at offset {offset} is not within {len(data)} bytes")
    if bits:
        fields = dtypes.unpacked(np.frombuffer(data, np.uint8, size, offset), bits, dtype)
        return adopt(fields[:count].reshape(shape))
    array = np.frombuffer(data, dtype.newbyteorder("<"), count, offset).reshape(shape)
    if dtype == BOOL and array.view(np.uint8).max(initial=0) > 1:
        raise GraphError(f"the bool array at offset {offset} holds bytes other than 0 and 1")
    return array.astype(dtype, copy=False)


def _size(entry: Any) -> Size:
    if not isinstance(entry, dict):
        return _typed(entry, int)
    terms = entry["dim"]
    if len(terms) > _MAX_TERMS:
        raise GraphError(f"a size has {len(terms)} terms; expected at most {_MAX_TERMS}")
    return sum(
        Dim(((tuple(map(_factor, factors)), _typed(coefficient, int)),))
        for coefficient, *factors in terms
    )


def _real(entry: Any) -> dims.Real:
    match entry:
        case str():
            return float(entry)
        case [str(function), "float16" | "float32" | "float64" as dtype, *operands]:
            if (
                function in dims.FLOAT_FUNCTIONS
                and len(operands) == dims.FLOAT_FUNCTIONS[function][1]
            ):
                return dims.Formula(function, dtype, tuple(map(_real, operands)))
    return _size(entry)


def _factor(entry: Any) -> dims.Factor:
    match entry:
        case [_, str(), *_] if isinstance(real := _real(entry), dims.Formula):
            return real
        case str():
            return entry
        case ["floordiv" | "min" | "max" as function, left, right]:
            return dims.Piecewise(function, _size(left), _size(right))
    raise GraphError(f"{entry!r:.60} is not a factor of a size")

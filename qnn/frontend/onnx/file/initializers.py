"""Leaves a model's large initializers where they lie in its file.

Protobuf would copy each once when it parses the file, and again when the tensor is read.
"""

from collections.abc import Iterator

from qnn.frontend.onnx.file.protos import GraphProto, ModelProto, TensorProto

#: The `location` of data that lies in the model's own file.
OWN_FILE = "\0"

_LARGE = 2**16
_VARINT, _LENGTH_FIRST = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
#: The numbers of the fields that lead from a model to an initializer's bytes.
_PATH = (
    ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto.RAW_DATA_FIELD_NUMBER,
)


def as_external(model: memoryview) -> bytes:
    """The model with each large initializer as external data in OWN_FILE."""
    try:
        return _rewritten(model, 0, len(model), _PATH)
    except (IndexError, KeyError):
        return bytes(model)  # so that protobuf says what is wrong


def _rewritten(data: memoryview, start: int, end: int, path: tuple[int, ...]) -> bytes:
    parts: list[bytes | memoryview] = []
    kept = start
    for number, head, first, last in _large_fields(data, start, end):
        if number != path[0]:
            continue
        parts.append(data[kept:head])
        if path[1:]:
            inner = _rewritten(data, first, last, path[1:])
            parts += [_encoded(number << 3 | _LENGTH_FIRST), _encoded(len(inner)), inner]
        else:
            # Fields may come in any order, so those of a second message add to the first.
            reference = TensorProto(data_location=TensorProto.EXTERNAL)
            for key, value in (("location", OWN_FILE), ("offset", first), ("length", last - first)):
                reference.external_data.add(key=key, value=str(value))
            return b"".join([*parts, data[last:end], reference.SerializeToString()])
        kept = last
    return b"".join([*parts, data[kept:end]])


def _large_fields(data: memoryview, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each one's number, where its tag starts, and where its contents start and end."""
    while at < end:
        head = at
        tag, at = _varint(data, at)
        if tag & 7 == _VARINT:
            _, at = _varint(data, at)
        elif tag & 7 == _LENGTH_FIRST:
            length, at = _varint(data, at)
            at += length
            if length >= _LARGE and at <= end:
                yield tag >> 3, head, at - length, at
        else:
            at += _FIXED_BYTES[tag & 7]
    if at > end:
        raise IndexError


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        number, at = number | (data[at] & 127) << shift, at + 1
        if data[at - 1] < 128:
            return number, at
    raise IndexError


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)

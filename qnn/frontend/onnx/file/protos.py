"""ONNX's messages, without the rest of its package, whose import takes most of a second.

Protobuf makes one class for each message, so these are the very classes that `onnx` exports.
"""

from typing import TYPE_CHECKING, Any

from qnn.frontend.common.packages import module_alone

if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        OperatorSetIdProto,
        TensorProto,
        TypeProto,
        ValueInfoProto,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(name)
        return getattr(module_alone("onnx.onnx_pb"), name)


__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "OperatorSetIdProto",
    "TensorProto",
    "TypeProto",
    "ValueInfoProto",
    "attribute_value",
]

#: The field that holds an attribute of each type. That of a list has the type's own name.
_FIELDS = {"FLOAT": "f", "INT": "i", "STRING": "s", "TENSOR": "t", "GRAPH": "g", "TYPE_PROTO": "tp"}


def attribute_value(attribute: "AttributeProto") -> Any:
    kind = attribute.AttributeType.Name(attribute.type)
    value = getattr(attribute, _FIELDS.get(kind, kind.lower()))
    return list(value) if kind.endswith("S") else value

"""Operators that are converted through the definition that the ONNX standard gives them.

The `onnx` package is slow to import, so that waits until a model has one of them.
"""

from typing import Any

from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.file.protos import FunctionProto, NodeProto, TypeProto
from qnn.frontend.onnx.layout import Bound
from qnn.frontend.onnx.registry import converter

_OPERATORS = (
    *("AffineGrid", "CausalConvWithState", "Celu", "CenterCropPad", "GeGLU", "LinearAttention"),
    *("BlackmanWindow", "HammingWindow", "HannWindow", "MeanVarianceNormalization"),
    *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "SwiGLU"),
    "ThresholdedRelu",
)


def _input_type(call: OnnxNode, index: int) -> TypeProto:
    from onnx import helper

    if not call.has(index):
        return TypeProto()
    x = call.laid(index)
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.stored.dtype), shape)


def _checked_node(call: OnnxNode) -> NodeProto:
    """The node with its attributes resolved. ONNX builds bodies in C++, and trusts its input."""
    import onnx

    node = NodeProto(op_type=call.op_type, input=call.node.input, output=call.node.output)
    for name, attribute in call.attributes.items():
        node.attribute.append(attribute)
        node.attribute[-1].name = name
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": call.opset}
    onnx.checker.check_node(node, context)
    return node


def _definition(call: OnnxNode) -> FunctionProto:
    import onnx

    node = _checked_node(call)
    schema: Any = onnx.defs.get_schema(call.op_type, call.opset)
    function = FunctionProto()
    if schema.has_function:
        function.CopyFrom(schema.function_body)
    else:
        types = [_input_type(call, at).SerializeToString() for at in range(call.count)]
        body = schema.get_context_dependent_function(node.SerializeToString(), types)
        function.ParseFromString(body)
    if not function.node:
        raise ModelError("the standard does not define it for these inputs and attributes")
    defaults = (each.default_value for each in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.type)
    return function


@converter(*_OPERATORS, folds=False)
def expand(call: OnnxNode) -> list[Bound | None]:
    import onnx

    if call.opset > onnx.defs.onnx_opset_version():
        raise UnsupportedError(
            f"its definition at opset {call.opset} is not in onnx {onnx.__version__}: "
            "pip install --upgrade onnx"
        )
    try:
        function = _definition(call)
    except (onnx.checker.ValidationError, RuntimeError, ValueError, TypeError) as error:
        raise ModelError(str(error).partition("\n")[0]) from None
    return call.scope.run_function(function, call)

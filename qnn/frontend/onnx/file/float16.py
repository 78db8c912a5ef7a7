"""Tells which tensors are 16-bit floats in the file. All of them are held as float32."""

from qnn.dtypes import FLOAT32
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.file.protos import AttributeProto
from qnn.frontend.onnx.layout import Permuted, Stack


def float_type(call: OnnxNode, index: int) -> int:
    """The ONNX element type of a node's output, given that it is held as float32."""
    for name, attribute in call.attributes.items():
        if name in ("to", "dtype", "output_dtype", "output_datatype") and attribute.i:
            return attribute.i
        if attribute.type == AttributeProto.TENSOR:
            return attribute.t.data_type
        if name in ("then_branch", "body"):
            # A loop's body gives its condition first.
            outputs = attribute.g.output[index + (call.op_type == "Loop") :]
            if outputs and outputs[0].type.tensor_type.elem_type:
                return int(outputs[0].type.tensor_type.elem_type)
    if call.op_type == "LayerNormalization" and index > 0:
        return call.integer("stash_type", 1)
    for name in call.node.input[{"CastLike": 1, "OneHot": 2}.get(call.op_type, 0) :]:
        found = call.scope.lookup(name) if name else None
        found = Permuted.of(found.items) if isinstance(found, Stack) else found
        for x in [found] if isinstance(found, Permuted) else found or []:
            if x.stored.dtype == FLOAT32:
                return call.scope.float_type(name)
    return 0

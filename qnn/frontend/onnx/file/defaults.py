"""Whether an attribute says only what would hold without it."""

from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.file import structure
from qnn.frontend.onnx.file.protos import attribute_value

#: The onnx package has no schemas for com.microsoft. These are the defaults that converters assume.
_CONTRIB: dict[str, object] = {
    "activation_gamma": 0.0,
    "do_rotary": 0,
    "k_quant_type": b"NONE",
    "kv_cache_bit_width": 0,
    "past_present_share_buffer": 0,
    "qk_output": 0,
    "sliding_window_cache": 0,
    "v_quant_type": b"NONE",
    "weight_prepacked": 0,
}


def is_default(call: OnnxNode, name: str) -> bool:
    given, read = call.attributes[name], attribute_value
    if not given.type:
        return False
    if structure.domain_of(call.node.domain):
        return name in _CONTRIB and read(given) == _CONTRIB[name]
    import onnx  # which is slow, and which few models need

    if not onnx.defs.has(call.op_type, call.opset):
        return False
    declared = onnx.defs.get_schema(call.op_type, call.opset).attributes.get(name)
    if declared is None or declared.default_value.type != given.type:
        return False
    return bool(read(declared.default_value) == read(given))

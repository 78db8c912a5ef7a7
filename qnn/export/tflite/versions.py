"""The least version of an operator that a runtime must have to run a node."""

from qnn.dtypes import BOOL, INT8, INT16, INT64
from qnn.export.tflite.builtin import Builtin
from qnn.ir import Node

#: The operators by the versions that brought int8 and int16. Any other has only version 1.
_BY_DTYPE = {
    (1, 2): "LEAKY_RELU QUANTIZE",
    (2, 2): """ARG_MAX ARG_MIN EXP GELU L2_NORMALIZATION LOG LOG_SOFTMAX SQRT SQUARED_DIFFERENCE
        STRIDED_SLICE SUM""",
    (2, 3): """ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION DEQUANTIZE LOGISTIC MAX_POOL_2D
        MEAN MIRROR_PAD PAD PADV2 REDUCE_MAX REDUCE_MIN RELU RELU6 RSQRT SOFTMAX TANH""",
    (2, 4): "GATHER MAXIMUM MINIMUM MUL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE",
    (2, 5): "SUB TRANSPOSE",
    (3, 3): "BROADCAST_TO",
    (3, 4): "CONV_2D",
    (3, 5): "DEPTHWISE_CONV_2D",
    (4, 7): "FULLY_CONNECTED",
}
_VERSIONS = {name: pair for pair, names in _BY_DTYPE.items() for name in names.split()}
#: The versions that brought more than four axes.
_BY_RANK = {"DIV": 2, "MAXIMUM": 3, "MINIMUM": 3, "SUB": 3, "SLICE": 5}
_BY_RANK |= dict.fromkeys(("PAD", "PADV2", "STRIDED_SLICE", "TRANSPOSE"), 4)


def version_of(op: Builtin, node: Node) -> int:
    name, option, (x, *others), y = op.operator, op.options.get, node.inputs, node.outputs[0]
    dtype = y.dtype if name == "QUANTIZE" else x.dtype
    int8, int16 = _VERSIONS.get(name, (1, 1))
    dilated = option("dilation_h_factor", 1) * option("dilation_w_factor", 1) > 1
    scales = [each.qtype.scale for each in (x, *others, y) if each.qtype]
    features = [
        (dtype == INT8, int8),
        (dtype == INT16, int16),
        (max(x.rank, y.rank) > 4, _BY_RANK.get(name, 1)),
        (name == "TRANSPOSE" and x.rank > 5, 6),
        (name == "BROADCAST_TO", 2),
        (dtype == INT64, {"ADD": 4, "SUB": 4, "MUL": 5}.get(name, 1)),
        (dtype == BOOL, 3 if name in ("GATHER", "STRIDED_SLICE", "TRANSPOSE") else 1),
        (name == "CONV_2D" and x.shape[3] != others[0].shape[3], 6),
        (name == "CONV_2D" and option("quantized_bias_type"), 8),
        (name == "DEPTHWISE_CONV_2D" and dilated, 2),
        (name == "TRANSPOSE_CONV", 5 if option("quantized_bias_type") else 3),
        (option("keep_num_dims"), 5),
        (option("half_pixel_centers"), 3),
        (name == "RESIZE_NEAREST_NEIGHBOR" and option("align_corners"), 3),
        (name == "MUL" and len(scales) == 3 and scales[0] * scales[1] >= scales[2], 3),
    ]
    return max(version for present, version in [(True, 1), *features] if present)

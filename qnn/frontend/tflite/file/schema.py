"""What the reader knows of the schema. LiteRT's is newer than that of the `tflite` package."""

import functools
import re
from types import SimpleNamespace
from typing import Any

import flatbuffers
from flatbuffers.number_types import Int32Flags, SOffsetTFlags, VOffsetTFlags

from qnn.frontend.common.packages import module_alone


def generated(kind: str) -> Any:
    """The package's class for a table or an enum."""
    return getattr(module_alone(f"tflite.{kind}"), kind)


def _names(enum: str) -> dict[int, str]:
    return {code: name for name, code in vars(generated(enum)).items() if isinstance(code, int)}


ActivationFunctionType, DimensionType, Padding, TensorType = map(
    generated, ("ActivationFunctionType", "DimensionType", "Padding", "TensorType")
)
OPERATORS = _names("BuiltinOperator") | {209: "STABLEHLO_CASE"}
OPTIONS = _names("BuiltinOptions")
LATER_OPTIONS = _names("BuiltinOptions2")
INDEX_VECTORS = _names("SparseIndexVector")
TYPES = _names("TensorType") | {
    19: "INT2",
    20: "UINT4",
    21: "FLOAT8_E4M3FN",
    22: "FLOAT8_E5M2",
}
DETAILS = {1: "CustomQuantization", 2: "BlockwiseQuantization", 3: "MultiAxisQuantization"}

#: The operators by the newest version that LiteRT 2.4 runs. A later one may mean something else.
_BY_NEWEST_VERSION = {
    1: """ADD_N ASSIGN_VARIABLE ATAN2 BITCAST BITWISE_XOR BROADCAST_ARGS CALL_ONCE CEIL COMPLEX_ABS
        CONV_3D CONV_3D_TRANSPOSE CUMSUM DENSIFY ELU EXPAND_DIMS FLOOR HARD_SWISH IF IMAG L2_POOL_2D
        LOCAL_RESPONSE_NORMALIZATION LOGICAL_AND LOGICAL_NOT LOGICAL_OR NEG ONE_HOT POW PRELU RANK
        READ_VARIABLE REAL REDUCE_ALL REDUCE_ANY RELU_0_TO_1 RELU_N1_TO_1 RESHAPE REVERSE_SEQUENCE
        RFFT2D RIGHT_SHIFT ROUND SCATTER_ND SEGMENT_SUM SHAPE SQUARE STABLEHLO_COMPOSITE
        STABLEHLO_REDUCE_WINDOW UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD
        UNSORTED_SEGMENT_SUM VAR_HANDLE WHILE ZEROS_LIKE
        NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 UNIQUE
        CUSTOM:Convolution2DTransposeBias CUSTOM:TFLite_Detection_PostProcess""",
    2: """COS DEPTH_TO_SPACE DIV EXP FAKE_QUANT FLOOR_MOD L2_NORMALIZATION LEAKY_RELU LESS_EQUAL LOG
        LOG_SOFTMAX RANGE REDUCE_PROD SELECT_V2 SIGN SIN SPACE_TO_DEPTH SQRT SQUARED_DIFFERENCE
        SQUEEZE SUM WHERE""",
    3: """ARG_MAX ARG_MIN AVERAGE_POOL_2D FLOOR_DIV GELU GREATER GREATER_EQUAL LESS LOGISTIC
        MAX_POOL_2D MEAN MIRROR_PAD REDUCE_MAX REDUCE_MIN RELU RELU6 RNN RSQRT SPLIT_V TANH TILE
        TOPK_V2 UNIDIRECTIONAL_SEQUENCE_RNN""",
    4: """BATCH_TO_SPACE_ND LSTM MAXIMUM MINIMUM NOT_EQUAL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
        REVERSE_V2 SELECT SOFTMAX SPACE_TO_BATCH_ND SVDF UNIDIRECTIONAL_SEQUENCE_LSTM""",
    5: "ABS BATCH_MATMUL BROADCAST_TO EQUAL FILL PACK SPLIT SUB TRANSPOSE_CONV",
    6: "ADD DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP GATHER_ND PAD PADV2 QUANTIZE UNPACK",
    7: "CONCATENATION DEPTHWISE_CONV_2D",
    8: "CONV_2D GATHER MUL SLICE STRIDED_SLICE",
    9: "TRANSPOSE",
    10: "CAST DEQUANTIZE",
    17: "FULLY_CONNECTED",
}
NEWEST_VERSIONS = {
    name: version for version, names in _BY_NEWEST_VERSION.items() for name in names.split()
}

#: The options tables that are not named after their operators.
_TAKERS = {
    "Conv3DOptions": "CONV_3D CONV_3D_TRANSPOSE",
    "L2NormOptions": "L2_NORMALIZATION",
    "Pool2DOptions": "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
    "ReducerOptions": "MEAN SUM REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD",
    "SequenceRNNOptions": "UNIDIRECTIONAL_SEQUENCE_RNN",
}
#: Fields that qnn can name but not follow, by table and slot. Each is unset if it is 0 or empty.
_NEWER_SCALARS = {("Tensor", 10): "external_buffer"}
_NEWER_VECTORS = {("FullyConnectedOptions", 5): "quant_spec"}


def takes(operator: str, kind: str) -> bool:
    """Whether an operator's options are a table of this kind."""
    own = f"{operator.replace('_', '')}OPTIONS" == kind.upper()
    return own or operator in _TAKERS.get(kind, "").split()


def as_table(union: Any, kind: str) -> Any:
    table = generated(kind)()
    table.Init(union.Bytes, union.Pos)
    return table


def int_field(table: Any, slot: int) -> int:
    return int(table.GetSlot(4 + 2 * slot, 0, Int32Flags))


def ints_field(table: Any, slot: int) -> Any:
    """A vector of int32, or 0 if it is absent, as the package gives its own."""
    offset = table.Offset(4 + 2 * slot)
    return offset and table.GetVectorAsNumpy(Int32Flags, offset)


def unknown_field(table: Any, kind: str) -> str | None:
    """Name the first field that is set in a table, if the reader does not know it."""
    vtable = table.Pos - table.Get(SOffsetTFlags, table.Pos)
    # A field that far out is damage. The bound keeps tables that share a long vtable quick.
    slots = min(table.Get(VOffsetTFlags, vtable) // 2 - 2, 64)
    for slot in range(_slots(kind), slots):
        offset, key = table.Offset(4 + 2 * slot), (kind, slot)
        if not offset or (key in _NEWER_SCALARS and not int_field(table, slot)):
            continue
        if key not in _NEWER_VECTORS or table.VectorLen(offset):
            return f"the field {(_NEWER_SCALARS | _NEWER_VECTORS).get(key, slot)} of {kind}"
    return None


@functools.cache
def _slots(kind: str) -> int:
    """How many fields of a table the reader knows, the deprecated ones included."""
    newer = [slot for table, slot in _NEWER_SCALARS | _NEWER_VECTORS if table == kind]
    if newer:
        return min(newer)
    if kind == "BlockwiseQuantization":
        return 4
    if not kind.isidentifier():
        return 0  # a table that is newer than the package
    # The package states the count only to a builder.
    counts: list[int] = []
    start = getattr(module_alone(f"tflite.{kind}"), f"{kind}Start")
    start(SimpleNamespace(StartObject=counts.append))
    return counts[0]


@functools.cache
def fields(kind: str) -> dict[str, str]:
    """The fields of an options table, by the schema's names, with the method that reads each."""
    methods = [name for name, member in vars(generated(kind)).items() if callable(member)]
    vectors = [name.removesuffix("AsNumpy") for name in methods if name.endswith("AsNumpy")]
    helpers = {name + end for name in vectors for end in ("AsNumpy", "Length", "IsNone")}
    return {
        re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): name + "AsNumpy" * (name in vectors)
        for name in methods
        if name not in helpers and name not in ("Init", "__init__")
    }


@functools.cache
def empty_table(kind: str) -> Any:
    """A table whose every field has its default."""
    builder = flatbuffers.Builder(0)
    builder.StartObject(0)
    builder.Finish(builder.EndObject())
    return generated(kind).GetRootAs(builder.Output(), 0)

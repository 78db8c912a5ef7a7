"""Into and out of integers. `recognize_qdq` later fuses these with the float ops between them."""

import attrs

from qnn import dtypes
from qnn.dtypes import FLOAT32, INT32
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.quantized.parameters import Parameters, typed
from qnn.frontend.onnx.file import constants
from qnn.frontend.onnx.file.protos import TensorProto
from qnn.frontend.onnx.layout import Permuted, b, reshaped
from qnn.frontend.onnx.registry import converter
from qnn.ir import Shape, Value, dims
from qnn.op.compat.onnxruntime.dynamic import DequantizeWith, DynamicQuantize, QuantizeWith
from qnn.op.compat.onnxruntime.steps import EVEN
from qnn.op.quantized.clipping import Clip
from qnn.op.quantized.quantization import Dequantize, Quantize


def repeated(blocks: Value, shape: Shape, axis: int, block_size: int) -> Value:
    """Give each entry along `axis` of a tensor of this shape the parameter of its block."""
    wanted = (*shape[:axis], (shape[axis] + block_size - 1) // block_size, *shape[axis + 1 :])
    if not dims.may_match(blocks.shape, wanted):
        raise ModelError(f"blocks of {block_size} need {wanted} parameters, not {blocks.shape}")
    return b.gather(blocks, b.iota(shape[axis]) / block_size, axis)


def _placed(call: OnnxNode, x: Permuted, given: Parameters) -> tuple[Parameters, int | None]:
    """The parameters shaped to broadcast against `x.stored`, and their one axis there, if any."""
    axis, block_size = call.integer("axis", 1), call.integer("block_size", 0)
    if block_size < 0:
        raise ModelError(f"block_size is {block_size}; expected 0 or more")
    if given.is_single:
        return given, None
    at, axis = x.position(axis), dims.normalize_axis(axis, x.rank)

    def along_axis(entries: Value) -> Value:
        if entries.rank != 1 or not dims.may_equal(entries.shape[0], x.shape[axis]):
            raise ModelError(
                f"the parameters have the shape {entries.shape}, but axis {axis} of the data "
                f"has {x.shape[axis]} entries"
            )
        return reshaped(entries, (*entries.shape, *[1] * (x.stored.rank - 1 - at)))

    def by_block(blocks: Value) -> Value:
        return Permuted.of(repeated(blocks, x.shape, axis, block_size)).arranged(x.order)

    return (given.map(by_block), None) if block_size else (given.map(along_axis), at)


@converter("QuantizeLinear", "com.microsoft.QuantizeLinear", ignores=("saturate",), four_bit=True)
def quantize(call: OnnxNode) -> Permuted:
    x, code = call.laid(0), call.integer("output_dtype", 0) or call.stored_type(2)
    if call.integer("precision", 0) not in (0, TensorProto.FLOAT):
        raise UnsupportedError("only division in float32 is supported")
    narrow = constants.NARROW.get(code)
    dtype = constants.carrier(code)[0] if code else None
    given = Parameters.read(call, 1, dtype)
    placed, axis = _placed(call, x, given)
    data = b.cast(x.stored, FLOAT32) if x.stored.dtype == INT32 else x.stored
    qtype, bounds = given.qtype(axis), dtypes.int_range(narrow) if narrow else None
    if qtype is None or data.dtype != FLOAT32:
        result = QuantizeWith()(data, placed.scale, placed.zero_point)
    elif qtype.channels:
        # Later operators may split or merge the axis, which a per-axis type would refuse.
        result = b.raw(Quantize(qtype, EVEN)(data))
    else:
        result = Quantize(qtype, EVEN)(data)
        return x.like(Clip(*qtype.to_real(bounds).tolist())(result) if bounds else result)
    return x.like(b.clamp(result, *bounds) if bounds else result)


@converter("DequantizeLinear", "com.microsoft.DequantizeLinear", folds=False, four_bit=True)
def dequantize(call: OnnxNode) -> Permuted:
    x, code = call.laid(0), call.integer("output_dtype", 0)
    if code and constants.element_type(code) != FLOAT32:
        raise UnsupportedError(f"the output type {constants.type_name(code)} is not supported")
    given = Parameters.read(call, 1, x.stored.dtype)
    placed, axis = _placed(call, x, given)
    name = constants.NARROW.get(call.stored_type(0), x.stored.dtype.name)
    block = call.integer("block_size", 0) if x.stored.data is not None else 0
    if block and (qtype := given.in_blocks(name, call.integer("axis", 1), block)):
        return Permuted.of(Dequantize()(typed(x.plain, qtype)))
    if qtype := given.qtype(axis):
        qtype = attrs.evolve(qtype, bits=dtypes.carrier(name)[1])
        return x.like(Dequantize()(typed(x.stored, qtype)))
    return x.like(DequantizeWith()(x.stored, placed.scale, placed.zero_point))


@converter("DynamicQuantizeLinear")
def dynamic_quantize(call: OnnxNode) -> tuple[Permuted, Value, Value]:
    x = call.laid(0)
    integers, scale, zero_point = DynamicQuantize().apply(x.stored)
    return x.like(integers), scale, zero_point

"""RESHAPE, TRANSPOSE, PAD and CONCATENATION."""

from qnn.dtypes import UINT8
from qnn.frontend.common import operands
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value, dims, retype
from qnn.op import nn, prim
from qnn.op.quantized.movement import Concatenate, Pad
from qnn.op.rounding import Rounding


@converter("RESHAPE")
def reshape(call: TfliteOperator) -> Value:
    x, given = call.input(), call.optional(1)
    if given is not None and given.rank == 1 and given.dtype.kind == "i":
        x, shape = operands.reshape_target(call.data_sizes, x, call.entries(1))
    else:
        shape = call.option("new_shape", ())
        # Early converters wrote a scalar's shape as [0], or wrote no shape.
        shape = call.output().shape if shape in ((), (0,)) else shape
    return prim.Reshape(shape)(x)


@converter("TRANSPOSE")
def transpose(call: TfliteOperator) -> Value:
    x = call.input()
    return prim.Transpose([dims.normalize_axis(axis, x.rank) for axis in call.ints(1)])(x)


@converter("PAD", "PADV2")
def pad(call: TfliteOperator) -> Value:
    x, flat, fill = call.input(), call.sizes(1), call.optional(2)
    call.require(len(flat) == 2 * x.rank, f"has {len(flat)} widths for {x.rank} axes")
    widths = list(zip(flat[::2], flat[1::2], strict=True))
    if fill is not None:
        return prim.Pad(widths)(x, b.reshape(fill, ()))
    if x.dtype.kind == "f":
        return nn.Pad(widths)(x)
    if x.qtype is None or x.dtype.itemsize > 2:
        return b.pad(x, widths, 0)
    return Pad(widths)(x if x.qtype == call.out_qtype() else retype(x, call.out_qtype()))


@converter("CONCATENATION")
def concatenation(call: TfliteOperator) -> Value:
    parts, axis, out = call.inputs(), call.option("axis"), call.output().qtype
    if out is None or out.dtype != UINT8 or call.micro:
        # Only LiteRT's uint8 kernel rescales.
        parts = [part if part.qtype == out else retype(part, out) for part in parts]
    if out is None:
        return call.activate(b.concat(parts, axis))
    return call.activate(Concatenate(axis, out, Rounding.TFLITE_DOUBLE)(*parts))

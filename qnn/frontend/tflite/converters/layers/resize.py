"""RESIZE_BILINEAR and RESIZE_NEAREST_NEIGHBOR."""

from qnn.dtypes import FLOAT32, INT32, UINT8
from qnn.frontend.tflite.call import TfliteOperator, b, with_scale
from qnn.frontend.tflite.registry import converter
from qnn.ir import Size, Value
from qnn.op import nn
from qnn.op.quantized.resizing import Method, Resize


def _resize(call: TfliteOperator, method: Method) -> Resize:
    flags = (bool(call.option(name)) for name in ("align_corners", "half_pixel_centers"))
    op = Resize(call.sizes(1), method, *flags)
    op.result(call.input().type)
    return op


def _nearest_indices(op: Resize, old: Size, new: Size) -> Value:
    """`Resize.taps` in primitives, which take open sizes."""
    span, steps = b.size(old, FLOAT32), b.size(new, FLOAT32)
    if op.align_corners:
        span, steps = (b.select(b.gt(steps, 1), size - 1, size) for size in (span, steps))
    positions = (b.cast(b.iota(new), FLOAT32) + 0.5 * op.half_pixel_centers) * (span / steps)
    indices = b.cast(b.round(positions, "away" if op.align_corners else "floor"), INT32)
    return b.min(indices, b.size(old - 1, INT32))


@converter("RESIZE_NEAREST_NEIGHBOR")
def nearest(call: TfliteOperator) -> Value:
    x, op = call.input(), _resize(call, "nearest")
    if x.qtype is not None and x.dtype.itemsize < 4:
        return op(x)
    for axis, size in ((2, op.size[1]), (1, op.size[0])):
        x = b.gather(x, _nearest_indices(op, x.shape[axis], size), axis)
    return x


@converter("RESIZE_BILINEAR")
def bilinear(call: TfliteOperator) -> Value:
    x = call.input()
    op = _resize(call, "bilinear" if x.dtype == UINT8 else "bilinear_fixed")
    if x.dtype.kind != "f":
        return op(with_scale(x))
    shape = op.result(x.type).shape
    if op.align_corners:
        return nn.Resize(shape, "align_corners")(x)
    return nn.Resize(shape, "half_pixel" if op.half_pixel_centers else "asymmetric")(x)

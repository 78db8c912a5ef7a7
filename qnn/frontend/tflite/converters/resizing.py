"""RESIZE_BILINEAR and RESIZE_NEAREST_NEIGHBOR."""

from qnn.dtypes import UINT8
from qnn.frontend.tflite.call import Call, b
from qnn.frontend.tflite.registry import converts
from qnn.ir import QType, Value, retype
from qnn.op import nn
from qnn.op.resizing import Method, Resize


def _resize(call: Call, method: Method) -> Resize:
    flags = (bool(call.option(name)) for name in ("align_corners", "half_pixel_centers"))
    op = Resize(call.ints(1), method, *flags)
    op.result(call.input().type)
    return op


@converts("RESIZE_NEAREST_NEIGHBOR")
def nearest(call: Call) -> Value:
    x, op = call.input(), _resize(call, "nearest")
    if x.qtype is not None and x.dtype.itemsize < 4:
        return op(x)
    rows, columns = op.all_taps(x)
    return b.gather(b.gather(x, columns.low, 2), rows.low, 1)


@converts("RESIZE_BILINEAR")
def bilinear(call: Call) -> Value:
    x = call.input()
    op = _resize(call, "bilinear" if x.dtype == UINT8 else "bilinear_fixed")
    if x.dtype.kind != "f":
        return op(x if x.qtype else retype(x, QType(x.dtype, 1.0)))
    shape = op.result(x.type).shape
    if op.align_corners:
        return nn.Resize(shape, "align_corners")(x)
    return nn.Resize(shape, "half_pixel" if op.half_pixel_centers else "asymmetric")(x)

"""AVERAGE_POOL_2D, MAX_POOL_2D and MEAN."""

from qnn.frontend.tflite.call import Call
from qnn.frontend.tflite.registry import converts
from qnn.ir import Value, dims, retype
from qnn.op.pooling import AvgPool2d, MaxPool2d, Mean
from qnn.op.rounding import Rounding


@converts("AVERAGE_POOL_2D", "MAX_POOL_2D")
def pool(call: Call) -> Value:
    x = call.input()
    size = (call.option("filter_height"), call.option("filter_width"))
    strides = (call.option("stride_h"), call.option("stride_w"))
    geometry = (size, strides, call.padding(x.shape[1:3], size, strides))
    # The kernels work on the stored integers, whatever the scales are.
    out = call.out_qtype()
    x = x if x.qtype == out else retype(x, out)
    if call.name == "MAX_POOL_2D":
        return call.activate(MaxPool2d(*geometry)(x))
    return call.activate(AvgPool2d(*geometry, out=out, rounding=Rounding.TFLITE_DOUBLE)(x))


@converts("MEAN")
def mean(call: Call) -> Value:
    x, keepdims = call.input(), bool(call.option("keep_dims"))
    axes = sorted({dims.normalize_axis(axis, x.rank) for axis in call.ints(1)})
    return Mean(axes, call.out_qtype(), keepdims, Rounding.TFLITE_DOUBLE)(x)

"""AVERAGE_POOL_2D, MAX_POOL_2D and MEAN."""

from qnn.dtypes import INT64
from qnn.frontend.tflite.call import TfliteOperator, b, with_scale
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value, dims, retype
from qnn.op import nn
from qnn.op.builder import qtype_of
from qnn.op.quantized.pooling import AvgPool2d, MaxPool2d, Mean
from qnn.op.rounding import Rounding


@converter("AVERAGE_POOL_2D", "MAX_POOL_2D")
def pool(call: TfliteOperator) -> Value:
    x = call.input()
    size = (call.option("filter_height"), call.option("filter_width"))
    strides = (call.option("stride_h"), call.option("stride_w"))
    geometry = (size, strides, call.padding(x.shape[1:3], size, strides))
    if x.dtype.kind == "f":
        op = nn.MaxPool2d if call.name == "MAX_POOL_2D" else nn.AveragePool2d
        return call.activate(op(*geometry)(x))
    # The kernels work on the stored integers, whatever the scales are.
    out = call.output().qtype or qtype_of(with_scale(x))
    x = x if x.qtype == out else retype(x, out)
    if call.name == "MAX_POOL_2D":
        return call.activate(MaxPool2d(*geometry)(x))
    return call.activate(AvgPool2d(*geometry, out=out, rounding=Rounding.TFLITE_DOUBLE)(x))


@converter("MEAN")
def mean(call: TfliteOperator) -> Value:
    x, keepdims = call.input(), bool(call.option("keep_dims"))
    axes = sorted({dims.normalize_axis(axis, x.rank) for axis in call.ints(1)})
    if x.dtype.kind == "f":
        return nn.Mean(axes, keepdims)(x)
    if x.qtype is None or x.dtype.itemsize > 2:
        total = b.reduce("sum", x, axes, INT64)
        count = b.size(dims.product(x.shape[axis] for axis in axes), INT64)
        kept = [size for at, size in enumerate(total.shape) if keepdims or at not in axes]
        return b.reshape(b.cast(total / count, x.dtype), kept)
    return Mean(axes, call.out_qtype(), keepdims, Rounding.TFLITE_DOUBLE)(x)

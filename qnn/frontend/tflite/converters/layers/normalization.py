"""LOG_SOFTMAX, and the operators that measure or divide by a Euclidean length."""

from qnn.dtypes import FLOAT32
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value, dims
from qnn.op import nn
from qnn.op.compat.tflite.normalization import L2Normalize, LogSoftmax
from qnn.op.support.checks import require_rank


@converter("LOG_SOFTMAX")
def log_softmax(call: TfliteOperator) -> Value:
    x = call.input()
    return nn.LogSoftmax()(x) if x.dtype == FLOAT32 else LogSoftmax()(x)


@converter("L2_NORMALIZATION")
def l2_normalization(call: TfliteOperator) -> Value:
    x = call.input()
    call.require(not call.option("fused_activation_function"), "has a fused activation")
    if x.dtype != FLOAT32:
        return L2Normalize()(x)
    length = nn.Sqrt()(nn.Sum([-1], keepdims=True)(nn.Square()(x)))
    return nn.Div()(x, nn.Clip(low=1e-6)(length))


@converter("L2_POOL_2D")
def l2_pool(call: TfliteOperator) -> Value:
    x = call.input()
    size = (call.option("filter_height"), call.option("filter_width"))
    strides = (call.option("stride_h"), call.option("stride_w"))
    pool = nn.AveragePool2d(size, strides, call.padding(x.shape[1:3], size, strides))
    return call.activate(nn.Sqrt()(pool(nn.Square()(x))))


@converter("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(call: TfliteOperator) -> Value:
    x = call.input()
    require_rank("the input", x.type, 4)
    call.require(call.option("radius") > 0, "the radius is not positive")
    radius = min(call.option("radius"), *dims.static(x.shape[3:]))
    # The channels of each pixel become the width of an image, for a window to slide along.
    squares = b.reshape(nn.Square()(x), (1, dims.product(x.shape[:3]), x.shape[3], 1))
    padded = b.pad(squares, [(0, 0), (0, 0), (radius, radius), (0, 0)], 0)
    # The reference kernel's window stops one channel short of the radius.
    sums = b.reduce_window("sum", padded, (1, 2 * radius))
    sums = b.reshape(b.slice(sums, 2, 0, x.shape[3]), x.shape)
    base = sums * call.option("alpha") + call.option("bias")
    return nn.Mul()(x, nn.Pow()(base, b.const(-call.option("beta"), FLOAT32)))

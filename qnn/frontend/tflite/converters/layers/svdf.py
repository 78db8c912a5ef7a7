"""SVDF."""

from qnn.frontend.tflite.call import TfliteOperator, b, hybrid_weights, symmetric
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value
from qnn.op import nn
from qnn.op.compat.tflite.hybrid import HybridDense
from qnn.op.compat.tflite.svdf import Svdf, remember, svdf_units
from qnn.op.quantized.quantization import Dequantize
from qnn.op.rounding import Rounding
from qnn.op.support.checks import require_rank

_MEMORY = 4


@converter("SVDF")
def svdf(call: TfliteOperator) -> Value:
    x, features, times, rank = call.input(0), call.input(1), call.input(2), call.option("rank")
    require_rank("the input", x.type, 2)
    memory = call.state(_MEMORY, (x.shape[0], *times.shape))
    bias = [b.raw(call.input(3))] if call.has_input(3) else []
    if x.dtype.kind != "f":
        # The integer kernels ignore the fused activation.
        call.ignore("fused_activation_function")
        op = Svdf(rank, call.out_qtype(), Rounding.TFLITE_DOUBLE)
        y, memory = op.apply(x, symmetric(features), symmetric(times), memory, *bias)
        call.update(_MEMORY, memory)
        return y
    units = svdf_units(x.type, features.type, times.type, memory.type, rank)
    if features.qtype is None:
        latest = nn.Dense()(x, features)
    else:
        layer = HybridDense(bool(call.option("asymmetric_quantize_inputs")))
        latest, times = layer(x, hybrid_weights(features)), Dequantize()(hybrid_weights(times))
    memory = remember(b, memory, latest)
    call.update(_MEMORY, memory)
    y = nn.Sum([2])(b.reshape(nn.Mul()(memory, times), (x.shape[0], units, rank * times.shape[1])))
    return call.activate(nn.Add()(y, *bias) if bias else y)

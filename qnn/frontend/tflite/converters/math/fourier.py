"""The Fourier transform that audio models start with, and the parts of its result."""

from qnn.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value
from qnn.op import nn
from qnn.op.support.checks import require_dtype


def _pack(real: Value, imaginary: Value) -> Value:
    """A complex64 tensor is held as int64, so that operators which only move it need not know."""
    low, high = (b.cast(b.bitcast(part, UINT32), INT64) for part in (real, imaginary))
    return high << 32 | low


@converter("RFFT2D")
def rfft2d(call: TfliteOperator) -> Value:
    x, lengths = call.input(), call.ints(1)
    require_dtype("the input", x.type, FLOAT32)
    call.require(x.rank >= 2 == len(lengths) and min(lengths) > 0, "expected two positive lengths")
    rows, columns = lengths
    y = nn.Dft(columns, onesided=True)(b.reshape(x, (*x.shape, 1)))
    flipped = (*range(x.rank - 2), x.rank - 1, x.rank - 2, x.rank)
    if rows == 1:
        y = b.slice(y, -3, 0, 1)
    else:
        y = b.transpose(nn.Dft(rows)(b.transpose(y, flipped)), flipped)
    return _pack(*(b.reshape(b.slice(y, -1, part, 1), y.shape[:-1]) for part in range(2)))


@converter("REAL", "IMAG", "COMPLEX_ABS")
def complex_part(call: TfliteOperator) -> Value:
    kind = call.tensor(0).type_name
    call.require(kind == "COMPLEX64", f"the input is {kind}; expected COMPLEX64")
    x = call.input()
    real, imaginary = (b.bitcast(b.cast(word, INT32), FLOAT32) for word in (x, x >> 32))
    if call.name != "COMPLEX_ABS":
        return real if call.name == "REAL" else imaginary
    real, imaginary = b.cast(real, FLOAT64), b.cast(imaginary, FLOAT64)
    return b.cast(b.sqrt(real * real + imaginary * imaginary), FLOAT32)

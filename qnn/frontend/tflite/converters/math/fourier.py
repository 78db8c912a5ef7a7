"""The Fourier transform that audio models start with, and the parts of its result."""

import numpy as np

from qnn.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value, dims
from qnn.op import nn
from qnn.op.support.checks import require_dtype

#: The transform is a product with a matrix, which grows with the square of the length.
_MAX_LENGTH = 4096


def _pack(real: Value, imaginary: Value) -> Value:
    """A complex64 tensor is held as int64, so that operators which only move it need not know."""
    low, high = (b.cast(b.bitcast(part, UINT32), INT64) for part in (real, imaginary))
    return high << 32 | low


def _transform(x: Value, length: int, frequencies: int) -> list[Value]:
    """The real and imaginary parts along the last axis, which is cut or padded to `length`."""
    samples = min(length, *dims.static(x.shape[-1:]))
    angles = np.outer(np.arange(frequencies), np.arange(samples)) % length * (-2 * np.pi / length)
    x = b.slice(x, -1, 0, samples)
    return [nn.Dense()(x, b.const(wave(angles), FLOAT32)) for wave in (np.cos, np.sin)]


@converter("RFFT2D")
def rfft2d(call: TfliteOperator) -> Value:
    x, lengths = call.input(), call.ints(1)
    require_dtype("the input", x.type, FLOAT32)
    call.require(x.rank >= 2 == len(lengths) and min(lengths) > 0, "expected two positive lengths")
    if max(lengths) > _MAX_LENGTH:
        call.unsupported(f"the lengths are {lengths}; the limit is {_MAX_LENGTH}")
    rows, columns = lengths
    real, imaginary = _transform(x, columns, columns // 2 + 1)
    if rows == 1:
        return b.slice(_pack(real, imaginary), -2, 0, 1)
    flipped = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    first, second = (
        _transform(b.transpose(part, flipped), rows, rows) for part in (real, imaginary)
    )
    return b.transpose(_pack(first[0] - second[1], first[1] + second[0]), flipped)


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

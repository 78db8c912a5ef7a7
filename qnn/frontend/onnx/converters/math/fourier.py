"""DFT and STFT, as products with a table. That suits the short frames of audio models."""

import numpy as np

from qnn.dtypes import Array
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.layout import Laid, b, folded, reshaped
from qnn.frontend.onnx.registry import converter
from qnn.ir import Size, Value, const, dims
from qnn.op import nn

_MAX_LENGTH = 4096


def _table(length: int, bins: int, samples: int, sign: int) -> Array:
    """exp(sign * 2 pi i * bin * sample / length)."""
    if not 0 < length <= _MAX_LENGTH:
        raise UnsupportedError(f"the length is {length}; supported are 1 to {_MAX_LENGTH}")
    turns = np.outer(np.arange(bins), np.arange(samples)) % length
    roots = np.exp(sign * 2j * np.pi * np.arange(length) / length)
    # Quarter turns are exact, as they are in a fast transform.
    return np.asarray(roots.round(15)[turns])


def _as_weights(table: Array, x: Value, parts: int) -> Value:
    """A complex table as real weights: (bins * parts, samples, parts of x)."""
    if x.dtype.kind != "f" or x.shape[-1] not in (1, 2):
        raise ModelError(f"the signal is {x.type}; expected floats, with 1 or 2 on the last axis")
    blocks = np.array([[table.real, -table.imag], [table.imag, table.real]], x.dtype)
    weights = blocks[:parts, : dims.static(x.shape[-1:])[0]].transpose(2, 0, 3, 1)
    return const(weights.reshape(len(table) * parts, *weights.shape[2:]))


def _number(call: OnnxNode, index: int, default: Size) -> int:
    return dims.static([dims.product(call.sizes(index)) if call.has(index) else default])[0]


@converter("DFT")
def transform(call: OnnxNode) -> Laid:
    x, inverse, onesided = call.laid(0), call.flag("inverse"), call.flag("onesided")
    given = _number(call, 2, -2) if call.opset >= 20 else call.integer("axis", 1)
    axis = dims.normalize_axis(given, x.rank)
    order = (*(at for at in range(x.rank - 1) if at != axis), axis, x.rank - 1)
    data, (size,) = x.arranged(order), dims.static([x.shape[axis]])
    to_real = inverse and onesided
    length = _number(call, 1, 2 * (size - 1) if to_real else size)
    half = length // 2 + 1
    samples = min(size, half if to_real else length)
    table = _table(length, half if onesided and not inverse else length, samples, 2 * inverse - 1)
    if to_real:
        # Each bin stands for its mirror image too, unless it is its own.
        table = table * np.where(2 * np.arange(samples) % length, 2, 1)
    weights = _as_weights(table / length if inverse else table, data, 1 if to_real else 2)
    outer, depth = data.shape[:-2], samples * data.shape[-1]
    rows = b.reshape(b.slice(data, -2, 0, samples), (*outer, depth))
    result = nn.Dense()(rows, reshaped(weights, (weights.shape[0], depth)))
    return Laid(b.reshape(result, (*outer, len(table), 1 if to_real else 2)), order)


@converter("STFT")
def short_time_transform(call: OnnxNode) -> Value:
    x, window = call.value(0), call.optional(2)
    if x.rank not in (2, 3):
        raise ModelError(f"the signal has the shape {x.shape}; expected (batch, length, 1 or 2)")
    x = b.reshape(x, (x.shape[0], 1, x.shape[1], dims.product(x.shape[2:])))
    length = _number(call, 3, dims.product(window.shape) if window else x.shape[2])
    bins = length // 2 + 1 if call.flag("onesided", True) else length
    weights = _as_weights(_table(length, bins, length, -1), x, 2)
    if window is not None:
        weights = folded(weights * reshaped(window, (length, 1)))
    conv = nn.Conv2d(strides=(1, _number(call, 1, 0)))
    frames = conv(x, reshaped(weights, (2 * bins, 1, *weights.shape[1:])))
    return b.reshape(frames, (x.shape[0], frames.shape[2], bins, 2))

"""GridSample."""

import functools
import itertools
import operator

from qnn.dtypes import INT64
from qnn.errors import ModelError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.layout import Permuted, b
from qnn.frontend.onnx.registry import converter
from qnn.ir import Size, Value, dims

#: The coefficient of the cubic filter.
_CUBIC = -0.75
_MODES = ("linear", "bilinear", "nearest", "cubic", "bicubic")


def _reflected(x: Value, size: Value, corners: bool) -> Value:
    """Mirror positions at the edges of the image until they are inside."""
    low, span = (0.0, size - 1) if corners else (-0.5, size)
    period = b.max(span * 2, 1)
    phase = b.abs(x - low)
    phase = phase - b.round(phase / period, "floor") * period
    return b.min(phase, period - phase) + low


def _cubic_weights(t: Value) -> list[Value]:
    def near(d: Value) -> Value:
        return ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1

    def far(d: Value) -> Value:
        return _CUBIC * (d - 1) * (d - 2) * (d - 2)

    return [far(t + 1), near(t), near(1 - t), far(2 - t)]


def _taps(call: OnnxNode, coordinate: Value, length: Size) -> list[tuple[Value, Value]]:
    """The indices that a coordinate between -1 and 1 reads along its axis, and their weights."""
    mode, corners = call.choice("mode", *_MODES), call.flag("align_corners")
    padding = call.choice("padding_mode", "zeros", "border", "reflection")
    size = b.size(length, coordinate.dtype)
    x = (coordinate + 1) / 2 * (size - 1) if corners else ((coordinate + 1) * size - 1) / 2
    if padding == "reflection" and "cubic" not in mode:
        x = _reflected(x, size, corners)
    whole = b.round(x, "even" if mode == "nearest" else "floor")
    weights = [b.const(1, x.dtype)] if mode == "nearest" else [1 - (x - whole), x - whole]
    weights = _cubic_weights(x - whole) if "cubic" in mode else weights
    taps = []
    for offset, weight in enumerate(weights, -("cubic" in mode)):
        at = (
            _reflected(whole + offset, size, corners) if padding == "reflection" else whole + offset
        )
        inside = b.select(b.gt(at, 0), b.min(at, size - 1), 0)
        weight = b.select(b.eq(at, inside), weight, 0) if padding == "zeros" else weight
        taps.append((b.cast(inside, INT64), b.broadcast(weight, x.shape)))
    return taps


@converter("GridSample")
def grid_sample(call: OnnxNode) -> Permuted:
    x, grid = call.laid(0), call.value(1)
    count = x.rank - 2
    if count not in (1, 2, 3) or grid.rank != x.rank or not dims.may_equal(grid.shape[-1], count):
        raise ModelError(f"a grid of the shape {grid.shape} does not fit data of {x.shape}")
    order = (0, *range(2, x.rank), 1)
    batch, channels, *image = x.shape
    rows = b.reshape(x.arranged(order), (batch * dims.product(image), channels))
    points = (batch, *grid.shape[1:-1])
    # The grid lists its coordinates from the last axis to the first.
    columns = [b.reshape(b.slice(grid, -1, at, 1), points) for at in reversed(range(count))]
    terms = []
    for corner in itertools.product(*map(functools.partial(_taps, call), columns, image)):
        offsets = b.reshape(b.iota(batch, INT64), (batch, *[1] * count))
        for (index, _), size in zip(corner, image, strict=True):
            offsets = offsets * b.size(size, INT64) + index
        weight = functools.reduce(operator.mul, [weight for _, weight in corner])
        terms.append(b.gather(rows, offsets, 0) * b.reshape(weight, (*points, 1)))
    return Permuted(functools.reduce(operator.add, terms), order)

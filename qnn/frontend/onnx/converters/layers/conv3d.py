"""Convolutions and pools over three spatial axes, out of those over two."""

from collections.abc import Callable

from onnx import AttributeProto, helper

from qnn.dtypes import INT64
from qnn.errors import ModelError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.layers.geometry import read_window
from qnn.frontend.onnx.layout import Laid, b, channels_last, reshaped, stacked
from qnn.ir import Operand, Tensor, Value, dims
from qnn.op import nn
from qnn.op.support import window

Convolution = Callable[[OnnxNode, Laid, Laid], Laid]

NDHWC = (0, 2, 3, 4, 1)
_BY_AXIS = ("kernel_shape", "strides", "dilations", "output_padding", "output_shape", "pads")


def along(call: OnnxNode, *axes: int) -> OnnxNode:
    """The call, with its window's attributes cut down to these spatial axes."""
    attributes: dict[str, AttributeProto] = dict(call.attributes)
    for name in attributes.keys() & _BY_AXIS:
        sizes, sides = call.integers(name), range(0, 6 if name == "pads" else 3, 3)
        if len(sizes) != 3 * len(sides):
            raise ModelError(f"{name} is {list(sizes)}; expected {3 * len(sides)} sizes")
        kept = [sizes[side + axis] for side in sides for axis in axes]
        attributes[name] = helper.make_attribute(name, kept)
    return call.with_attributes(attributes)


def _planes(x: Value) -> Laid:
    """NDHWC data as a batch of images."""
    return Laid(b.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])), channels_last(4))


def _volume(planes: Laid, like: Value) -> Value:
    return b.reshape(planes.nhwc, (*like.shape[:2], *planes.nhwc.shape[1:]))


def pool(call: OnnxNode, x: Laid, function: Callable[[OnnxNode, Laid], Laid]) -> Laid:
    """Pool each plane, and then along the depth."""
    data = x.arranged(NDHWC)
    data = _volume(function(along(call, 1, 2), _planes(data)), data)
    batch, depth, *rest = data.shape
    lines = Laid(b.reshape(data, (batch, 1, depth, dims.product(rest))), channels_last(3))
    result = function(along(call, 0), lines)
    return Laid(b.reshape(result.nhwc, (batch, result.shape[2], *rest)), NDHWC)


def depths(x: Laid, w: Laid) -> list[Laid]:
    """Stand-ins for the data and the weights that have only the depth as a spatial axis."""
    if w.rank != 5:
        raise ModelError(f"weights of the shape {w.shape} do not fit data of {x.shape}")
    return [Laid.of(Value(Tensor(each.shape[:3], each.stored.dtype))) for each in (x, w)]


def _side_by_side(call: OnnxNode, planes: list[Value], w: Laid, function: Convolution) -> Laid:
    """Convolve in two dimensions, with what each tap along the depth sees as more channels."""
    data = stacked(planes, 5)
    data = b.reshape(data, (*data.shape[:4], dims.product(data.shape[4:])))
    filters = reshaped(w.plain, (w.shape[0], w.shape[1] * len(planes), *w.shape[3:]))
    return Laid(_volume(function(along(call, 1, 2), _planes(data), Laid.of(filters)), data), NDHWC)


def convolve(call: OnnxNode, x: Laid, w: Laid, function: Convolution, zero: Operand = 0) -> Laid:
    """A convolution over any number of spatial axes. `zero` is what x is padded with."""
    if x.rank != 5:
        return function(call, x, w)
    deep = read_window(along(call, 0), *depths(x, w))
    image = (1, x.shape[2])
    _, depth = window.output_size(image, deep.size, deep.strides, deep.dilation, deep.padding)
    padded = b.pad(b.raw(x.arranged(NDHWC)), [(0, 0), deep.padding[1::2], *[(0, 0)] * 3], zero)
    starts = range(0, deep.size[1] * deep.dilation[1], deep.dilation[1])
    planes = [b.slice(padded, 1, start, depth, deep.strides[1]) for start in starts]
    return _side_by_side(call, planes, w, function)


def spread_out(
    call: OnnxNode, x: Laid, w: Laid, deep: nn.Conv2dTranspose, function: Convolution
) -> Laid:
    """A transposed convolution, whose geometry along the depth is the width of `deep`."""
    stride, gap, (taps,) = deep.strides[1], deep.dilation[1], dims.static(w.shape[2:3])
    before, after = deep.padding[1::2]
    depth = (x.shape[2] - 1) * stride + (taps - 1) * gap + 1 - before - after
    # A tap that falls between two planes, or outside, reads the plane of zeros at the end.
    padded = b.pad(x.arranged(NDHWC), [(0, 0), (0, 1), *[(0, 0)] * 3], 0)
    zeros, planes = b.size(x.shape[2], INT64), []
    for tap in range(taps):
        position = b.iota(depth, INT64) + b.size(before - tap * gap, INT64)
        found = b.ge(position, 0) & b.eq(position / stride * stride, position)
        planes.append(b.gather(padded, b.select(found, b.min(position / stride, zeros), zeros), 1))
    return _side_by_side(call, planes, w, function)

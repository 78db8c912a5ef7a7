"""Convolutions and pools over three spatial axes, whose attributes are read as for fewer."""

from collections.abc import Callable

from qnn.errors import ModelError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.layers.geometry import Window, read_window
from qnn.frontend.onnx.file.protos import AttributeProto
from qnn.frontend.onnx.layout import Permuted, b, channels_last
from qnn.ir import Shape, Tensor, Value, dims
from qnn.op import nn
from qnn.op.nn.layers.linear import Convolution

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
        attributes[name] = AttributeProto(name=name, type=AttributeProto.INTS, ints=kept)
    return call.with_attributes(attributes)


def _planes(x: Value) -> Permuted:
    """NDHWC data as a batch of images."""
    return Permuted(b.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])), channels_last(4))


def _volume(planes: Permuted, like: Value) -> Value:
    return b.reshape(planes.nhwc, (*like.shape[:2], *planes.nhwc.shape[1:]))


def pool(
    call: OnnxNode, x: Permuted, function: Callable[[OnnxNode, Permuted], Permuted]
) -> Permuted:
    """Pool each plane, and then along the depth."""
    data = x.arranged(NDHWC)
    data = _volume(function(along(call, 1, 2), _planes(data)), data)
    batch, depth, *rest = data.shape
    lines = Permuted(b.reshape(data, (batch, 1, depth, dims.product(rest))), channels_last(3))
    result = function(along(call, 0), lines)
    return Permuted(b.reshape(result.nhwc, (batch, result.shape[2], *rest)), NDHWC)


def stand_ins(x: Permuted, w: Permuted, *axes: int) -> list[Permuted]:
    """Stand-ins for the data and the weights that have only these spatial axes."""
    if w.rank != 5:
        raise ModelError(f"weights of the shape {w.shape} do not fit data of {x.shape}")
    shapes = ((*each.shape[:2], *(each.shape[2 + axis] for axis in axes)) for each in (x, w))
    return [Permuted.of(Value(Tensor(shape, x.stored.dtype))) for shape in shapes]


def geometry(
    call: OnnxNode,
    x: Permuted,
    w: Permuted,
    read: Callable[[OnnxNode, Permuted, Permuted], Window | Convolution],
) -> tuple[tuple[int, ...], Shape, tuple[int, ...], int]:
    """The strides, padding, dilation and groups, given how to `read` them for two axes."""
    deep, flat = (read(along(call, *axes), *stand_ins(x, w, *axes)) for axes in ((0,), (1, 2)))
    padding = (deep.padding[1], *flat.padding[:2], deep.padding[3], *flat.padding[2:])
    strides, dilation = (deep.strides[1], *flat.strides), (deep.dilation[1], *flat.dilation)
    return strides, padding, dilation, call.integer("group", 1)


def convolve(
    call: OnnxNode,
    x: Permuted,
    w: Permuted,
    function: Callable[[OnnxNode, Permuted, Permuted], Permuted],
    zero: Value,
) -> Permuted:
    """A convolution of integers over any number of spatial axes. x is padded with `zero`."""
    if x.rank != 5:
        return function(call, x, w)

    def planar(*operands: Value) -> Value:
        return function(along(call, 1, 2), *(Permuted(v, channels_last(4)) for v in operands)).nhwc

    op = nn.Conv3d(*geometry(call, x, w, read_window))
    return Permuted(
        op.by_planes(b, b.raw(x.arranged(NDHWC)), w.arranged(NDHWC), planar, zero), NDHWC
    )

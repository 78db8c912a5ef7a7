"""The window attributes that convolutions and pools share, brought to two spatial axes."""

from collections.abc import Sequence

import attrs

from qnn.errors import ModelError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.layout import Permuted, channels_last
from qnn.ir import Shape, Size, dims
from qnn.op.support.window import same_padding


@attrs.frozen
class Window:
    """A window over NHWC data. A one-dimensional window has height 1."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    #: Top, left, bottom, right. It includes what `ceil_mode` adds.
    padding: Shape
    #: The part of `padding` that the file asks for by `pads` or `auto_pad`.
    declared: Shape


def spatial(role: str, given: Sequence[int], x: Permuted, least: int) -> tuple[int, ...]:
    """One integer for each spatial axis of x, as a height and a width."""
    channels_last(x.rank)
    if len(given) != x.rank - 2 or not all(least <= size < 2**31 for size in given):
        raise ModelError(f"{role} is {list(given)}; expected {x.rank - 2} sizes of {least} or more")
    return (least, *given)[-2:]


def spatial_attribute(call: OnnxNode, name: str, x: Permuted, least: int) -> tuple[int, ...]:
    return spatial(name, call.integers(name, ()) or [least] * (x.rank - 2), x, least)


def explicit_padding(call: OnnxNode, x: Permuted) -> tuple[int, ...]:
    count = x.rank - 2
    pads = call.integers("pads", ()) or (0,) * (2 * count)
    return (*spatial("pads", pads[:count], x, 0), *spatial("pads", pads[count:], x, 0))


def kernel_size(call: OnnxNode, x: Permuted, w: Permuted | None) -> tuple[int, ...]:
    actual = None if w is None else dims.static(w.shape[2:])
    size = call.integers("kernel_shape", actual)
    if actual not in (None, size):
        raise ModelError(f"kernel_shape is {list(size)}, but the weights' window is {actual}")
    return spatial("the kernel's shape", size, x, 1)


def auto_pad(call: OnnxNode) -> str:
    return str(call.choice("auto_pad", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""))


def read_window(call: OnnxNode, x: Permuted, w: Permuted | None = None) -> Window:
    """The window of a pool over x, or of a convolution with the weights w."""
    size = kernel_size(call, x, w)
    strides, dilation = (spatial_attribute(call, name, x, 1) for name in ("strides", "dilations"))
    image = (1, *x.shape[2:])[-2:]
    padding: Shape = explicit_padding(call, x)
    mode = auto_pad(call)
    if mode == "VALID":
        padding = (0, 0, 0, 0)
    elif mode.startswith("SAME"):
        padding = same_padding(image, size, strides, dilation)
        padding = padding if mode == "SAME_UPPER" else (*padding[2:], *padding[:2])
    ends = list(padding[2:])
    if call.flag("ceil_mode") and not mode.startswith("SAME"):
        for axis in range(2):
            span = (size[axis] - 1) * dilation[axis] + 1
            ends[axis] = _ceil_padding(image[axis] + padding[axis], ends[axis], span, strides[axis])
    return Window(size, strides, dilation, (*padding[:2], *ends), padding)


def _ceil_padding(length: Size, after: Size, span: int, stride: int) -> Size:
    """The padding that lets a last, partial window in, unless it would start past `length`."""
    last = (length + after - span + stride - 1) // stride
    if isinstance(after, int) and after + stride > span:
        last = dims.minimum(last, (length - 1) // stride)
    return dims.maximum(last * stride + span - length, after)

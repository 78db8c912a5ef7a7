"""CONV_3D and CONV_3D_TRANSPOSE, in float, as 2-D layers over frames that are stacked in depth."""

import numpy as np

from qnn.dtypes import FLOAT32
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Size, Value, dims
from qnn.op import nn
from qnn.op.support.checks import require_dtype, require_rank


def _geometry(call: TfliteOperator, x: Value, w: Value) -> tuple[list[int], list[int]]:
    """The strides and the dilation, along depth, height and width."""
    for role, operand in (("the input", x), ("the filter", w)):
        require_rank(role, operand.type, 5)
        require_dtype(role, operand.type, FLOAT32)
    strides = [call.option(f"stride_{axis}") for axis in "dhw"]
    return strides, [call.option(f"dilation_{axis}_factor", 1) for axis in "dhw"]


def _stack_frames(x: Value, w: Value, count: Size, stride: int, gap: int) -> tuple[Value, Value]:
    """Turn NDHWC data and ODHWI weights into NHWC and OHWI, with the depth's taps as channels."""
    (taps,) = dims.static(w.shape[1:2])
    frames = b.concat([b.slice(x, 1, tap * gap, count, stride) for tap in range(taps)], 4)
    filters = b.transpose(w, (0, 2, 3, 1, 4))
    return (
        b.reshape(frames, (x.shape[0] * count, *frames.shape[2:])),
        b.reshape(filters, (*filters.shape[:3], taps * w.shape[4])),
    )


def _depth_padding(
    call: TfliteOperator, depth: Size, taps: int, stride: int, gap: int
) -> tuple[Size, Size]:
    before, _, after, _ = call.padding((depth, 1), (taps, 1), (stride, 1), (gap, 1))
    return before, after


@converter("CONV_3D")
def conv_3d(call: TfliteOperator) -> Value:
    x, w, bias = call.input(0), call.input(1), call.optional(2)
    (stride, *strides), (gap, *dilation) = _geometry(call, x, w)
    taps, *size = dims.static(w.shape[:3])
    widths = _depth_padding(call, x.shape[1], taps, stride, gap)
    x = b.pad(x, [(0, 0), widths, *[(0, 0)] * 3], 0)
    count = (x.shape[1] - (taps - 1) * gap - 1) // stride + 1
    layer = nn.Conv2d(strides, call.padding(x.shape[2:4], size, strides, dilation), dilation)
    operands = _stack_frames(x, b.transpose(w, (4, 0, 1, 2, 3)), count, stride, gap)
    y = call.activate(layer(*operands, *([] if bias is None else [bias])))
    return b.reshape(y, (x.shape[0], count, *y.shape[1:]))


@converter("CONV_3D_TRANSPOSE")
def conv_3d_transpose(call: TfliteOperator) -> Value:
    wanted, w, x, bias = call.ints(0), call.input(1), call.input(2), call.optional(3)
    (stride, *strides), dilation = _geometry(call, x, w)
    if dilation != [1, 1, 1]:
        call.unsupported(f"the dilation is {dilation}; expected none")
    call.require(len(wanted) == 5 and min(wanted) > 0, f"the output shape is {wanted}")
    (taps, *size), (depth, *image) = dims.static(w.shape[:3]), dims.static(x.shape[1:4])
    # Along the depth this is a convolution, by the reversed filter, of frames spaced by zeros.
    spaced = b.reshape(x, (x.shape[0], depth, 1, *x.shape[2:]))
    spaced = b.pad(spaced, [(0, 0), (0, 0), (0, stride - 1), *[(0, 0)] * 3], 0)
    spaced = b.reshape(spaced, (x.shape[0], depth * stride, *x.shape[2:]))
    cut, _ = _depth_padding(call, wanted[1], taps, stride, 1)
    widths = (taps - 1 - cut, dims.maximum(wanted[1] + cut - depth * stride, 0))
    spaced = b.pad(spaced, [(0, 0), widths, *[(0, 0)] * 3], 0)
    filters = b.transpose(b.slice(w, 0, taps - 1, taps, -1), (3, 0, 1, 2, 4))
    before = dims.static(call.padding(wanted[2:4], size, strides)[:2])
    after = np.multiply(np.subtract(image, 1), strides) + size - before - wanted[2:4]
    layer = nn.Conv2dTranspose(strides, [*before, *after.tolist()])
    operands = _stack_frames(spaced, filters, wanted[1], 1, 1)
    y = call.activate(layer(*operands, *([] if bias is None else [bias])))
    return b.reshape(y, (x.shape[0], wanted[1], *y.shape[1:]))

"""CONV_3D and CONV_3D_TRANSPOSE, in float."""

from qnn.dtypes import FLOAT32
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Shape, Value, dims
from qnn.op import nn
from qnn.op.support.checks import require_dtype, require_rank


def _geometry(call: TfliteOperator, x: Value, w: Value) -> tuple[list[int], list[int]]:
    """The strides and the dilation, along depth, height and width."""
    for role, operand in (("the input", x), ("the filter", w)):
        require_rank(role, operand.type, 5)
        require_dtype(role, operand.type, FLOAT32)
    strides = [call.option(f"stride_{axis}") for axis in "dhw"]
    return strides, [call.option(f"dilation_{axis}_factor", 1) for axis in "dhw"]


def _padding(
    call: TfliteOperator, volume: Shape, w: Value, strides: list[int], dilation: list[int]
) -> Shape:
    """Front, top, left, back, bottom and right."""
    axes = zip(volume, dims.static(w.shape[:3]), strides, dilation, strict=True)
    sides = [call.padding(*((each, 1) for each in axis)) for axis in axes]  # type: ignore[arg-type]
    return tuple(each[end] for end in (0, 2) for each in sides)


@converter("CONV_3D")
def conv_3d(call: TfliteOperator) -> Value:
    x, w, bias = call.input(0), call.input(1), call.optional(2)
    strides, dilation = _geometry(call, x, w)
    layer = nn.Conv3d(strides, _padding(call, x.shape[1:4], w, strides, dilation), dilation)
    return call.activate(layer(x, b.transpose(w, (4, 0, 1, 2, 3)), *filter(None, [bias])))


@converter("CONV_3D_TRANSPOSE")
def conv_3d_transpose(call: TfliteOperator) -> Value:
    wanted, w, x, bias = call.ints(0), call.input(1), call.input(2), call.optional(3)
    strides, dilation = _geometry(call, x, w)
    if dilation != [1, 1, 1]:
        call.unsupported(f"the dilation is {dilation}; expected none")
    call.require(len(wanted) == 5 and min(wanted) > 0, f"the output shape is {wanted}")
    before = _padding(call, wanted[1:4], w, strides, dilation)[:3]
    after = [
        (x.shape[at + 1] - 1) * strides[at] + w.shape[at] - before[at] - wanted[at + 1]
        for at in range(3)
    ]
    layer = nn.Conv3dTranspose(strides, [*before, *after])
    return call.activate(layer(x, b.transpose(w, (3, 0, 1, 2, 4)), *filter(None, [bias])))

"""Slices, splits, concatenation and padding."""

from collections.abc import Sequence

from qnn.errors import ModelError
from qnn.frontend.common import operands
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.layout import Permuted, b, joined, reshaped
from qnn.frontend.onnx.registry import converter
from qnn.ir import Size, Value, const, dims
from qnn.op import nn


@converter("Slice")
def slice_(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    starts = call.entries(1) if call.opset >= 10 else call.integers("starts")
    ends = call.entries(2) if call.opset >= 10 else call.integers("ends")
    axes = call.listed("axes", 3) or range(len(starts))
    steps = (call.entries(4) if call.has(4) else None) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) == len(set(map(x.position, axes))):
        raise ModelError("starts, ends and steps need one entry for each of some distinct axes")
    data = x.stored
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        data = operands.sliced(call.scope.sizes, data, x.position(axis), start, end, step, lowest=0)
    return x if data is x.stored else x.like(data)


@converter("Split")
def split(call: OnnxNode) -> list[Permuted]:
    x, count = call.laid(0), len(call.node.output)
    at = x.position(call.integer("axis", 0))
    whole = x.stored.shape[at]
    sizes: Sequence[Size] = call.counts(1) if call.has(1) else call.integers("split", ())
    if not sizes:
        is_even = call.opset < 18
        each = whole // count if is_even else (whole + count - 1) // count
        sizes = [*[each] * (count - 1), each if is_even else whole - each * (count - 1)]
    if {len(sizes), call.integer("num_outputs", count)} != {count} or not dims.may_equal(
        sum(sizes), whole
    ):
        raise ModelError(f"{whole} entries do not split into {count} outputs of {list(sizes)}")
    data = x.stored
    if sum(sizes) != whole:
        # This fails once the open sizes are known, unless the parts then fill the axis.
        data = b.reshape(data, (*data.shape[:at], sum(sizes), *data.shape[at + 1 :]))
    return [x.like(b.slice(data, at, sum(sizes[:i]), size)) for i, size in enumerate(sizes)]


@converter("Concat")
def concat(call: OnnxNode) -> Permuted:
    return joined(call.all_laid(), call.integer("axis"))


def _pad_widths(call: OnnxNode, x: Permuted) -> list[tuple[Size, Size]]:
    """What goes before and after each stored axis."""
    given = call.entries(1) if call.opset >= 11 else call.integers("pads")
    pads = [call.scope.sizes.entries(n)[0] if isinstance(n, Value) else n for n in given]
    axes = call.listed("axes", 3) or range(x.rank)
    if len(pads) != 2 * len(set(map(x.position, axes))) or len(pads) != 2 * len(axes):
        raise ModelError(f"pads is {list(pads)}; expected two for each of the axes {list(axes)}")
    widths: list[tuple[Size, Size]] = [(0, 0)] * x.stored.rank
    for index, axis in enumerate(axes):
        widths[x.position(axis)] = pads[index], pads[index + len(axes)]
    return widths


@converter("Pad")
def pad(call: OnnxNode) -> Permuted:
    x, mode = call.laid(0), call.choice("mode", "constant", "reflect", "edge", "wrap", "symmetric")
    data, given = x.stored, _pad_widths(call, x)
    widths = [(dims.maximum(before, 0), dims.maximum(after, 0)) for before, after in given]
    fill: Value = const(call.number("value", 0.0), data.dtype)
    if call.has(2) and 0 not in call.value(2).shape:
        fill = reshaped(call.value(2), ())
    if mode != "constant":
        data = _cropped(data, given)
    if any(pair != (0, 0) for pair in widths):
        if mode != "constant":
            data = nn.Pad(widths, mode)(data)
        elif data.dtype.kind == "f" and fill.data is not None:
            data = nn.Pad(widths, value=fill.data.item())(data)
        else:
            data = b.pad(data, widths, fill)
    return x.like(_cropped(data, given) if mode == "constant" else data)


def _cropped(x: Value, widths: Sequence[tuple[Size, Size]]) -> Value:
    """Cut off what negative widths ask for."""
    for at, (before, after) in enumerate(widths):
        cuts = dims.maximum(-before, 0), dims.maximum(-after, 0)
        if cuts != (0, 0):
            x = b.slice(x, at, cuts[0], x.shape[at] - sum(cuts))
    return x

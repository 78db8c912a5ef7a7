"""Resize, and Upsample before it."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, get_args

from qnn.dtypes import INT8, UINT8
from qnn.errors import ModelError
from qnn.frontend.onnx.call import Call
from qnn.frontend.onnx.layout import Laid
from qnn.frontend.onnx.registry import converter
from qnn.frontend.onnx.symbolic import is_open, scaled_size
from qnn.ir import Size, Value, dims
from qnn.op import nn
from qnn.op.nn.resize import Coordinates, Nearest
from qnn.op.ort.bilinear import TruncatingBilinear, bilinear_axes


def _scaled(size: Size, scale: float | dims.Formula) -> Size:
    if isinstance(scale, float) and not 0 < scale < 2**31:
        raise ModelError(f"a scale is {scale}; expected a positive number")
    return scaled_size(size, scale)


def _from_scales(old: Sequence[Size], scales: Sequence[Any]) -> tuple[list[Size], list[float]]:
    scales = [scale if is_open(scale) else float(scale) for scale in scales]
    new = [_scaled(size, scale) for size, scale in zip(old, scales, strict=True)]
    # A scale that depends on open sizes is the ratio of the new size to the old.
    return new, [] if any(map(is_open, scales)) else scales


def _from_sizes(
    call: Call, old: Sequence[Size], new: Sequence[Size]
) -> tuple[list[Size], list[float]]:
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch" or 0 in old:
        return list(new), []
    ratios = map(Fraction, dims.static(new), dims.static(old))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    sizes: list[Size] = [math.floor(scale * size + Fraction(1, 2)) for size in dims.static(old)]
    return sizes, [float(scale)] * len(old)


def _is_given(call: Call, index: int) -> bool:
    return call.has(index) and 0 not in call.laid(index).shape


def _target(call: Call, x: Laid) -> tuple[list[Size], tuple[float, ...]]:
    """The new shape and the scales, by stored axis."""
    positions = [x.position(axis) for axis in call.integers("axes", range(x.rank))]
    old = [x.stored.shape[at] for at in positions]
    index = 1 if call.opset < 11 else 2
    by_scales, by_sizes = _is_given(call, index) or call.opset < 9, _is_given(call, 3)
    if by_scales == by_sizes:
        raise ModelError("takes either scales or sizes")
    given: Sequence[Any] = call.sizes(3) if by_sizes else ()
    if by_scales:
        given = call.numbers("scales") if call.opset < 9 else call.symbols(index)
    if not len(given) == len(positions) == len(set(positions)):
        raise ModelError(f"{list(given)} needs one entry for each of {len(old)} distinct axes")
    new, factors = _from_scales(old, given) if by_scales else _from_sizes(call, old, given)
    shape, scales = list(x.stored.shape), [1.0] * x.stored.rank
    for entry, at in enumerate(positions):
        shape[at], scales[at] = new[entry], factors[entry] if factors else 1.0
    return shape, tuple(scales) if factors else ()


@converter("Resize", "Upsample", ignores=("extrapolation_value", "keep_aspect_ratio_policy"))
def resize(call: Call) -> Laid:
    x = call.laid(0)
    shape, scales = _target(call, x)
    mode = call.choice("mode", "nearest", "linear", "bilinear", "cubic")
    coordinates = call.choice("coordinate_transformation_mode", *get_args(Coordinates))
    nearest = call.choice("nearest_mode", *get_args(Nearest))
    cubic = call.number("cubic_coeff_a", -0.75)
    antialias, exclude_outside = call.flag("antialias"), call.flag("exclude_outside")
    if call.opset < 11:
        coordinates, nearest = "asymmetric", "floor"
    elif call.has(1):
        call.laid(1)  # the region of interest, which only tf_crop_and_resize heeds
    if mode == "nearest":
        if call.opset < 11 and any(scale < 1 for scale in scales):
            return x.like(_shrunk_then_grown(x, shape, scales))
        return x.like(nn.ResizeNearest(shape, coordinates, scales, nearest)(x.stored))
    coefficient = cubic if mode == "cubic" else None
    op = nn.Resize(shape, coordinates, scales, coefficient, antialias, exclude_outside)
    if x.stored.dtype in (INT8, UINT8) and (axes := bilinear_axes(op, x.stored)):
        # ONNX Runtime has one kernel for each layout. After a convolution, channels are last.
        last = axes == (1, 2) and x.rank == 4
        kernel = TruncatingBilinear(shape, coordinates, scales, axes=axes, fixed_point=last)
        return x.like(kernel(x.stored))
    return x.like(op(x.stored))


def _shrunk_then_grown(x: Laid, shape: Sequence[Size], scales: Sequence[float]) -> Value:
    """Before opset 11, positions round up along the axes that shrink, and down along others."""
    axes = zip(x.stored.shape, shape, scales, strict=True)
    between = [new if scale < 1 else old for old, new, scale in axes]
    down, up = (tuple(pick(scale, 1.0) for scale in scales) for pick in (min, max))
    shrunk = nn.ResizeNearest(between, "asymmetric", down, "ceil")(x.stored)
    return nn.ResizeNearest(shape, "asymmetric", up, "floor")(shrunk)

"""Resize, and Upsample before it."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias, get_args

from qnn.dtypes import INT8, UINT8
from qnn.errors import ModelError
from qnn.frontend.common.symbolic import is_open, scaled_size
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.layout import Permuted
from qnn.frontend.onnx.registry import converter
from qnn.ir import Size, dims
from qnn.op import nn
from qnn.op.compat.onnxruntime.bilinear import TruncatingBilinear, bilinear_axes
from qnn.op.nn.layers.resize import Coordinates, Nearest

_Scale: TypeAlias = float | dims.Formula


def _scaled(size: Size, scale: _Scale) -> Size:
    if isinstance(scale, float) and not 0 < scale < 2**31:
        raise ModelError(f"a scale is {scale}; expected a positive number")
    return scaled_size(size, scale)


def _from_scales(old: Sequence[Size], given: Sequence[Any]) -> tuple[list[Size], list[_Scale]]:
    scales = [scale if is_open(scale) else float(scale) for scale in given]
    return [_scaled(size, scale) for size, scale in zip(old, scales, strict=True)], scales


def _from_sizes(
    call: OnnxNode, old: Sequence[Size], new: Sequence[Size]
) -> tuple[list[Size], list[_Scale]]:
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch" or not old:
        return list(new), []

    def step(function: str, *operands: dims.Real) -> _Scale:
        return dims.formula(function, "float32", *operands)

    ratios = [
        step("div", to, size) if size != 0 else 1.0 for size, to in zip(old, new, strict=True)
    ]
    pick = functools.partial(step, "min" if policy == "not_larger" else "max")
    scale = functools.reduce(pick, ratios)
    halfway = (dims.formula("add", "float64", step("mul", scale, size), 0.5) for size in old)
    return list(map(dims.truncated, halfway)), [scale] * len(old) if scale != 0 else []


def _is_given(call: OnnxNode, index: int) -> bool:
    return call.has(index) and 0 not in call.laid(index).shape


def _target(call: OnnxNode, x: Permuted) -> tuple[list[Size], tuple[_Scale, ...]]:
    """The new shape and the scales, by stored axis."""
    positions = [x.position(axis) for axis in call.integers("axes", range(x.rank))]
    old = [x.stored.shape[at] for at in positions]
    index = 1 if call.opset < 11 else 2
    by_scales, by_sizes = _is_given(call, index) or call.opset < 9, _is_given(call, 3)
    if by_scales == by_sizes:
        raise ModelError("takes either scales or sizes")
    # The width of an antialiasing filter follows from the sizes.
    read = call.sizes if call.flag("antialias") else call.counts
    given: Sequence[Any] = read(3) if by_sizes else ()
    if by_scales:
        given = call.numbers("scales") if call.opset < 9 else call.symbols(index)
    if not len(given) == len(positions) == len(set(positions)):
        raise ModelError(f"{list(given)} needs one entry for each of {len(old)} distinct axes")
    new, factors = _from_scales(old, given) if by_scales else _from_sizes(call, old, given)
    shape = list(x.stored.shape)
    scales: list[_Scale] = [1.0] * x.stored.rank
    for entry, at in enumerate(positions):
        shape[at], scales[at] = new[entry], factors[entry] if factors else 1.0
    return shape, tuple(scales) if factors else ()


@converter("Resize", "Upsample", ignores=("extrapolation_value", "keep_aspect_ratio_policy"))
def resize(call: OnnxNode) -> Permuted:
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
        may_shrink = (
            scale < 1 if isinstance(scale, float) else call.op_type == "Resize" for scale in scales
        )
        if call.opset < 11 and any(may_shrink):
            if not all(isinstance(scale, float) and scale <= 1 for scale in scales):
                mixed = nn.ResizeNearest(shape, coordinates, scales, "ceil_if_shrinking")
                return x.like(mixed(x.stored))
            nearest = "ceil"
        return x.like(nn.ResizeNearest(shape, coordinates, scales, nearest)(x.stored))
    coefficient = cubic if mode == "cubic" else None
    op = nn.Resize(shape, coordinates, scales, coefficient, antialias, exclude_outside)
    if x.stored.dtype in (INT8, UINT8) and (axes := bilinear_axes(op, x.stored)):
        # ONNX Runtime has one kernel for each layout. After a convolution, channels are last.
        last = axes == (1, 2) and x.rank == 4
        kernel = TruncatingBilinear(shape, coordinates, scales, axes=axes, fixed_point=last)
        return x.like(kernel(x.stored))
    return x.like(op(x.stored))

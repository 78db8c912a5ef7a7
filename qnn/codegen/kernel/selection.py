"""Picks the algorithm and the tile of a convolution or matmul, by estimated cycles."""

import math
from typing import NamedTuple

import attrs
import numpy as np

from qnn import dtypes
from qnn.codegen.emit.frame import Frame, Kernel, ceil_div
from qnn.codegen.kernel import excess, gemm_cost, matrix_unit, winograd_cost
from qnn.codegen.kernel.gemm import Gemm
from qnn.codegen.kernel.product import Product
from qnn.codegen.passes.ranges import Bounds
from qnn.codegen.target import DotStep, Isa
from qnn.dtypes import INT8, Array, DType
from qnn.ir import Value
from qnn.op import prim

#: Winograd must be this much faster, since it takes more memory and longer to compile.
_WINOGRAD_MARGIN = 1.1


@attrs.frozen
class WinogradConv(prim.Conv):
    """A legalized convolution that runs on the Winograd kernel."""

    name = "cpu.winograd_conv"
    plan: winograd_cost.Plan = attrs.field(kw_only=True, repr=False)

    @staticmethod
    def in_place_of(total: Value, plan: winograd_cost.Plan | None) -> Value:
        if plan is None:
            return total
        assert total.node is not None and isinstance(total.node.op, prim.Conv)
        fields = attrs.asdict(total.node.op, recurse=False)
        return WinogradConv(**fields, plan=plan)(*total.node.inputs)


@attrs.frozen
class Choice:
    #: Whether x stays 8-bit. If not, it is widened to 16 bits.
    bytes: bool
    winograd: winograd_cost.Plan | None = None


class _Shape(NamedTuple):
    height: int
    width: int
    filters: int
    taps: int
    run: int

    def tile(self, isa: Isa, step: DotStep, tail: float, rate: float = 0) -> gemm_cost.Tile:
        steps = self.taps * ceil_div(self.run, step.depth)
        problem = gemm_cost.Problem(*self[:3], steps, tail, excess=rate * steps)
        return gemm_cost.choose_tile(isa, step, problem)

    def byte_tile(self, isa: Isa, w: Array, tail: float) -> tuple[gemm_cost.Tile, DotStep]:
        options = excess.rates(w, isa.matrix_steps, isa.lanes)
        tiles = [(self.tile(isa, step, tail, rate), step) for step, rate in options]
        return min(tiles, key=lambda pair: pair[0])


def _runs(op: prim.Conv | prim.MatMul, w: Array) -> Array:
    """One group's weights as (..., run, filters), much as the kernel will see them."""
    if isinstance(op, prim.MatMul):
        return np.asarray(w[(0,) * (w.ndim - 2)])
    runs = w[: len(w) // op.groups].transpose(1, 2, 3, 0)
    joined = op.groups == 1 and op.dilation[1] == 1
    return runs.reshape(w.shape[1], -1, runs.shape[-1]) if joined else runs


def _shape(runs: Array, result: tuple[int, ...]) -> _Shape:
    *taps, run, filters = runs.shape
    pixels = math.prod(result) // filters
    width = result[-2] if math.prod(taps) > 1 else pixels
    return _Shape(pixels // width, width, filters, math.prod(taps), run)


def choose(
    op: prim.Conv | prim.MatMul, x: DType, w: Array, result: tuple[int, ...], isa: Isa
) -> Choice:
    """Decide what must be known before fusion, for 8-bit data and constant weights.

    `x` is the dtype that an 8-bit kernel would be given, and `w` is less its zero point.
    """
    runs = _runs(op, w)
    shape = _shape(runs, result)
    pixels, channels = shape.height * shape.width, w.shape[-1 if isinstance(op, prim.Conv) else -2]
    few = pixels <= gemm_cost.FEW_PIXELS
    wide = shape.tile(isa, isa.word_step, few * shape.taps * shape.run / 2 / pixels).cycles
    wide += pixels * channels / isa.lanes / isa.ports
    best, choice = gemm_cost.with_cold_weights(wide, w.size * (2 - few)), Choice(bytes=False)
    if isa.matrix_steps:
        narrow = shape.byte_tile(isa, runs, 0)[0].cycles
        if isa.matrix_unit and w.dtype == INT8:
            narrow = min(narrow, matrix_unit.choose_tile(*shape, 0).cycles)
        if (narrow := gemm_cost.with_cold_weights(narrow, w.size)) <= best:
            best, choice = narrow, Choice(bytes=True)
    if isinstance(op, prim.Conv):
        bounds = Bounds(*map(np.array, dtypes.int_range(x)))
        for plan in winograd_cost.plans(op, w.shape, result, isa, isa.word_step):
            if plan.cycles * _WINOGRAD_MARGIN < best and plan.is_exact(w, bounds):
                return Choice(bytes=True, winograd=plan)
    return choice


def float_winograd(
    op: prim.Conv, w: Array, result: tuple[int, ...], isa: Isa
) -> winograd_cost.Plan | None:
    plans = winograd_cost.plans(op, w.shape, result, isa, isa.float_step)
    if not plans or not np.isfinite(w).all():
        return None
    direct = _shape(_runs(op, w), result).tile(isa, isa.float_step, 0).cycles
    faster = plans[0].cycles * _WINOGRAD_MARGIN < gemm_cost.with_cold_weights(direct, w.nbytes)
    return plans[0] if faster else None


def emit_product(frame: Frame, product: Product, step: DotStep) -> Kernel:
    """Emit the fastest kernel that takes x as `step` does."""
    isa, tail, w = frame.isa, product.epilogue.cost, product.constant_weights()
    *_, height, width, filters = product.epilogue.shape
    shape = _Shape(height, width, filters, product.terms // product.run, product.run)
    if w is None or step.w != INT8:
        return Gemm(frame, product, step, shape.tile(isa, step, tail)).emit()
    tile, step = shape.byte_tile(isa, w[(0,) * product.axes], tail)
    if isa.matrix_unit and (large := matrix_unit.tile_for(product)) and large < tile:
        return matrix_unit.MatrixUnitGemm(frame, product, large).emit()
    return Gemm(frame, product, step, tile).emit()

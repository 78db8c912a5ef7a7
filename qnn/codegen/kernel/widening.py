"""Whether a layer's 8-bit input is worth widening to 16 bits.

That must be known before fusion, so that the producer does the widening. It is estimated from the
graph's shapes, with the cost models that selection uses afterwards.
"""

import math

import numpy as np

from qnn.codegen.kernel import excess, gemm_cost, matrix_unit
from qnn.codegen.kernel.guarded import cost as guarded_cost
from qnn.codegen.kernel.guarded.product import is_signed
from qnn.codegen.kernel.guarded.weights import room_for_outliers
from qnn.codegen.kernel.strip.product import weight_offset
from qnn.codegen.kernel.winograd import cost as winograd_cost
from qnn.codegen.plan.typical import typical
from qnn.codegen.target import Isa
from qnn.dtypes import INT8, Array, DType
from qnn.ir import Shape, Value, dims
from qnn.op import prim


def keeps_bytes(
    op: prim.Conv | prim.MatMul, x: DType, center: Value | None, w: Array, result: Shape, isa: Isa
) -> bool:
    # Only strips store weights less an offset, and they take no open size.
    if isa.strip_dots and weight_offset(w, INT8) is not None:
        return w.dtype == INT8 or dims.is_static(result)
    runs = _runs(op, w)
    if (
        isinstance(op, prim.Conv)
        and w.shape[1] > 1
        and not isinstance(result[2], int)
        and any(excess.exceeds(runs, excess.Limits.of(step)) for step in isa.matrix_steps)
    ):
        # Excess weights are listed by their distance in x, which an open width leaves unknown.
        return False
    shape = _shape(runs, tuple(map(typical, result)))
    pixels, channels = shape.height * shape.width, w.shape[-1 if isinstance(op, prim.Conv) else -2]
    few = pixels <= gemm_cost.FEW_PIXELS
    wide = shape.tiles(isa, isa.word_step, few * shape.taps * shape.run / 2 / pixels)[0].cycles
    wide += pixels * channels / isa.lanes / isa.ports
    wide = gemm_cost.with_cold_weights(isa, wide, w.size * (2 - few))
    center = center if center and room_for_outliers(w) is not None else None
    layouts = guarded_cost.layouts(isa, shape, is_signed(center.data)) if center else ()
    if any(gemm_cost.with_cold_weights(isa, each.cycles, w.size) <= wide for each in layouts):
        return True
    rates = excess.rates(runs, isa.matrix_steps, isa.lanes)
    tiles = [shape.tiles(isa, step, 0, rate)[0] for step, rate in rates]
    if isa.matrix_unit and w.dtype == INT8:
        tiles += matrix_unit.tiles(shape, 0)
    if any(gemm_cost.with_cold_weights(isa, tile.cycles, w.size) <= wide for tile in tiles):
        return True
    schemes = winograd_cost.schemes(op, x, w, result, isa) if isinstance(op, prim.Conv) else []
    return any(scheme.cost < wide for scheme in schemes)


def _runs(op: prim.Conv | prim.MatMul, w: Array) -> Array:
    """One group's weights as (..., run, filters), much as the kernel will see them."""
    if isinstance(op, prim.MatMul):
        return np.asarray(w[(0,) * (w.ndim - 2)])
    runs = w[: len(w) // op.groups].transpose(1, 2, 3, 0)
    joined = op.groups == 1 and op.dilation[1] == 1
    return runs.reshape(w.shape[1], -1, runs.shape[-1]) if joined else runs


def _shape(runs: Array, result: tuple[int, ...]) -> gemm_cost.Shape:
    *taps, run, filters = runs.shape
    pixels = math.prod(result) // filters
    width = result[-2] if math.prod(taps) > 1 else pixels
    return gemm_cost.Shape(pixels // width, width, filters, math.prod(taps), run)

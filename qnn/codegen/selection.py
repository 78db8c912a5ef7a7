"""Picks the algorithm for a product of 8-bit data and constant weights, by estimated cycles."""

import math

import attrs
import numpy as np

from qnn import dtypes
from qnn.codegen.isa import DotStep, Isa
from qnn.codegen.kernel import excess, gemm_plan, winograd_plan
from qnn.codegen.kernel.frame import ceil_div
from qnn.codegen.ranges import Bounds
from qnn.dtypes import Array, DType
from qnn.op import prim

#: Winograd must be this much faster, since it takes more memory and longer to compile.
_WINOGRAD_MARGIN = 1.1
#: Instructions to widen and store one vector of x, for a 16-bit step.
_WIDENING_COST = 1


@attrs.frozen
class WinogradConv(prim.Conv):
    """A legalized convolution that runs on the Winograd kernel."""

    name = "cpu.winograd_conv"
    plan: winograd_plan.Plan = attrs.field(kw_only=True, repr=False)


@attrs.frozen
class Choice:
    #: Whether x stays 8-bit. If not, it is widened to 16 bits.
    bytes: bool
    winograd: winograd_plan.Plan | None = None


def choose(
    op: prim.Conv | prim.MatMul, x: DType, w: Array, result: tuple[int, ...], isa: Isa
) -> Choice:
    """`x` is the dtype that an 8-bit kernel would be given, and `w` is less its zero point."""
    runs = w
    if isinstance(op, prim.Conv):
        joined = op.groups == 1 and op.dilation[1] == 1
        runs = w[: len(w) // op.groups].transpose(1, 2, 3, 0)
        runs = runs.reshape(w.shape[1], -1, runs.shape[-1]) if joined else runs
    elif w.ndim > 2:
        runs = w[(0,) * (w.ndim - 2)]
    pixels = math.prod(result) // runs.shape[-1]

    def cycles(step: DotStep, extra: float) -> float:
        steps = math.prod(runs.shape[:-2]) * ceil_div(runs.shape[-2], step.depth)
        problem = gemm_plan.Problem(1, pixels, runs.shape[-1], steps, extra * steps)
        size = w.size * (1 if pixels <= gemm_plan.FEW_PIXELS else step.w.itemsize)
        return gemm_plan.with_cold_weights(gemm_plan.choose_tile(isa, step, problem).cycles, size)

    widening = pixels * w.shape[-1 if w is not runs else -2] / isa.lanes * _WIDENING_COST
    best = cycles(isa.word_step, float(pixels <= gemm_plan.FEW_PIXELS)) + widening / isa.ports
    choice = Choice(bytes=False)
    if isa.matrix_steps:
        narrow = cycles(*excess.cheapest(runs, isa.matrix_steps, isa.lanes))
        if narrow <= best:
            best, choice = narrow, Choice(bytes=True)
    if isinstance(op, prim.Conv) and isa.winograd:
        bounds = Bounds(*map(np.array, dtypes.int_range(x)))
        for plan in winograd_plan.plans(op, w.shape, result, isa):
            if plan.cycles * _WINOGRAD_MARGIN < best and plan.is_exact(w, bounds):
                return Choice(bytes=True, winograd=plan)
    return choice

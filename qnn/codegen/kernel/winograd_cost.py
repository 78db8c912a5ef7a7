"""Which Winograd forms are exact for a layer, and what each would cost."""

import itertools
from collections.abc import Iterator

import attrs
import numpy as np

from qnn.codegen.emit.frame import ceil_div
from qnn.codegen.kernel import gemm_cost
from qnn.codegen.kernel.winograd_forms import FORMS, Form, instructions
from qnn.codegen.passes.ranges import Bounds, sum_bounds
from qnn.codegen.target import DotStep, Isa
from qnn.dtypes import Array
from qnn.op import prim

#: A kernel that does all three stages needs enough work items for threads to share, each of
#: enough tiles to share the weights.
_ITEMS, _LEAST_GROUP = 4, 8
#: The cycles that a tile's loops cost, besides their vector instructions.
_OVERHEAD = 40


@attrs.frozen
class Plan:
    down: Form
    across: Form
    step: DotStep
    tiles: int
    #: The register tile of the products: its columns count Winograd tiles.
    tile: gemm_cost.Tile
    #: Whether all the input is transformed first, by a kernel of its own.
    staged: bool
    cycles: float

    @property
    def positions(self) -> int:
        return self.down.size * self.across.size

    @property
    def scale(self) -> int:
        return self.down.scale * self.across.scale

    @property
    def lost_bits(self) -> int:
        return (self.scale & -self.scale).bit_length() - 1

    def is_exact(self, w: Array, x: Bounds) -> bool:
        """Whether OHWI weights fit 16 bits once transformed, and every sum the bits that last."""
        gains = (max(np.abs(form.weights).sum(1)) for form in (self.down, self.across))
        limit = 2 ** (31 - self.lost_bits)
        small = max(int(w.max()), -int(w.min())) * next(gains) * next(gains) < 2**15
        return bool(small and sum_bounds(w.reshape(len(w), -1).T, x).within(-limit, limit - 1))

    def transformed(self, w: Array) -> Array:
        """OHWI weights as (position, channel, filter)."""
        taps = np.ascontiguousarray(w.transpose(1, 2, 3, 0), self.step.w)
        for form in (self.across, self.down):
            taps = taps.swapaxes(0, 1)
            result = np.zeros((form.size, *taps.shape[1:]), taps.dtype)
            for position, row in zip(result, form.weights, strict=True):
                for factor, tap in zip(row, taps, strict=True):
                    if factor:
                        position += tap if factor == 1 else factor * tap
            taps = result
        if taps.dtype.kind == "f":
            taps /= self.scale
        return taps.reshape(-1, *taps.shape[2:])


def plans(
    op: prim.Conv, w: tuple[int, ...], result: tuple[int, ...], isa: Isa, step: DotStep
) -> list[Plan]:
    """The plans for these shapes, fastest first."""
    if not isa.winograd or op.groups > 1 or op.dilation != (1, 1) or w[1:3] == (1, 1):
        return []

    def forms(axis: int) -> Iterator[Form]:
        for form in FORMS:
            fits = (form.taps, form.stride) == (w[axis], op.strides[axis - 1])
            if fits and form.outputs <= result[axis] and (form.suits_floats or step.w.kind != "f"):
                yield form

    found = [
        _plan(*pair, w[3], result, isa, step) for pair in itertools.product(forms(1), forms(2))
    ]
    return sorted(found, key=lambda plan: plan.cycles)


def _plan(
    down: Form, across: Form, channels: int, result: tuple[int, ...], isa: Isa, step: DotStep
) -> Plan:
    batch, height, width, filters = result
    tiles = batch * ceil_div(height, down.outputs) * ceil_div(width, across.outputs)
    positions = down.size * across.size
    size = step.w.itemsize * positions * channels * filters
    steps, streamed = ceil_div(channels, step.depth), size > gemm_cost.RESIDENT_BYTES
    staged = size > gemm_cost.SECOND_LEVEL_BYTES // 2 or tiles < _ITEMS * _LEAST_GROUP
    parts = 1 if staged else _ITEMS
    problem = gemm_cost.Problem(1, ceil_div(tiles, parts), filters, steps, 0, streamed)
    tile = gemm_cost.choose_tile(isa, step, problem)
    # Each value that a pass loads and stores counts as an instruction too.
    spreading = 3 * positions + across.size * instructions(down.spread, down.size)
    spreading += down.size * instructions(across.spread, across.size)
    collecting = across.size * (instructions(down.collect, down.size) + down.size)
    collecting += down.outputs * (instructions(across.collect, across.size) + across.size)
    collecting += 3 * down.outputs * across.outputs
    transforms = spreading * ceil_div(channels * step.x.itemsize, 4 * isa.lanes)
    transforms += collecting * ceil_div(filters, isa.lanes)
    cycles = positions * parts * tile.cycles + tiles * (transforms / isa.ports + _OVERHEAD)
    return Plan(down, across, step, tiles, tile, staged, gemm_cost.with_cold_weights(cycles, size))

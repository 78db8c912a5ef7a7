"""Which Winograd forms are exact for a layer, and what each would cost."""

import itertools
from collections.abc import Iterator

import attrs
import numpy as np

from qnn import dtypes
from qnn.codegen.kernel import gemm_cost
from qnn.codegen.kernel.winograd.forms import FORMS, Form, instructions
from qnn.codegen.passes.ranges import Bounds, sum_bounds
from qnn.codegen.plan.views import ceil_div
from qnn.codegen.target import DotStep, Isa
from qnn.dtypes import FLOAT32, Array, DType
from qnn.ir import Shape, dims
from qnn.op import prim

#: A kernel that does all three stages needs enough work items for threads to share, each of
#: enough tiles to share the weights.
_ITEMS, _LEAST_GROUP = 4, 8
#: The cycles that a tile's loops cost, besides their vector instructions.
_OVERHEAD = 40
#: Winograd must be this much faster, since it takes more memory and longer to compile.
_MARGIN = 1.1


@attrs.frozen
class Scheme:
    """A form for each axis, and how their products run."""

    down: Form
    across: Form
    step: DotStep
    tiles: int
    #: The register tile of the products: its columns count Winograd tiles.
    tile: gemm_cost.Tile
    #: Whether all the input is transformed first, by a kernel of its own.
    staged: bool
    cycles: float

    def __str__(self) -> str:
        kind = f"F({self.down.outputs}x{self.across.outputs})"
        return f"{kind} in {self.step.w}, {self.tiles} tiles" + ", staged" * self.staged

    @property
    def cost(self) -> float:
        return self.cycles * _MARGIN

    @property
    def positions(self) -> int:
        return self.down.size * self.across.size

    @property
    def scale(self) -> int:
        return self.down.scale * self.across.scale

    @property
    def lost_bits(self) -> int:
        return (self.scale & -self.scale).bit_length() - 1

    def is_exact(self, largest: int, sums: Bounds) -> bool:
        """Whether the largest weight fits 16 bits once transformed, and sums the bits that last."""
        gains = (max(np.abs(form.weights).sum(1)) for form in (self.down, self.across))
        limit = 2 ** (31 - self.lost_bits)
        return bool(largest * next(gains) * next(gains) < 2**15 and sums.within(-limit, limit - 1))


def one_run(result: Shape) -> tuple[int, ...]:
    """What a scheme is laid out for. The images of an open batch each have a run of their own."""
    return dims.static(result if dims.is_static(result) else (1, *result[1:]))


def schemes(op: prim.Conv, x: DType, w: Array, shape: Shape, isa: Isa) -> list[Scheme]:
    """The schemes that suit a layer with these OHWI weights, and are exact if it is 8-bit."""
    if not isa.winograd or op.groups > 1 or op.dilation != (1, 1) or w.shape[1:3] == (1, 1):
        return []
    if (x != FLOAT32 and x.itemsize > 1) or not dims.is_static(shape[1:]):
        return []
    result = one_run(shape)
    step = isa.float_step if x == FLOAT32 else isa.word_step

    def forms(axis: int) -> Iterator[Form]:
        for form in FORMS:
            fits = (form.taps, form.stride) == (w.shape[axis], op.strides[axis - 1])
            if fits and form.outputs <= result[axis] and (form.suits_floats or step.w.kind != "f"):
                yield form

    pairs = itertools.product(forms(1), forms(2))
    found = [_scheme(*pair, w.shape[3], result, isa, step) for pair in pairs]
    if not found or x == FLOAT32:
        return found if found and np.isfinite(w).all() else []
    sums = sum_bounds(w.reshape(len(w), -1).T, Bounds(*map(np.array, dtypes.int_range(x))))
    largest = max(int(w.max()), -int(w.min()))
    return [scheme for scheme in found if scheme.is_exact(largest, sums)]


def _scheme(
    down: Form, across: Form, channels: int, result: tuple[int, ...], isa: Isa, step: DotStep
) -> Scheme:
    batch, height, width, filters = result
    tiles = batch * ceil_div(height, down.outputs) * ceil_div(width, across.outputs)
    positions = down.size * across.size
    size = step.w.itemsize * positions * channels * filters
    steps, streamed = ceil_div(channels, step.depth), size > gemm_cost.resident_bytes(isa)
    staged = size > isa.target.l2_bytes // 2 or tiles < _ITEMS * _LEAST_GROUP
    parts = 1 if staged else _ITEMS
    problem = gemm_cost.Problem(1, ceil_div(tiles, parts), filters, steps, 0, streamed)
    tile = gemm_cost.best_tiles(isa, step, problem)[0]
    # Each value that a pass loads and stores counts as an instruction too.
    spreading = 3 * positions + across.size * instructions(down.spread, down.size)
    spreading += down.size * instructions(across.spread, across.size)
    collecting = across.size * (instructions(down.collect, down.size) + down.size)
    collecting += down.outputs * (instructions(across.collect, across.size) + across.size)
    collecting += 3 * down.outputs * across.outputs
    transforms = spreading * ceil_div(channels * step.x.itemsize, 4 * isa.lanes)
    transforms += collecting * ceil_div(filters, isa.lanes)
    cycles = positions * parts * tile.cycles + tiles * (transforms / isa.ports + _OVERHEAD)
    return Scheme(
        down, across, step, tiles, tile, staged, gemm_cost.with_cold_weights(isa, cycles, size)
    )

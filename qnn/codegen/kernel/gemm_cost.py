"""The cost model that picks a matrix kernel's register tile and loop order."""

import functools
from typing import NamedTuple

from qnn.codegen.plan.views import ceil_div
from qnn.codegen.target import ChainStep, DotStep, Isa
from qnn.ir import Size, dims

#: With this few pixels to share them, weights stay 8-bit in memory and widen in registers.
FEW_PIXELS = 4
#: What the second-level cache delivers to a loop that also loads from the first.
_STREAMED_BYTES_PER_CYCLE = 20
#: And to one that loads little else.
_LONE_BYTES_PER_CYCLE = 32
#: What the last-level cache and memory deliver, between them.
_COLD_BYTES_PER_CYCLE = 7
_LOADS_PER_CYCLE = 1.7
_LATENCY = 5
_TILE_OVERHEAD = 14
_MAX_VECTORS = 12
#: How many tiles are offered as candidates, for each dot step.
_CANDIDATES = 4
#: The instructions to replay excess weights: for each pixel of a step, each step, and each list.
_EXCESS_PER_PIXEL, _EXCESS_PER_STEP, _EXCESS_PER_LIST = 3, 4, 5


class Tile(NamedTuple):
    """`rows` by `columns` pixels, by `vectors` of filters."""

    cycles: float
    rows: int
    columns: int
    vectors: int


class Problem(NamedTuple):
    height: int
    width: int
    filters: int
    steps: int
    #: The instructions that each accumulator takes besides its dot steps.
    tail: float
    #: Whether the weights come from the second-level cache however few a tile takes.
    streamed: bool = False
    #: The extra steps that each vector of filters takes, on average.
    excess: float = 0


class Shape(NamedTuple):
    """A product as pixels by filters, whose sums are each over `taps` runs of x."""

    height: int
    width: int
    filters: int
    taps: int
    run: int

    def tiles(self, isa: Isa, step: DotStep, tail: float, rate: float = 0) -> tuple[Tile, ...]:
        steps = self.taps * ceil_div(self.run, step.depth)
        return best_tiles(isa, step, Problem(*self[:3], steps, tail, excess=rate * steps))


@functools.lru_cache(4096)
def best_tiles(isa: Isa, step: DotStep, problem: Problem) -> tuple[Tile, ...]:
    """The fastest few tiles by estimate, and the fastest for each packing of the weights."""
    height, width = problem.height, problem.width
    needed = ceil_div(problem.filters, isa.lanes)
    tiles = []
    for vectors in range(1, min(needed, _MAX_VECTORS) + 1):
        for pixels in range(1, isa.target.registers):
            if step.registers(pixels, vectors) > isa.target.registers:
                break
            each = _tile_cycles(isa, step, problem, pixels, vectors) * ceil_div(needed, vectors)
            for rows in range(1, min(pixels, height) + 1):
                columns, ragged = divmod(pixels, rows)
                if not ragged and columns <= width:
                    cycles = each * ceil_div(height, rows) * ceil_div(width, columns)
                    tiles.append(Tile(cycles, rows, columns, vectors))
    tiles.sort()
    by_packing = {tile.vectors: tile for tile in reversed(tiles)}
    return tuple(sorted({*tiles[:_CANDIDATES], *by_packing.values()}))


def _tile_cycles(isa: Isa, step: DotStep, problem: Problem, pixels: int, vectors: int) -> float:
    effort, totals = step.effort(pixels, vectors), pixels * vectors
    step_bytes = vectors * isa.lanes * step.depth * step.w.itemsize
    streamed = problem.streamed or step_bytes * problem.steps > resident_bytes(isa)
    # A lone pixel reads each weight once, whatever the tile.
    streamed &= problem.height * problem.width > 1
    waiting = streamed * step_bytes / _STREAMED_BYTES_PER_CYCLE
    busy = max(
        (effort.arithmetic + isa.load_cost * (effort.loads + 2 / step.span)) / isa.ports,
        (effort.loads + effort.folded) / _LOADS_PER_CYCLE,
        _LATENCY if step.cost == 1 else 1,
    )
    if isinstance(step, ChainStep) and problem.height * problem.width == 1:
        # Its weights arrive no faster for a longer chain, which only has more excess.
        busy = max(busy, step_bytes / _LONE_BYTES_PER_CYCLE)
    # Narrow results are packed and stored four vectors at a time.
    finish = totals * problem.tail + 4 * ceil_div(totals, 4) + pixels * (vectors % 4 != 0)
    if problem.excess:
        each = pixels * (_EXCESS_PER_PIXEL + isa.load_cost) + _EXCESS_PER_STEP
        finish += vectors * (problem.excess * each + _EXCESS_PER_LIST)
    return problem.steps * overlapped(busy, waiting) + finish / isa.ports + _TILE_OVERHEAD


def overlapped(a: float, b: float) -> float:
    """The time for two things that mostly go on at once."""
    short, long = (a, b) if a < b else (b, a)
    return long + short**2 / max(long, 1) / 4


def resident_bytes(isa: Isa) -> int:
    """Weights up to this size stay in the first-level cache beside the pixels that pass by."""
    return isa.target.l1_bytes * 3 // 4


def with_cold_weights(isa: Isa, cycles: float, weight_bytes: int) -> float:
    """Allow for weights too large to be near from one call to the next."""
    cold = max(weight_bytes - isa.target.l2_bytes // 4, 0)
    return overlapped(cycles, cold / _COLD_BYTES_PER_CYCLE)


def pixel_tiles_per_pass(
    isa: Isa, tiles: Size, input_bytes: Size, block_bytes: int, blocks: int
) -> Size:
    """How many pixel tiles meet one block of filters before the next block has its turn."""
    if blocks == 1 or blocks * block_bytes <= resident_bytes(isa):
        return 1
    room = isa.target.l2_bytes // 4
    if block_bytes >= room // 4:
        # Such a block pushes the pixels out anyway, so spare the passes over the weights.
        room = max(room, blocks * block_bytes)
    passes = dims.maximum(ceil_div(input_bytes, room), 1)
    return ceil_div(tiles, passes)

"""The cost model that picks a matrix kernel's register tile and loop order."""

import functools
from typing import NamedTuple

from qnn.codegen.kernel.frame import ceil_div

FIRST_LEVEL_BYTES = 32 << 10
SECOND_LEVEL_BYTES = 1 << 20
#: What the second-level cache delivers to a loop that also loads from the first.
_STREAMED_BYTES_PER_CYCLE = 20
_LATENCY = 5
_TILE_OVERHEAD = 14
_MAX_VECTORS = 8


class Machine(NamedTuple):
    lanes: int
    registers: int
    step_cost: int


class Tile(NamedTuple):
    """`rows` by `columns` pixels, by `vectors` of filters."""

    cycles: float
    rows: int
    columns: int
    vectors: int


@functools.cache
def choose_tile(
    machine: Machine, height: int, width: int, filters: int, steps: int, tail: int
) -> Tile:
    """The fastest tile, by estimate, for `steps` dot steps and `tail` more instructions."""
    needed = ceil_div(filters, machine.lanes)
    best = None
    for vectors in range(1, min(needed, _MAX_VECTORS) + 1):
        blocks = ceil_div(needed, vectors)
        streamed = vectors * machine.lanes * 4 * steps > FIRST_LEVEL_BYTES * 0.75
        # The smaller side of the tile stays in registers while the other passes through one.
        most = max(
            pixels
            for pixels in range(machine.registers)
            if pixels * vectors + min(pixels, vectors) + 1 <= machine.registers
        )
        for columns in range(1, min(width, most) + 1):
            for rows in range(1, min(height, most // columns) + 1):
                pixels = rows * columns
                totals = pixels * vectors
                step = max(
                    totals * machine.step_cost / 2 + 0.12 * (pixels + vectors + 2),
                    (pixels + vectors) / 1.6,
                    _LATENCY if machine.step_cost == 1 else 1,
                    streamed * vectors * machine.lanes * 4 / _STREAMED_BYTES_PER_CYCLE,
                )
                # Narrow results are packed and stored four vectors at a time.
                finish = (
                    totals * tail / 2 + 2 * ceil_div(totals, 4) + pixels * (vectors % 4 != 0) / 2
                )
                tiles = blocks * ceil_div(height, rows) * ceil_div(width, columns)
                tile = Tile(
                    tiles * (steps * step + finish + _TILE_OVERHEAD), rows, columns, vectors
                )
                best = tile if best is None else min(best, tile)
    assert best is not None
    return best


def pixel_tiles_per_pass(tiles: int, input_bytes: int, weight_bytes: int, blocks: int) -> int:
    """How many pixel tiles meet one block of filters before the next block has its turn."""
    if blocks == 1 or weight_bytes <= FIRST_LEVEL_BYTES * 0.75:
        return 1
    passes = ceil_div(input_bytes, SECOND_LEVEL_BYTES // 3)
    return ceil_div(tiles, passes)

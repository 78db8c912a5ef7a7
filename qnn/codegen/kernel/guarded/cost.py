"""The layouts that a guarded product may take, and their estimated cycles."""

from collections.abc import Iterator
from typing import NamedTuple

from qnn.codegen.kernel.gemm_cost import Shape
from qnn.codegen.kernel.guarded.routines import Routines
from qnn.codegen.kernel.guarded.weights import STEPS, TERMS
from qnn.codegen.plan.views import ceil_div
from qnn.codegen.target import Isa

#: The vectors in a block, and the blocks in a panel.
_PANELS = ((2, 1), (2, 2), (2, 3), (2, 4), (3, 1), (3, 2))
_MAX_TILE_PIXELS = 6
_MAX_STRIP_PIXELS = 96
#: The instructions to guard one record: a third of this at best, and half as many again at worst.
_GUARD = 48
#: Values that fill their range fail often. They are likely before a projection to this few filters,
#: which mostly follows a ReLU6, and in a sum shorter than a record, which mostly reads raw data.
_NARROW, _OFTEN_FAILING = 48, 1.3
#: Timed beside the other 8-bit steps on Zen 3, its instructions take this share of their estimate.
_FITTED = 0.93
#: Cycles of overhead.
_PER_PIXEL, _PER_TILE, _PER_BLOCK, _PER_RECORD = 3, 4, 14, 40


class Layout(NamedTuple):
    cycles: float
    routines: Routines
    #: In a panel, whose filters go through the epilogue together.
    blocks: int
    #: The most pixels in a strip, whose records are guarded once and then meet every panel.
    capacity: int


def layouts(isa: Isa, shape: Shape, signed: bool, tail: float = 0) -> Iterator[Layout]:
    """`tail` is the instructions that each vector of totals takes in the epilogue."""
    if (step := isa.saturating_step) is None:
        return
    count, records = shape.height * shape.width, shape.taps * ceil_div(shape.run, TERMS)
    needed = ceil_div(shape.filters, isa.lanes)
    is_bottleneck = shape.taps == 1 and 3 * shape.filters <= min(shape.run, 3 * _NARROW)
    risk = _OFTEN_FAILING if is_bottleneck or shape.taps * shape.run < TERMS else 1
    for vectors, blocks in _PANELS:
        if vectors * (blocks - 1) >= needed:
            continue
        pixels = min((isa.target.registers - vectors - 2) // vectors, _MAX_TILE_PIXELS)
        routines = Routines(step, signed, pixels, vectors, isa.lanes)
        fit = isa.target.l2_bytes // 3 // (records * routines.record_bytes)
        capacity = max(min(fit, _MAX_STRIP_PIXELS) // pixels, 2) * pixels
        strips, (tiles, rest) = ceil_div(count, capacity), divmod(count, pixels)
        block = tiles * _tile(isa, pixels, vectors) + rest * _tile(isa, 1, vectors)
        sums = records * blocks * (block + strips * _PER_BLOCK)
        width = vectors * blocks
        finish = (width * (tail + 1) + 4 * ceil_div(width, 4)) / isa.ports + _PER_PIXEL
        guard = records * (count * _GUARD / isa.ports + strips * _PER_RECORD)
        cycles = guard + ceil_div(needed, width) * (sums + count * finish)
        yield Layout(cycles * risk, routines, blocks, capacity)


def _tile(isa: Isa, pixels: int, vectors: int) -> float:
    arithmetic = pixels * vectors * (2 * STEPS + 1)
    return (
        _FITTED * (arithmetic + isa.load_cost * STEPS * (pixels + vectors)) / isa.ports + _PER_TILE
    )

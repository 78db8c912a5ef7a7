"""The layouts that a guarded product may take, and their estimated cycles."""

from collections.abc import Iterator
from typing import NamedTuple

from qnn.codegen.kernel.gemm_cost import Shape
from qnn.codegen.kernel.guarded.routines import Routines
from qnn.codegen.kernel.guarded.weights import STEPS, TERMS
from qnn.codegen.plan.views import ceil_div
from qnn.codegen.target import Isa

#: With the weights, a word and a product, this tile takes 16 registers.
_PIXELS, _VECTORS = 6, 2
_MAX_BLOCKS = 4
_MAX_STRIP_PIXELS = 96
#: The instructions to guard one record: a third of this at best, and half as many again at worst.
_GUARD = 48
#: Values that fill their range fail often. They are likely before a projection to this few filters,
#: which mostly follows a ReLU6, and in a sum shorter than a record, which mostly reads raw data.
_NARROW, _OFTEN_FAILING = 48, 1.3
#: A layer with no more terms and filters than this gains too little to pay for any failure.
_SMALL = 64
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
    is_small = max(shape.taps * shape.run, shape.filters) <= _SMALL
    if (step := isa.saturating_step) is None or is_small:
        return
    count, records = shape.height * shape.width, shape.taps * ceil_div(shape.run, TERMS)
    needed = ceil_div(shape.filters, isa.lanes)
    is_bottleneck = shape.taps == 1 and 3 * shape.filters <= min(shape.run, 3 * _NARROW)
    risk = _OFTEN_FAILING if is_bottleneck or shape.taps * shape.run < TERMS else 1
    routines = Routines(step, signed, _PIXELS, _VECTORS, isa.lanes)
    fit = isa.target.l2_bytes // 3 // (records * routines.record_bytes)
    capacity = max(min(fit, _MAX_STRIP_PIXELS) // _PIXELS, 2) * _PIXELS
    strips, (tiles, rest) = ceil_div(count, capacity), divmod(count, _PIXELS)
    block = tiles * _tile(isa, _PIXELS) + rest * _tile(isa, 1) + strips * _PER_BLOCK
    guard = records * (count * _GUARD / isa.ports + strips * _PER_RECORD)
    for blocks in range(1, min(ceil_div(needed, _VECTORS), _MAX_BLOCKS) + 1):
        width = _VECTORS * blocks
        finish = (width * (tail + 1) + 4 * ceil_div(width, 4)) / isa.ports + _PER_PIXEL
        cycles = guard + ceil_div(needed, width) * (records * blocks * block + count * finish)
        yield Layout(cycles * risk, routines, blocks, capacity)


def _tile(isa: Isa, pixels: int) -> float:
    arithmetic, loads = pixels * _VECTORS * (2 * STEPS + 1), STEPS * (pixels + _VECTORS)
    return _FITTED * (arithmetic + isa.load_cost * loads) / isa.ports + _PER_TILE

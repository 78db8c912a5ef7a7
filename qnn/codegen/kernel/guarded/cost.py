"""The layouts that a guarded product may take, and their estimated cycles."""

from collections.abc import Iterator
from typing import NamedTuple

from qnn.codegen.kernel.gemm_cost import Shape
from qnn.codegen.kernel.guarded.strip import Strip, steps_of
from qnn.codegen.kernel.guarded.weights import STEPS, TERMS
from qnn.codegen.plan.views import aligned, ceil_div
from qnn.codegen.target import Isa

#: With the weights, a word and a product, this tile takes 16 registers.
_PIXELS, _VECTORS = 6, 2
_MAX_BLOCKS = 4
#: The vectors of totals that go through the epilogue at once, and narrow into one.
BUNDLE = 4
_MAX_STRIP_PIXELS = 102
#: Counts of strips that are worth one more, for threads to share them evenly.
_UNEVEN = (3, 5, 7)
#: The instructions to guard one record, unsigned and signed, with a usual share of second tries.
_GUARD = (24, 40)
#: Values that fill their range fail often. They are likely before a projection to this few filters,
#: which mostly follows a ReLU6, and in a sum shorter than a record, which mostly reads raw data.
_NARROW, _OFTEN_FAILING = 48, 1.3
#: After a ReLU, a layer with no more terms and filters than this gains too little to pay for that.
_SMALL = 64
#: Cycles of overhead.
_PER_BUNDLE, _PER_TILE, _PER_BLOCK, _PER_RECORD, _PER_PANEL = 3, 2, 14, 40, 100


class Layout(NamedTuple):
    cycles: float
    strip: Strip
    #: In a panel, whose filters go through the epilogue together.
    blocks: int
    #: The most pixels in a strip, whose records are guarded once and then meet every panel.
    capacity: int


def layouts(isa: Isa, shape: Shape, signed: bool, tail: float = 0) -> Iterator[Layout]:
    """`tail` is the instructions that each vector of totals takes in the epilogue."""
    terms = shape.taps * shape.run
    is_small = not signed and max(terms, shape.filters) <= _SMALL
    if (step := isa.saturating_step) is None or is_small:
        return
    count, records = shape.height * shape.width, shape.taps * ceil_div(shape.run, TERMS)
    steps = STEPS * records - shape.taps * (STEPS - steps_of((shape.run - 1) % TERMS + 1))
    needed = ceil_div(shape.filters, isa.lanes)
    is_bottleneck = shape.taps == 1 and 3 * shape.filters <= min(shape.run, 3 * _NARROW)
    risk = _OFTEN_FAILING if not signed and (is_bottleneck or terms < TERMS) else 1
    strip = Strip(step, signed, _PIXELS, _VECTORS, isa.lanes)
    fit = isa.target.l2_bytes // 3 // (records * strip.record_bytes)
    capacity = max(min(fit, _MAX_STRIP_PIXELS) // _PIXELS, 2) * _PIXELS
    strips, (tiles, rest) = ceil_div(count, capacity), divmod(count, _PIXELS)
    if strips in _UNEVEN:
        capacity = aligned(ceil_div(count, strips + 1), _PIXELS)
        strips = ceil_div(count, capacity)

    def tile(pixels: int) -> float:
        sums = _VECTORS * (2 * steps + records * (1 + signed))
        return pixels * sums / isa.ports + records * _PER_TILE

    block = tiles * tile(_PIXELS) + rest * tile(1) + strips * records * _PER_BLOCK
    guard = records * (count * _GUARD[signed] / isa.ports + strips * _PER_RECORD)
    for blocks in range(1, min(ceil_div(needed, _VECTORS), _MAX_BLOCKS) + 1):
        width = _VECTORS * blocks
        finish = width * tail / isa.ports + ceil_div(width, BUNDLE) * _PER_BUNDLE
        panels, panel = ceil_div(needed, width), blocks * block + count * finish
        # One of two threads would wait for an odd work item. That counts for a quarter.
        waiting = strips * panels % 2 / strips / 4
        cycles = guard + (panels + waiting) * (panel + strips * _PER_PANEL)
        yield Layout(cycles * risk, strip, blocks, capacity)

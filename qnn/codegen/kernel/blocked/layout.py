"""How a blocked matrix lies in memory. One layout serves the gather and every product.

A lane is a filter, so no sum runs across a vector. A panel holds one vector's filters, period
after period: first the period's scales and other factors, then its values, run after run.
Integers are split into planes of 4, 2 and 1 bits, in which a byte holds the same element of
several consecutive dot steps.
"""

from __future__ import annotations

import attrs
import numpy as np

from qnn.codegen.emit.tiling import Tiling
from qnn.codegen.plan.packing import Packing
from qnn.codegen.plan.views import View
from qnn.codegen.target import DotStep, Isa
from qnn.codegen.target.steps import ChainStep
from qnn.dtypes import INT8, UINT8, Array
from qnn.op.support.blocks import RUN, Blocks, Encoding, LazyBlocks

#: The weights that are packed at once. They stay in cache from one step to the next.
_SLAB = 1 << 19


def _step(isa: Isa, encoding: Encoding) -> DotStep:
    if encoding.is_float:
        return isa.float_step
    for step in filter(None, (isa.byte_step, *isa.matrix_steps[::-1])):
        # Two products of a whole unsigned byte would saturate a chain's 16 bits.
        saturates = isinstance(step, ChainStep) and step.x == UINT8 and encoding.bits == 8
        if step.depth <= 4 and not saturates:
            return step
    return isa.word_step


@attrs.frozen
class Layout:
    encoding: Encoding
    filters: int
    #: Of a padded row.
    columns: int
    lanes: int
    #: The neighbouring weights of a filter that one dot step takes.
    depth: int
    #: What is added to the integers, so that they are stored without a sign.
    centre: int

    @staticmethod
    def of(weights: Blocks | LazyBlocks, isa: Isa) -> tuple[Layout, DotStep]:
        encoding, (filters, columns) = weights.encoding, weights.shape
        step = _step(isa, encoding)
        shifted = encoding.dtype == INT8 and (encoding.bits < 8 or step.x == UINT8)
        centre = 2 ** (encoding.bits - 1) if shifted else 0
        layout = Layout(encoding, filters, encoding.padded(columns), isa.lanes, step.depth, centre)
        return layout, step

    def __str__(self) -> str:
        return f"{self.encoding}[{self.filters}, {self.columns}], {self.depth} deep"

    @property
    def panels(self) -> Tiling[int]:
        return Tiling(self.filters, min(self.lanes, self.filters))

    @property
    def planes(self) -> list[tuple[int, int]]:
        """The width of each plane of an integer, and the bits below it."""
        widths = [width for width in (8, 4, 2, 1) if self.encoding.bits & width]
        return [(width, sum(widths[:at])) for at, width in enumerate(widths)]

    @property
    def run_bytes(self) -> int:
        return self.lanes * RUN * self.encoding.bits // 8

    def start_of(self, field: str | None) -> int:
        """Where a factor lies in a period. None stands for the values."""
        start, encoding = 0, self.encoding
        for name, dtype in encoding.factors:
            if name == field:
                break
            start += encoding.period // encoding.served(name) * self.lanes * dtype.itemsize
        return start

    @property
    def period_bytes(self) -> int:
        return self.start_of(None) + self.encoding.period // RUN * self.run_bytes

    @property
    def panel_bytes(self) -> int:
        return self.columns // self.encoding.period * self.period_bytes

    def view(self, weights: Blocks | LazyBlocks) -> View:
        shape = (self.panels.count, self.panel_bytes)
        return Packing(_pack, weights, (self,)).view(shape, UINT8)


def _pack(weights: Blocks | LazyBlocks, layout: Layout) -> Array:
    lanes, periods = layout.lanes, layout.columns // layout.encoding.period
    rows = np.minimum(np.add.outer(layout.panels.starts(), np.arange(lanes)), layout.filters - 1)
    packed = np.empty((len(rows), periods, layout.period_bytes), UINT8)
    count = max(_SLAB // (lanes * layout.columns), 1)
    for first in range(0, len(rows), count):
        slab = weights.rows(rows[first : first + count].ravel()).padded()
        assert slab.encoding == layout.encoding
        into = packed[first : first + count]
        shape = (len(into), lanes, periods, -1)
        parts = [_by_lane(each.reshape(shape)) for each in slab.factors.values()]
        parts.append(_values(np.ascontiguousarray(slab.values).reshape(shape), layout))
        np.concatenate(parts, -1, out=into)
    return packed


def _by_lane(entries: Array) -> Array:
    """(panel, lane, period, entry) as the bytes of (panel, period, entry and lane)."""
    moved = np.ascontiguousarray(entries.transpose(0, 2, 3, 1))
    return moved.reshape(*moved.shape[:2], -1).view(UINT8)


def _values(values: Array, layout: Layout) -> Array:
    if layout.encoding.is_float:
        return _by_lane(values)
    stored = values.view(UINT8) + np.uint8(layout.centre)
    moved = _by_lane(stored.view(f"u{layout.depth}"))
    if layout.encoding.bits == 8:
        return moved
    # With the steps outermost, each NumPy call below has long rows of whole words.
    steps, size = RUN // layout.depth, layout.lanes * layout.depth
    vectors = moved.view(f"V{size}").reshape(-1, steps)
    by_step = np.ascontiguousarray(vectors.T).view(f"u{min(size, 8)}")
    ones, planes = int.from_bytes(b"\1" * by_step.itemsize), []
    for width, below in layout.planes:
        fields = (
            by_step if width == layout.encoding.bits else by_step >> below & ones * (2**width - 1)
        )
        count = 8 // width
        plane = fields[::count].copy()
        for at in range(1, count):
            plane |= fields[at::count] << at * width
        planes.append(plane)
    runs = np.ascontiguousarray(np.concatenate(planes).view(f"V{size}").T)
    return runs.view(UINT8).reshape(*moved.shape[:2], -1)

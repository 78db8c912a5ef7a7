"""Reads a panel of a blocked matrix into registers, a stretch at a time."""

from __future__ import annotations

from collections.abc import Callable

import attrs
import numpy as np

from qnn.codegen.emit.frame import Frame
from qnn.codegen.kernel.blocked.layout import Layout
from qnn.codegen.llvm.text import Function, Index, Pointer, Vec
from qnn.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT16, UINT32, DType
from qnn.op.support.blocks import RUN

_LINE = 64
#: How far ahead a panel is fetched. On Zen 3 that makes one row a fifth faster.
_AHEAD = 1024


@attrs.frozen
class Place:
    """A stretch of a row: whole runs, which one trip of a loop takes."""

    length: int
    period: Index
    #: Its number within the period, and within the row.
    inner: Index
    index: Index


def each_stretch(
    fn: Function,
    layout: Layout,
    length: int,
    values: list[Vec],
    body: Callable[[Place, list[Vec]], list[Vec]],
) -> list[Vec]:
    """Loop along a row, carrying `values` through `body`."""
    count = layout.encoding.period // length
    with fn.loop(layout.columns // layout.encoding.period, values) as outer:
        with fn.loop(count, outer.values) as inner:
            index = fn.add(fn.times(outer.index, count), inner.index)
            inner.values = body(Place(length, outer.index, inner.index, index), inner.values)
        outer.values = inner.values
    return outer.values


class Stretch:
    """One panel's weights at a place: of all its filters, or of the one in `lane`.

    Methods take the position of a weight in the stretch.
    """

    def __init__(
        self, frame: Frame, layout: Layout, panel: Pointer, place: Place, lane: Index | None = None
    ) -> None:
        self.fn, self.isa, self.layout, self.place = frame.fn, frame.isa, layout, place
        self.lane, self.lanes = (0, layout.lanes) if lane is None else (lane, 1)
        self.factors = frame.fn.advance(panel, place.period, layout.period_bytes)
        self.size = place.length // RUN * layout.run_bytes
        self.values = frame.fn.advance(self.factors, place.inner, self.size).plus(
            layout.start_of(None)
        )

    def prefetch(self) -> None:
        share = self.layout.period_bytes * self.place.length // self.layout.encoding.period
        for line in range(0, share, _LINE):
            self.fn.prefetch(self.values.plus(_AHEAD + line))

    def _load(self, pointer: Pointer, dtype: DType, depth: int = 1) -> Vec:
        pointer = self.fn.advance(pointer, self.lane, depth * dtype.itemsize)
        return self.fn.load(pointer, dtype, self.lanes * depth)

    def _float(self, pointer: Pointer, dtype: DType) -> Vec:
        fn = self.fn
        x = self._load(pointer, UINT16 if dtype == FLOAT16 else dtype)
        if dtype == FLOAT16:
            return self.isa.widen_halves(fn, x)
        if dtype == UINT16:
            return fn.bitcast(fn.binary("shl", fn.resize(x, UINT32), 16), FLOAT32)
        return x if dtype == FLOAT32 else fn.convert("sitofp", fn.resize(x, INT32), FLOAT32)

    def factor(self, name: str, position: int) -> Vec:
        """The scale, offset or zero point of a block, with any multiple."""
        fn, layout, place = self.fn, self.layout, self.place
        encoding, dtype = layout.encoding, dict(layout.encoding.factors)[name]
        served, size = encoding.served(name), layout.lanes * dtype.itemsize
        pointer = self.factors.plus(layout.start_of(name) + position // served * size)
        if served <= place.length:
            pointer = fn.advance(pointer, place.inner, place.length // served * size)
        elif served < encoding.period:
            entry, _ = fn.unravel(place.inner, [encoding.period // served, served // place.length])
            pointer = fn.advance(pointer, entry, size)
        x = self._float(pointer, dtype)
        if encoding.has(multiple := f"{name}_multiple"):
            x = fn.binary("fmul", x, self.factor(multiple, position))
        return x

    def integers(self, position: int) -> Vec:
        """The stored bytes of the dot step that starts at `position`."""
        fn, layout = self.fn, self.layout
        start, step = (
            self.values.plus(position // RUN * layout.run_bytes),
            position % RUN // layout.depth,
        )
        if layout.encoding.bits == 8:
            pointer = start.plus(step * layout.lanes * layout.depth)
            return self._load(pointer, UINT8 if layout.centre else INT8, layout.depth)
        found = None
        for width, below in layout.planes:
            vector, field = divmod(step, 8 // width)
            pointer = start.plus(layout.lanes * (RUN * below // 8 + vector * layout.depth))
            x = self._load(pointer, UINT8, layout.depth)
            if shift := below - field * width:
                x = fn.binary("shl" if shift > 0 else "lshr", x, abs(shift))
            x = fn.binary("and", x, (2**width - 1) << below)
            found = x if found is None else fn.binary("or", found, x)
        assert found is not None
        return found

    def real(self, position: int) -> Vec:
        """One weight of each filter, as float32."""
        fn, layout, encoding = self.fn, self.layout, self.layout.encoding
        if encoding.is_float:
            pointer = self.values.plus(position * layout.lanes * encoding.dtype.itemsize)
            return self._float(pointer, encoding.dtype)
        within = position % layout.depth
        stored = self.integers(position - within)
        words = fn.resize(fn.bitcast(stored, np.dtype(f"u{layout.depth}")), INT32)
        if stored.dtype == INT8:
            x = fn.binary("ashr", fn.binary("shl", words, 24 - 8 * within), 24)
        else:
            x = fn.binary("and", fn.binary("lshr", words, 8 * within), 255)
        x = fn.convert("sitofp", fn.binary("sub", x, layout.centre), FLOAT32)
        for name, opcode in (("zero_point", "fsub"), ("scale", "fmul"), ("offset", "fadd")):
            if encoding.has(name):
                x = fn.binary(opcode, x, self.factor(name, position))
        return x

    def offset(self, position: int) -> Vec:
        """What the stored value 0 stands for, once the centre is taken off."""
        fn, encoding = self.fn, self.layout.encoding
        if not encoding.has("zero_point"):
            return self.factor("offset", position)
        shift = fn.binary(
            "fmul", *(self.factor(name, position) for name in ("scale", "zero_point"))
        )
        if encoding.has("offset"):
            return fn.binary("fsub", self.factor("offset", position), shift)
        return shift._replace(ref=fn.pure(f"fneg {shift}"))

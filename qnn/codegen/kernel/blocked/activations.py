"""Quantizes rows of x for a blocked product, with all that the product would redo per panel."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from qnn.codegen.emit import access
from qnn.codegen.emit.access import row_points
from qnn.codegen.emit.frame import Frame
from qnn.codegen.kernel.blocked.layout import Layout
from qnn.codegen.llvm.text import Function, Pointer, Vec, like, splat
from qnn.codegen.plan.call import KernelPlan
from qnn.codegen.plan.views import View
from qnn.codegen.target import DotStep
from qnn.codegen.target.steps import ChainStep, sum_neighbours
from qnn.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from qnn.op.prim.blocked import LEAST_PEAK
from qnn.op.support.blocks import RUN


@attrs.frozen
class Record:
    """A stretch of quantized x: its integers, then words of 32 bits.

    The words are each block's scale, each group's scaled sum if the weights have offsets, and what
    each chain starts from if they have a centre: minus that, times the sum of x.
    """

    dtype: DType
    block: int
    #: The elements that share both a scale of x and one of the weights.
    group: int
    #: The elements whose products are added up in one go.
    chain: int
    #: If chains run in two 16-bit halves a lane, the depth of their steps.
    halved: int | None
    centre: int
    has_sums: bool

    @staticmethod
    def of(layout: Layout, step: DotStep, block: int, x: DType) -> Record:
        encoding = layout.encoding
        group = chain = min(block, encoding.block)
        if halved := step.depth if isinstance(step, ChainStep) else None:
            # Sums wrap on the way, so only the centred weights' products have to fit.
            peak = 2**encoding.bits - 1 if encoding.dtype == UINT8 else 2 ** (encoding.bits - 1)
            while chain // 2 * (128 if x == INT8 else 127) * peak >= 2**15:
                chain //= 2
        has_sums = encoding.has("offset") or encoding.has("zero_point")
        dtype = INT16 if step.x == INT16 else INT8
        return Record(dtype, block, group, chain, halved, layout.centre, has_sums)

    def __str__(self) -> str:
        return f"{self.dtype} in blocks of {self.block}, chains of {self.chain}"

    @property
    def length(self) -> int:
        return max(self.block, RUN)

    def scale_at(self, position: int) -> int:
        return self.length * self.dtype.itemsize + position // self.block * 4

    def sum_at(self, position: int) -> int:
        return self.scale_at(self.length) + position // self.group * 4 * self.has_sums

    def start_at(self, position: int) -> int:
        return self.sum_at(self.length) + position // self.chain * 4 * bool(self.centre)

    @property
    def size(self) -> int:
        return self.start_at(self.length)


@attrs.frozen
class QuantizeBlocks(KernelPlan):
    record: Record
    x: View
    #: Shaped (*rows, stretches, bytes).
    records: View

    @property
    def algorithm(self) -> str:
        return "quantize blocks"

    def emit(self, frame: Frame) -> None:
        fn, record = frame.fn, self.record
        with frame.items(self.x.shape[:-1]) as row, fn.loop(self.records.shape[-2]) as loop:
            x = frame.pointer(self.x, [*row, fn.times(loop.index, record.length)])
            into = frame.pointer(self.records, [*row, loop.index])
            for first in range(0, record.length, record.block):
                self._block(frame, x, into, first)

    def _block(self, frame: Frame, x: Pointer, into: Pointer, first: int) -> None:
        fn, isa, record = frame.fn, frame.isa, self.record
        stride = self.x.strides[-1] * self.x.dtype.itemsize
        parts = [
            access.load(fn, self.x, x.plus((first + at) * stride), count, count)
            for at, count in row_points(record.block, isa.lanes)
        ]
        if self.x.dtype == INT8:
            steps, scale = [fn.resize(each, INT32) for each in parts], splat(1, FLOAT32, 1)
        else:
            steps, scale = _quantized(frame, parts)
        together = 4 // record.dtype.itemsize
        for at in range(0, len(steps), together):
            some = steps[at : at + together]
            narrow = fn.shuffle(isa.narrow(fn, some, record.dtype), range(len(some) * isa.lanes))
            fn.store(into.plus((first + at * isa.lanes) * record.dtype.itemsize), narrow)
        fn.store(into.plus(record.scale_at(first)), scale)
        whole = fn.concat(steps)

        def total(at: int, count: int, lanes: int) -> Vec:
            part = fn.shuffle(whole, range(at, at + count))
            return _folded(fn, part, lanes, lambda a, b: fn.binary("add", a, b))

        for at in range(0, record.block, record.group) if record.has_sums else ():
            real = fn.convert("sitofp", total(at, record.group, 1), FLOAT32)
            fn.store(into.plus(record.sum_at(first + at)), fn.binary("fmul", real, scale))
        for at in range(0, record.block, record.chain) if record.centre else ():
            start = fn.binary("mul", total(at, record.chain, record.halved or 1), -record.centre)
            if record.halved:
                start = fn.resize(sum_neighbours(fn, start, record.halved // 2), INT16)
            fn.store(into.plus(record.start_at(first + at)), start)


def _quantized(frame: Frame, parts: list[Vec]) -> tuple[list[Vec], Vec]:
    """A block of floats as int32, and its scale."""
    fn, isa = frame.fn, frame.isa
    # As integers, magnitudes keep their order, and NaN is the greatest.
    sizes = fn.concat([fn.binary("and", fn.bitcast(each, INT32), 2**31 - 1) for each in parts])
    peak = fn.bitcast(_folded(fn, sizes, 1, fn.maximum), FLOAT32)
    scale = fn.binary("fdiv", peak, 127)
    peak = fn.shuffle(peak, [0] * isa.lanes)
    usable = fn.binary(
        "and", fn.compare("oge", peak, LEAST_PEAK), fn.compare("olt", peak, float("inf"))
    )
    inverse = fn.binary("fdiv", like(peak, 127), peak)
    steps = [
        isa.nearest_int(fn, fn.select(usable, fn.binary("fmul", each, inverse), like(each, 0)))
        for each in parts
    ]
    return steps, scale


def _folded(fn: Function, x: Vec, lanes: int, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    while x.lanes > lanes:
        half = x.lanes // 2
        x = combine(fn.shuffle(x, range(half)), fn.shuffle(x, range(half, x.lanes)))
    return x

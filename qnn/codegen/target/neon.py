"""What NEON has on both 32-bit and 64-bit Arm. Instructions go by their AArch64 names."""

from collections.abc import Sequence

import attrs

from qnn import dtypes
from qnn.codegen.llvm.text import Function, Vec, like
from qnn.codegen.target.isa import Isa, ties_away
from qnn.codegen.target.steps import ChainStep, DotStep, Effort, Operands, portable_dot
from qnn.dtypes import INT8, INT16, INT32, INT64, DType
from qnn.target import Target


@attrs.frozen
class LaneStep(DotStep):
    """Loads a register's worth of each pixel, and multiplies by one lane of it at a time."""

    def registers(self, pixels: int, vectors: int) -> int:
        # With fewer to spare, LLVM's early loads of weights make it spill.
        return pixels * vectors + pixels + 5

    def effort(self, pixels: int, vectors: int) -> Effort:
        return Effort(pixels * vectors, pixels / self.span + vectors)

    def multiply(self, fn: Function, totals: Sequence[Vec], at: Operands) -> list[Vec]:
        totals, lanes = list(totals), totals[0].lanes
        vectors = len(totals) // len(at.pixels)
        rows = [self._row(fn, at, pixel) for pixel in range(len(at.pixels))]
        for step in range(at.steps):
            for vector in range(vectors):
                w = self.weights(fn, at, step, vector, lanes)
                for pixel, row in enumerate(rows):
                    word = fn.bitcast(fn.shuffle(row, [step] * lanes), self.x)
                    index = pixel * vectors + vector
                    totals[index] = self.emit(fn, totals[index], word, w)
        return totals

    def _row(self, fn: Function, at: Operands, pixel: int) -> Vec:
        loaded = fn.load(at.pixels[pixel], self.x, at.steps * self.depth, at.fixed)
        words = fn.bitcast(loaded, self.word_dtype)
        return fn.shuffle(words, [step if step < at.steps else -1 for step in range(self.span)])


class Neon(Isa):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.load_cost, self.winograd, self.rounds_integers = 0.5, True, True
        self.word_step = LaneStep(INT16, INT16, INT32, 1, self._smlal, span=8)
        chain = ChainStep(
            x=INT8,
            w=INT8,
            total=INT32,
            depth=2,
            emit=portable_dot,
            cost=1.5,
            temporaries=4,
            span=2,
            halves=self._smull,
            flush=self.add_pairs,
            folds_loads=False,
        )
        self.matrix_steps = (chain,)

    def call(self, fn: Function, name: str, dtype: DType, lanes: int, *operands: Vec) -> Vec:
        raise NotImplementedError

    def _smlal(self, fn: Function, total: Vec, x: Vec, w: Vec) -> Vec:
        return fn.binary("add", total, self.call(fn, "smull", INT32, 4, x, w))

    def _smull(self, fn: Function, x: Vec, w: Vec) -> Vec:
        return self.call(fn, "smull", INT16, 8, x, w)

    def add_pairs(self, fn: Function, total: Vec, partial: Vec) -> Vec:
        return fn.binary("add", total, self.call(fn, "saddlp", INT32, 4, partial))

    def multiply_rounding(self, fn: Function, x: Vec, y: Vec) -> Vec:
        if x.lanes * x.dtype.itemsize not in (8, 16):
            return super().multiply_rounding(fn, x, y)
        return self.call(fn, "sqrdmulh", x.dtype, x.lanes, x, y)

    def shift_rounding(self, fn: Function, x: Vec, count: Vec, plain: bool) -> Vec:
        if x.dtype == INT64 or x.lanes * x.dtype.itemsize not in (8, 16):
            return super().shift_rounding(fn, x, count, plain)
        left = fn.binary("sub", like(x, 0), count)
        return self.call(fn, "srshl", x.dtype, x.lanes, ties_away(fn, x, count, plain), left)

    def narrow(self, fn: Function, parts: Sequence[Vec], dtype: DType) -> Vec:
        if parts[0].lanes != 4:
            return super().narrow(fn, parts, dtype)
        level = list(parts)
        while level[0].dtype.itemsize > dtype.itemsize:
            size = level[0].dtype.itemsize // 2
            narrower = dtype if size == dtype.itemsize else dtypes.as_dtype(f"int{8 * size}")
            name = "sqxtun" if narrower.kind == "u" else "sqxtn"
            halves = [self.call(fn, name, narrower, part.lanes, part) for part in level]
            level = [fn.concat((halves[at : at + 2] * 2)[:2]) for at in range(0, len(halves), 2)]
        return level[0]

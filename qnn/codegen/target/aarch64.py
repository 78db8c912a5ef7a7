"""AArch64: plain NEON, the dot product extension, and the 8-bit matrix extension."""

import math
from collections.abc import Sequence
from typing import Self

import attrs

from qnn import dtypes, triples
from qnn.codegen.llvm.text import Function, Pointer, Vec, like
from qnn.codegen.target.isa import GENERIC, FloatUnit
from qnn.codegen.target.steps import ChainStep, DotStep, Effort, Operands, outlined, portable_dot
from qnn.dtypes import FLOAT32, INT8, INT16, INT32, INT64, DType
from qnn.target import Target, define_target


def _neon(fn: Function, name: str, dtype: DType, lanes: int, *operands: Vec) -> Vec:
    suffix = Vec("", dtype, lanes).suffix
    # These are overloaded on the type of an operand as well.
    if name in ("sdot", "smmla", "saddlp", "fcvtns"):
        suffix += f".{operands[-1].suffix}"
    return fn.call(f"llvm.aarch64.neon.{name}.{suffix}", dtype, lanes, *operands)


@attrs.frozen
class _LaneStep(DotStep):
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


def _portable_matrix(fn: Function, total: Vec, x: Vec, w: Vec) -> Vec:
    first, second = [*range(8)], [*range(8, 16)]
    rows, columns = fn.shuffle(x, first * 2 + second * 2), fn.shuffle(w, (first + second) * 2)
    return portable_dot(fn, total, rows, columns)


@attrs.frozen
class _MatrixStep(_LaneStep):
    """Multiplies two pixels by two filters, eight terms deep, into one accumulator."""

    @property
    def name(self) -> str:
        return "int8 2x2"

    def twin(self) -> Self:
        return attrs.evolve(self, emit=outlined(_portable_matrix))

    def effort(self, pixels: int, vectors: int) -> Effort:
        if pixels % 2:
            return Effort(math.inf, 0)
        return Effort(pixels * vectors + pixels / 2, pixels / self.span + 2 * vectors)

    def rearrange(self, fn: Function, totals: Sequence[Vec], pixels: int) -> list[Vec]:
        totals, vectors = list(totals), len(totals) // pixels
        for upper in (at for at in range(len(totals)) if at // vectors % 2 == 0):
            a, b = totals[upper], totals[upper + vectors]
            totals[upper], totals[upper + vectors] = (
                fn.shuffle(a, lanes, b) for lanes in ((0, 1, 4, 5), (2, 3, 6, 7))
            )
        return totals

    def multiply(self, fn: Function, totals: Sequence[Vec], at: Operands) -> list[Vec]:
        totals, vectors = list(totals), len(totals) // len(at.pixels)
        rows = [self._row(fn, at, pixel) for pixel in range(len(at.pixels))]
        for step in range(at.steps):
            for column in range(2 * vectors):
                w = fn.load(at.w.plus(step * at.stride + 16 * column), INT8, 16)
                for pixel in range(0, len(rows), 2):
                    pair = fn.shuffle(rows[pixel], (step, step + 2), rows[pixel + 1])
                    index = (pixel + column % 2) * vectors + column // 2
                    totals[index] = self.emit(fn, totals[index], fn.bitcast(pair, INT8), w)
        return totals


def _sdot(fn: Function, total: Vec, x: Vec, w: Vec) -> Vec:
    return _neon(fn, "sdot", INT32, 4, total, w, x)  # only the last operand takes a lane


def _smmla(fn: Function, total: Vec, x: Vec, w: Vec) -> Vec:
    return _neon(fn, "smmla", INT32, 4, total, x, w)


def _smlal(fn: Function, total: Vec, x: Vec, w: Vec) -> Vec:
    return fn.binary("add", total, _neon(fn, "smull", INT32, 4, x, w))


def _smull(fn: Function, x: Vec, w: Vec) -> Vec:
    return _neon(fn, "smull", INT16, 8, x, w)


def _sadalp(fn: Function, total: Vec, partial: Vec) -> Vec:
    return fn.binary("add", total, _neon(fn, "saddlp", INT32, 4, partial))


_SMULL_CHAIN = ChainStep(
    x=INT8,
    w=INT8,
    total=INT32,
    depth=2,
    emit=portable_dot,
    cost=1.5,
    temporaries=4,
    span=2,
    halves=_smull,
    flush=_sadalp,
    folds_loads=False,
)


class AArch64(FloatUnit):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.load_cost, self.winograd, self.rounds_integers = 0.5, True, True
        self.float_step = _LaneStep(FLOAT32, FLOAT32, FLOAT32, 1, self.float_step.emit, span=4)
        self.word_step = _LaneStep(INT16, INT16, INT32, 1, _smlal, span=8)
        if "dotprod" not in target.features:
            self.matrix_steps = (_SMULL_CHAIN,)
            return
        self.byte_step = _LaneStep(INT8, INT8, INT32, 4, _sdot, span=4)
        self.matrix_steps = (self.byte_step,)
        if "i8mm" in target.features:
            self.matrix_steps += (_MatrixStep(INT8, INT8, INT32, 8, _smmla, span=2),)

    def dot_pair(self, fn: Function, total: Vec, x: Vec, w: Vec) -> Vec:
        if total.lanes != 4:
            return super().dot_pair(fn, total, x, w)
        halves = [[fn.shuffle(each, range(at, at + 4)) for each in (x, w)] for at in (0, 4)]
        products = (_neon(fn, "smull", INT32, 4, *half) for half in halves)
        return fn.binary("add", total, _neon(fn, "addp", INT32, 4, *products))

    def multiply_rounding(self, fn: Function, x: Vec, y: Vec) -> Vec:
        if x.lanes * x.dtype.itemsize not in (8, 16):
            return super().multiply_rounding(fn, x, y)
        return _neon(fn, "sqrdmulh", x.dtype, x.lanes, x, y)

    def shift_rounding(self, fn: Function, x: Vec, count: Vec, plain: bool) -> Vec:
        if x.dtype == INT64 or x.lanes * x.dtype.itemsize not in (8, 16):
            return super().shift_rounding(fn, x, count, plain)
        # The instruction sends ties up, so first take 1 off whatever is negative and will shift.
        left, last = fn.binary("sub", like(x, 0), count), 8 * x.dtype.itemsize - 1
        if plain:
            x = fn.binary("add", x, fn.binary("ashr", x, last))
        else:
            x = fn.intrinsic("sadd.sat", x, fn.binary("ashr", fn.binary("and", x, left), last))
        return _neon(fn, "srshl", x.dtype, x.lanes, x, left)

    def narrow(self, fn: Function, parts: Sequence[Vec], dtype: DType) -> Vec:
        if parts[0].lanes != 4:
            return super().narrow(fn, parts, dtype)
        level = list(parts)
        while level[0].dtype.itemsize > dtype.itemsize:
            size = level[0].dtype.itemsize // 2
            narrower = dtype if size == dtype.itemsize else dtypes.as_dtype(f"int{8 * size}")
            name = "sqxtun" if narrower.kind == "u" else "sqxtn"
            halves = [_neon(fn, name, narrower, part.lanes, part) for part in level]
            level = [fn.concat((halves[at : at + 2] * 2)[:2]) for at in range(0, len(halves), 2)]
        return level[0]

    def look_up_bytes(self, fn: Function, table: Pointer, index: Vec, dtype: DType) -> Vec | None:
        found: list[Vec] = []
        for start in range(0, 256, 64):
            rows = [fn.load(table.plus(start + at), dtype, 16) for at in range(0, 64, 16)]
            name, within = "tbx4" if found else "tbl4", fn.binary("xor", index, start)
            found = [_neon(fn, name, dtype, 16, *found, *rows, within)]
        return found[0]

    def nearest_int(self, fn: Function, x: Vec) -> Vec:
        if x.dtype != FLOAT32 or x.lanes != 4:
            return super().nearest_int(fn, x)
        return _neon(fn, "fcvtns", INT32, 4, x)


_TRIPLES = triples.of_64_bit_systems("aarch64")
_NEON = Target(name="neon", triples=_TRIPLES, isa=AArch64, features=("neon",), registers=32)

define_target(attrs.evolve(_NEON, name="i8mm", features=("neon", "dotprod", "i8mm")))
define_target(attrs.evolve(_NEON, name="neondot", features=("neon", "dotprod")))
define_target(attrs.evolve(_NEON, default=True))
define_target(attrs.evolve(GENERIC, triples=_TRIPLES))

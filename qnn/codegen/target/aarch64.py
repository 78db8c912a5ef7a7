"""AArch64: plain NEON, the dot product extension, and the 8-bit matrix extension."""

import math
from collections.abc import Sequence
from typing import Self

import attrs

from qnn import triples
from qnn.codegen.llvm.text import Function, Pointer, Vec
from qnn.codegen.target.isa import GENERIC, FloatUnit
from qnn.codegen.target.neon import LaneStep, Neon
from qnn.codegen.target.steps import Effort, Operands, outlined, portable_dot
from qnn.dtypes import FLOAT32, INT8, INT32, DType
from qnn.target import Target, define_target


def _neon(fn: Function, name: str, dtype: DType, lanes: int, *operands: Vec) -> Vec:
    suffix = Vec("", dtype, lanes).suffix
    # These are overloaded on the type of an operand as well.
    if name in ("sdot", "smmla", "saddlp", "fcvtns"):
        suffix += f".{operands[-1].suffix}"
    return fn.call(f"llvm.aarch64.neon.{name}.{suffix}", dtype, lanes, *operands)


def _portable_matrix(fn: Function, total: Vec, x: Vec, w: Vec) -> Vec:
    first, second = [*range(8)], [*range(8, 16)]
    rows, columns = fn.shuffle(x, first * 2 + second * 2), fn.shuffle(w, (first + second) * 2)
    return portable_dot(fn, total, rows, columns)


@attrs.frozen
class _MatrixStep(LaneStep):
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


class AArch64(Neon, FloatUnit):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.float_step = LaneStep(FLOAT32, FLOAT32, FLOAT32, 1, self.float_step.emit, span=4)
        if "dotprod" not in target.features:
            return
        self.byte_step = LaneStep(INT8, INT8, INT32, 4, _sdot, span=4)
        self.matrix_steps = (self.byte_step,)
        if "i8mm" in target.features:
            self.matrix_steps += (_MatrixStep(INT8, INT8, INT32, 8, _smmla, span=2),)

    def call(self, fn: Function, name: str, dtype: DType, lanes: int, *operands: Vec) -> Vec:
        return _neon(fn, name, dtype, lanes, *operands)

    def dot_pair(self, fn: Function, total: Vec, x: Vec, w: Vec) -> Vec:
        if total.lanes != 4:
            return super().dot_pair(fn, total, x, w)
        halves = [[fn.shuffle(each, range(at, at + 4)) for each in (x, w)] for at in (0, 4)]
        products = (_neon(fn, "smull", INT32, 4, *half) for half in halves)
        return fn.binary("add", total, _neon(fn, "addp", INT32, 4, *products))

    def look_up_bytes(self, fn: Function, table: Pointer, index: Vec, dtype: DType) -> Vec | None:
        found: list[Vec] = []
        for start in range(0, 256, 64):
            rows = [fn.load(table.plus(start + at), dtype, 16) for at in range(0, 64, 16)]
            name, within = "tbx4" if found else "tbl4", fn.binary("xor", index, start)
            found = [_neon(fn, name, dtype, 16, *found, *rows, within)]
        return found[0]

    def widen_halves(self, fn: Function, bits: Vec) -> Vec:
        return fn.widen_halves(bits)

    def narrow_to_halves(self, fn: Function, x: Vec) -> Vec:
        return fn.narrow_to_halves(x)

    def nearest_int(self, fn: Function, x: Vec) -> Vec:
        if x.dtype != FLOAT32 or x.lanes != 4:
            return super().nearest_int(fn, x)
        return _neon(fn, "fcvtns", INT32, 4, x)


_TRIPLES = triples.of_64_bit_systems("aarch64")
# Left to itself, LLVM's generic model loads early and spills.
_NEON = Target(
    name="neon",
    triples=_TRIPLES,
    isa=AArch64,
    features=("neon",),
    options=("+disable-latency-sched-heuristic",),
    registers=32,
)
_DOT = attrs.evolve(
    _NEON,
    name="neondot",
    cpu="neoverse-n1",
    features=("neon", "dotprod"),
    # The cores are named for their scheduling. The targets do not promise their other extensions.
    options=("-sve", "-sha3", "-fullfp16", "-bf16"),
)

define_target(attrs.evolve(_DOT, name="i8mm", cpu="neoverse-v1", features=(*_DOT.features, "i8mm")))
define_target(_DOT)
define_target(attrs.evolve(_NEON, default=True))
define_target(attrs.evolve(GENERIC, triples=_TRIPLES))

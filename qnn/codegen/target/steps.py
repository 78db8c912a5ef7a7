"""Dot steps: how a tile of pixels by vectors of filters takes in the next terms of its sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import attrs

from qnn import dtypes
from qnn.codegen.llvm.text import Function, Pointer, Vec, scalar_type
from qnn.dtypes import INT16, INT32, DType
from qnn.ir import Size

Emit = Callable[[Function, Vec, Vec, Vec], Vec]


class Operands(NamedTuple):
    """Where consecutive steps of a tile read."""

    pixels: Sequence[Pointer]
    w: Pointer
    #: Bytes between the weights of one step and of the next.
    stride: Size
    #: The dtype of the weights in memory, which may be narrower than the step's.
    stored: DType
    steps: int
    #: Whether x stays unchanged while the kernel runs.
    fixed: bool = True
    #: Whether pixels share words. LLVM would keep those from one step to another, and spill.
    overlap: bool = False
    #: Whether other steps lie beside these with no branch between, and registers are short.
    crowded: bool = False


class Effort(NamedTuple):
    """The instructions in one step of a tile."""

    arithmetic: float
    loads: float
    #: Memory operands, which take no register.
    folded: float = 0


def portable_dot(fn: Function, total: Vec, x: Vec, w: Vec) -> Vec:
    if total.dtype.kind == "f":
        return fn.binary("fadd", total, fn.binary("fmul", x, w))
    products = fn.binary("mul", fn.resize(x, total.dtype), fn.resize(w, total.dtype))
    return fn.binary("add", total, sum_neighbours(fn, products, x.lanes // total.lanes))


def outlined(emit: Callable[..., Vec]) -> Callable[..., Vec]:
    """Emit a call in place of the instructions: a twin's steps are long, and slow to compile."""

    def call(fn: Function, *operands: Vec) -> Vec:
        name = ".".join([emit.__name__, *(f"{x.dtype.kind}{x.suffix}" for x in operands)])
        inner, parameters = Function(), [x._replace(ref=f"%p{i}") for i, x in enumerate(operands)]
        result = emit(inner, *parameters)
        inner.do(f"ret {result}")
        head = f"{result.type} @{name}({', '.join(map(str, parameters))})"
        fn.declarations |= {*inner.declarations, f"define internal {head} {{\n{inner.body()}\n}}"}
        text = f"call {result.type} @{name}({', '.join(map(str, operands))})"
        return result._replace(ref=fn.emit(text))

    return call


def sum_neighbours(fn: Function, x: Vec, count: int) -> Vec:
    sums = fn.shuffle(x, range(0, x.lanes, count))
    for first in range(1, count):
        sums = fn.binary("add", sums, fn.shuffle(x, range(first, x.lanes, count)))
    return sums


@attrs.frozen
class DotStep:
    """Adds to each lane of an accumulator the products of `depth` neighbouring elements.

    A tile's accumulators are ordered pixel by pixel.
    """

    x: DType = attrs.field(converter=dtypes.as_dtype)
    w: DType = attrs.field(converter=dtypes.as_dtype)
    total: DType = attrs.field(converter=dtypes.as_dtype)
    depth: int
    emit: Emit
    #: Vector instructions per step, and the registers that they need besides their operands.
    cost: float = 1
    temporaries: int = 0
    #: How many steps `multiply` is best given at once. It is never given more.
    span: int = 1
    #: Whether a trip of a loop may take more steps than that.
    unrolls: bool = True
    #: `Isa.pinned`, if LLVM would otherwise regroup the adds of several steps in a row.
    pinned: Callable[[Function, Vec], Vec] | None = None

    @property
    def name(self) -> str:
        return self.w.name

    @property
    def word_bytes(self) -> int:
        """What one step takes of each pixel."""
        return self.depth * self.x.itemsize

    @property
    def word_dtype(self) -> DType:
        return self.x if self.depth == 1 else dtypes.as_dtype(f"int{8 * self.word_bytes}")

    @property
    def weight_range(self) -> tuple[int, int]:
        return dtypes.int_range(self.w)

    def twin(self) -> Self:
        return attrs.evolve(self, emit=outlined(portable_dot), pinned=None)

    def registers(self, pixels: int, vectors: int) -> int:
        # The smaller side of the tile stays in registers while the other passes through one.
        count = pixels * vectors + min(pixels, vectors) + 1 + self.temporaries
        return count * self.total.itemsize // 4 if pixels * vectors > 1 else count

    def effort(self, pixels: int, vectors: int) -> Effort:
        if pixels == 1:
            return Effort(vectors * self.cost, 1, vectors)
        return Effort(pixels * vectors * self.cost, pixels + vectors)

    def rearrange(self, fn: Function, totals: Sequence[Vec], pixels: int) -> list[Vec]:
        """Convert accumulators to the form that `multiply` keeps them in, or back."""
        return list(totals)

    def multiply(self, fn: Function, totals: Sequence[Vec], at: Operands) -> list[Vec]:
        totals, lanes = list(totals), totals[0].lanes
        pixels = len(at.pixels)
        vectors = len(totals) // pixels
        pairs = [(pixel, vector) for pixel in range(pixels) for vector in range(vectors)]
        for step in range(at.steps):
            words: dict[int, Vec] = {}
            for pixel, vector in pairs if vectors <= pixels else sorted(pairs, key=lambda p: p[1]):
                w = self.weights(fn, at, step, vector, lanes)
                if pixel not in words:
                    words[pixel] = self.word(fn, at, step, pixel, lanes)
                index = pixel * vectors + vector
                totals[index] = self._kept(fn, at, self.emit(fn, totals[index], words[pixel], w))
        return totals

    def _kept(self, fn: Function, at: Operands, total: Vec) -> Vec:
        return self.pinned(fn, total) if self.pinned and at.crowded else total

    def word(self, fn: Function, at: Operands, step: int, pixel: int, lanes: int) -> Vec:
        """A pixel's elements for one step, repeated for every lane."""
        place = at.pixels[pixel].plus(step * self.word_bytes)
        type_, align = scalar_type(self.word_dtype), self.x.itemsize
        if at.overlap:
            word = fn.emit(f"load volatile {type_}, ptr {fn.address(place)}, align {align}")
        else:
            word = fn.load_scalar(place, type_, at.fixed, align)
        return fn.bitcast(fn.spread(word, self.word_dtype, lanes), self.x)

    def weights(
        self, fn: Function, at: Operands, step: int, vector: int, lanes: int, afresh: bool = False
    ) -> Vec:
        size = lanes * self.depth
        place = at.w.plus(step * at.stride + vector * size * at.stored.itemsize)
        w = (fn.load_afresh if afresh else fn.load)(place, at.stored, size)
        return w if at.stored == self.w else fn.resize(w, self.w)


def portable_pairs(fn: Function, x: Vec, w: Vec) -> Vec:
    """Sums of two neighbouring 8-bit products, saturated to 16 bits."""
    products = fn.binary("mul", fn.resize(x, INT32), fn.resize(w, INT32))
    return fn.resize(fn.clamp(sum_neighbours(fn, products, 2), *dtypes.int_range(INT16)), INT16)


def portable_products(fn: Function, x: Vec, w: Vec) -> Vec:
    return fn.binary("mul", fn.resize(x, INT16), fn.resize(w, INT16))


def portable_flush(fn: Function, total: Vec, partial: Vec) -> Vec:
    return fn.binary("add", total, sum_neighbours(fn, fn.resize(partial, INT32), 2))


@attrs.frozen(kw_only=True)
class ChainStep(DotStep):
    """Sums `span` steps in two 16-bit halves a lane, and only then widens them.

    That is exact only for weights small enough, which `kernel.excess` sees to.
    """

    halves: Callable[[Function, Vec, Vec], Vec]
    flush: Callable[[Function, Vec, Vec], Vec]
    #: Whether weights are memory operands, to be read again for each pixel.
    folds_loads: bool

    @property
    def name(self) -> str:
        return f"{self.w.name}/{self.span}"

    @property
    def weight_range(self) -> tuple[int, int]:
        # Two products of -128 and -128 would not fit a half.
        return (-127, 127) if self.x.kind == "i" else (-128, 127)

    def twin(self) -> Self:
        halves = portable_pairs if self.depth == 4 else portable_products
        return attrs.evolve(
            self, halves=outlined(halves), flush=outlined(portable_flush), pinned=None
        )

    def registers(self, pixels: int, vectors: int) -> int:
        held = 1 if self.folds_loads else 1 + vectors
        return pixels * vectors + self.span * held + self.temporaries

    def effort(self, pixels: int, vectors: int) -> Effort:
        if self.folds_loads:
            return Effort(pixels * vectors * self.cost, pixels, pixels * vectors)
        return Effort(pixels * vectors * self.cost, pixels + vectors)

    def multiply(self, fn: Function, totals: Sequence[Vec], at: Operands) -> list[Vec]:
        totals, lanes = list(totals), totals[0].lanes
        vectors = len(totals) // len(at.pixels)
        for pixel in range(len(at.pixels)):
            words = [self.word(fn, at, step, pixel, lanes) for step in range(at.steps)]
            for vector in range(vectors):
                partial = None
                for step, word in enumerate(words):
                    w = self.weights(fn, at, step, vector, lanes, self.folds_loads and vectors > 1)
                    term = self.halves(fn, word, w)
                    partial = term if partial is None else fn.binary("add", partial, term)
                assert partial is not None
                index = pixel * vectors + vector
                totals[index] = self._kept(fn, at, self.flush(fn, totals[index], partial))
        return totals


#: Takes two totals, two terms of a pixel, and their weights for either total.
Pair = Callable[[Function, Sequence[Vec], Sequence[Vec], Sequence[Vec]], list[Vec]]


def portable_pair(
    fn: Function, totals: Sequence[Vec], x: Sequence[Vec], w: Sequence[Vec]
) -> list[Vec]:
    plain = portable_dot(fn, portable_dot(fn, totals[0], x[0], w[0]), x[1], w[1])
    sums = fn.binary("fadd", x[0], w[3]), fn.binary("fadd", x[1], w[2])
    return [plain, portable_dot(fn, totals[1], *sums)]


@attrs.frozen(kw_only=True)
class PairedStep(DotStep):
    """Four float steps of a tile that is two vectors wide, as `kernel.paired` lays them out.

    The first vector pairs the terms 0 and 2, and the second 1 and 3. The other half of the products
    are plain, which keeps adders and multipliers equally busy.
    """

    pair: Pair

    def twin(self) -> Self:
        return attrs.evolve(self, pair=portable_pair)

    def multiply(self, fn: Function, totals: Sequence[Vec], at: Operands) -> list[Vec]:
        totals, lanes = list(totals), totals[0].lanes
        for vectors in (1, 0), (0, 1):
            steps = vectors[1], vectors[1] + 2
            for pixel in range(len(at.pixels)):
                x = [self.word(fn, at, step, pixel, lanes) for step in steps]
                w = [self.weights(fn, at, step, each, lanes) for each in vectors for step in steps]
                plain, paired = (2 * pixel + vector for vector in vectors)
                totals[plain], totals[paired] = self.pair(fn, [totals[plain], totals[paired]], x, w)
        return totals

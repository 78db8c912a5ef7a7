"""The DSP extension, whose `smlad` adds two 16-bit products to a scalar register."""

import itertools
from collections.abc import Sequence

import attrs

from qnn.codegen.llvm.text import Function, Pointer, Vec, like, splat
from qnn.codegen.target.isa import Scalar, TowardZero
from qnn.codegen.target.strips import StripDots, StripStep
from qnn.dtypes import INT8, INT16, INT32, Array, DType, int_range
from qnn.target import Target


def _on_words(fn: Function, name: str, *operands: Vec) -> Vec:
    """An instruction on each 32-bit lane."""
    words = [fn.bitcast(each, INT32) for each in operands]
    result = words[0]._replace(ref="poison")
    for lane in range(result.lanes):
        scalars = (f"i32 {fn.extract(each, lane)}" for each in words)
        result = fn.insert(result, fn.call_scalar("i32", f"llvm.arm.{name}", *scalars), lane)
    return result


def _word(fn: Function, place: Pointer) -> Vec:
    """Loaded in the order written: LLVM would otherwise hoist a trip's loads, and spill."""
    return Vec(fn.emit(f"load volatile <1 x i32>, ptr {fn.address(place)}, align 1"), INT32, 1)


def _bytes_as_pair(fn: Function, word: Vec, first: int) -> Vec:
    """Bytes 0 and 2 of a word, or 1 and 3, as two int16."""
    turned = fn.intrinsic("fshr", word, word, splat(8, INT32, 1)) if first else word
    return _on_words(fn, "sxtb16", turned)


@attrs.frozen
class _Dots(StripDots):
    """Gathering widens x, once for all filters. A word of weights has two terms of two filters."""

    tiles = ((4, 2), (3, 2), (2, 2), (1, 6), (1, 4), (1, 2))
    narrowest = 2
    depthwise_registers = 8

    @property
    def span(self) -> int:
        """In a longer trip, LLVM spills some sums of the larger tiles."""
        return 1 if self.pixels > 3 or self.filters > 4 else 2

    @property
    def depth(self) -> int:
        return 4

    @property
    def in_place(self) -> bool:
        return self.pixels == 1 and super().in_place

    @property
    def step_bytes(self) -> int:
        return super().step_bytes if self.in_place else 8 * self.pixels

    @property
    def gathered_bytes(self) -> int:
        return self.steps * self.step_bytes

    @property
    def spares_counter(self) -> bool:
        return self.pixels < 3

    @property
    def instructions(self) -> tuple[float, float]:
        return 4 * self.pixels + 3, self.filters * (
            3 + 2 * self.pixels
        ) + 2 * self.pixels + 4 / self.span

    def order(self) -> list[int]:
        """The whole steps of every run come first, and then what is left of each."""
        order, whole = super().order(), self.run - self.run % 4
        rest: list[int] = []
        if not self.in_place:
            starts = range(0, self.runs * self.run, self.run)
            rest = [start + at for start in starts for at in range(whole, self.run)]
            order = [start + at for start in starts for at in range(whole)]
        if self.x == INT8:
            order[1::4], order[2::4] = order[2::4], order[1::4]
        return [*order, *rest, *[-1] * (-len(rest) % 4)]

    def arrange(self, w: Array) -> Array:
        pairs = w.reshape(-1, self.filters // 2, 2, 2, 2)
        return pairs.transpose(0, 3, 1, 4, 2).reshape(w.shape)

    def gather(self, fn: Function, pixels: Sequence[Pointer], scratch: Pointer) -> list[Pointer]:
        size, (whole, left) = self.x.itemsize, divmod(self.run, 4)
        if whole:
            with self.each_run(fn, pixels) as (number, starts), fn.loop(whole) as step:
                place = fn.advance(scratch, number, whole * self.step_bytes)
                place = fn.advance(place, step.index, self.step_bytes)
                for pixel, start in enumerate(starts):
                    pairs = self._pairs(fn, fn.advance(start, step.index, 4 * size))
                    for half, pair in enumerate(pairs):
                        fn.store(place.plus(8 * pixel + 4 * half), pair)
        loops = (range(0, count * stride, stride) for count, stride in self.taps)
        rest = itertools.product(*loops, range(4 * whole * size, self.run * size, size))
        for term, distances in enumerate(rest if left else (), 4 * whole * self.runs):
            place = scratch.plus(term // 4 * self.step_bytes + term % 4 * 2)
            for pixel, start in enumerate(pixels):
                element = fn.load_afresh(start.plus(sum(distances)), self.x, 1)
                fn.store(place.plus(8 * pixel), fn.resize(element, INT16))
        return [scratch]

    def _pairs(self, fn: Function, place: Pointer) -> list[Vec]:
        """Four elements of x."""
        word = _word(fn, place)
        if self.x == INT16:
            return [word, _word(fn, place.plus(4))]
        return [_bytes_as_pair(fn, word, first) for first in (0, 1)]

    def multiply(self, fn: Function, sums: Sequence[Vec | None], step: StripStep) -> list[Vec]:
        totals, (x,), w = dict(enumerate(sums)), step.streams, step.w
        pairs = dict(enumerate(self._pairs(fn, x))) if self.in_place else {}
        results: dict[int, Vec] = {}
        for half, first in itertools.product((0, 1), range(0, self.filters, 2)):
            word = _word(fn, w.plus(2 * (half * self.filters + first)))
            for pixel, second in itertools.product(range(self.pixels), (0, 1)):
                pair, at = 2 * pixel + half, pixel * self.filters + first + second
                if pair not in pairs:
                    pairs[pair] = _word(fn, x.plus(4 * pair))
                operands, total = (pairs[pair], _bytes_as_pair(fn, word, second)), totals[at]
                totals[at] = results[at] = (
                    _on_words(fn, "smuad", *operands)
                    if total is None
                    else _on_words(fn, "smlad", *operands, total)
                )
        return [results[at] for at in totals]


class _Writer(Function):
    """Compares the bytes or the halves of a word at once."""

    def __init__(self, pointer_bytes: int) -> None:
        super().__init__(pointer_bytes)
        #: Where vectors came from. LLVM would load their elements one by one, and then pack them.
        self._sources: dict[str, Pointer] = {}

    def load(self, pointer: Pointer, dtype: DType, lanes: int, fixed: bool = True) -> Vec:
        x = super().load(pointer, dtype, lanes, fixed)
        if fixed:
            self._sources[x.ref] = pointer
        return x

    def minimum(self, x: Vec, y: Vec) -> Vec:
        return self._extreme(x, y, greater=False) or super().minimum(x, y)

    def maximum(self, x: Vec, y: Vec) -> Vec:
        return self._extreme(x, y, greater=True) or super().maximum(x, y)

    def _extreme(self, x: Vec, y: Vec, greater: bool) -> Vec | None:
        size = x.dtype.itemsize
        if x.dtype.kind not in "iu" or size > 2 or x.lanes * size % 4:
            return None
        if x == like(x, int_range(x.dtype)[not greater]):
            return y
        subtract = f"llvm.arm.{'s' if x.dtype.kind == 'i' else 'u'}sub{8 * size}"
        result = Vec("poison", INT32, x.lanes * size // 4)
        for lane in range(result.lanes):
            pair = [f"i32 {self._word(each, lane)}" for each in (x, y)]
            # The subtraction sets the flags by which `sel` picks.
            self.emit(self.declare("i32", subtract, pair))
            picked = self.emit(self.declare("i32", "llvm.arm.sel", pair[:: 1 if greater else -1]))
            result = self.insert(result, picked, lane)
        return self.bitcast(result, x.dtype)

    def _word(self, x: Vec, lane: int) -> str:
        if x.ref in self._sources:
            return self.load_scalar(self._sources[x.ref].plus(4 * lane), "i32")
        return self.extract(self.bitcast(x, INT32), lane)


class Dsp(Scalar):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.strip_dots = _Dots
        # Beside strips, a portable step counts what each of its two lanes really takes.
        self.word_step = attrs.evolve(self.word_step, cost=6)
        self.byte_step = attrs.evolve(self.word_step, x=INT8, w=INT8)
        self.toward_zero = TowardZero.IN_WORDS
        self.narrows_together = False

    def function(self) -> Function:
        return _Writer(self.target.pointer_bytes)

    def dot_pair(self, fn: Function, total: Vec, x: Vec, w: Vec) -> Vec:
        return _on_words(fn, "smlad", x, w, total)

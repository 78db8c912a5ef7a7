"""The guard and the inner loops, as functions that all of a model's guarded products share.

They work on d, the activation less a centre. If that may be negative, the roles in the dot step
change: d is signed, and the weights are stored plus 128. Each 16-bit sum then starts from -128
times the sum of its d. It may wrap on the way, since only its end value has to fit.

A record that fails the guard is cut into two hexadecimal digits, which never do: 16 terms of
15 * 128 fit 16 bits. The low digit takes its place, and the high one joins a list.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import attrs

from qnn.codegen.emit.routine import Argument, call_routine
from qnn.codegen.kernel.guarded.weights import DEPTH, SPANS, STEPS, TERMS
from qnn.codegen.llvm.text import Function, Index, Pointer, Vec, like, splat
from qnn.codegen.program import ALIGNMENT
from qnn.codegen.target import ChainStep, Isa
from qnn.dtypes import INT8, INT16, INT32, UINT8, UINT16

#: An entry of the list is a record, then the byte offsets of its weights and of its totals.
ENTRY_BYTES = 64
_ENTRY_WEIGHTS, _ENTRY_TOTALS = 56, 60
#: A span is given up for the next once more than one in this many pixels fail.
_TOLERATED = (8, 4)
_PREFETCH_DISTANCE = 4096


@attrs.frozen
class Routines:
    step: ChainStep
    signed: bool
    #: The register tile. Its vectors are one block of filters.
    pixels: int
    vectors: int
    lanes: int

    @property
    def record_bytes(self) -> int:
        """One pixel's terms, and if they are signed, a word to start each span from."""
        return TERMS + self.signed * DEPTH * STEPS // min(SPANS)

    @property
    def total_bytes(self) -> int:
        """One pixel's totals for one block, and as well one step's weights."""
        return self.vectors * self.lanes * DEPTH

    def guard(self, fn: Function, isa: Isa, **arguments: Argument) -> None:
        """Copy one record of `count` pixels to `records`, and store the span that suits it."""
        self._call(fn, isa, Routines._guard, f"guard.{self.total_bytes}", arguments)

    def multiply(self, fn: Function, isa: Isa, **arguments: Argument) -> None:
        """Add to `totals` the products of all records, and of the list, with one panel."""
        name = f"multiply.{self.pixels}x{self.vectors}"
        self._call(fn, isa, Routines._multiply, name, arguments)

    def _call(
        self,
        fn: Function,
        isa: Isa,
        body: Callable[..., None],
        name: str,
        arguments: dict[str, Argument],
    ) -> None:
        name = f"{name}.{'signed' if self.signed else 'unsigned'}"
        call_routine(fn, isa, name, body, self, arguments)

    def _guard(
        self,
        fn: Function,
        isa: Isa,
        *,
        x: Pointer,
        offsets: Pointer,
        count: Index,
        center: Index,
        limits: Pointer,
        records: Pointer,
        span: Pointer,
        failed: Pointer,
        entries: Pointer,
        listed: Pointer,
        weights_at: Index,
    ) -> None:
        """`failed` is room for `count` words, and `listed` holds the number of `entries`."""
        mask = fn.load(limits.plus(len(SPANS) * TERMS), UINT8, TERMS)
        centers = fn.spread_index(center, UINT8, TERMS)

        def parts(pixel: Index) -> list[Vec]:
            """How far x is above the centre, and how far below."""
            offset = fn.load_scalar(fn.advance(offsets, pixel, 8), fn.index_type, fixed=False)
            given = fn.load(fn.advance(x, offset, 1), UINT8, TERMS, fixed=False)
            sides = [(given, centers), (centers, given)]
            found = [fn.intrinsic("usub.sat", *side) for side in sides] if self.signed else [given]
            return [fn.binary("and", each, mask) for each in found]

        def split(failures: Index, steps: int) -> None:
            before = _load_word(fn, listed)
            with fn.loop_if_any(failures, (), 0) as loop:
                pixel = _load_word(fn, fn.advance(failed, loop.index, 4))
                entry, sides = (
                    fn.advance(entries, fn.add(before, loop.index), ENTRY_BYTES),
                    parts(pixel),
                )
                low = [fn.binary("and", each, 15) for each in sides]
                self._store(fn, fn.advance(records, pixel, self.record_bytes), low, steps)
                self._store(fn, entry, [fn.binary("lshr", each, 4) for each in sides], STEPS)
                _store_word(fn, entry.plus(_ENTRY_WEIGHTS), weights_at)
                _store_word(fn, entry.plus(_ENTRY_TOTALS), fn.times(pixel, self.total_bytes))
            _store_word(fn, listed, fn.add(before, failures))
            _store_word(fn, span, steps)

        with fn.exits() as leave:
            for level, steps in enumerate(SPANS):
                limit = fn.load(limits.plus(level * TERMS), UINT16, TERMS // 2)
                with fn.loop(count, [splat(0, fn.index_dtype, 1)]) as loop:
                    sides, (so_far,) = parts(loop.index), loop.values
                    if self.signed or level == 0:
                        place = fn.advance(records, loop.index, self.record_bytes)
                        self._store(fn, place, sides, steps)
                    # Every pixel is noted, and only one that fails is kept: there is no branch.
                    _store_word(fn, fn.advance(failed, fn.extract(so_far, 0), 4), loop.index)
                    fails = fn.emit(
                        f"zext i1 {self._fails(fn, sides, limit, steps)} to {fn.index_type}"
                    )
                    loop.values = [fn.binary("add", so_far, fn.spread(fails, fn.index_dtype, 1))]
                failures = fn.extract(loop.values[0], 0)
                weighted = fn.times(failures, (*_TOLERATED, 1)[level])
                with fn.when(suits := fn.compare_indices("ule", weighted, count)):
                    split(failures, steps)
                leave(suits)

    def _fails(self, fn: Function, sides: Sequence[Vec], limit: Vec, span: int) -> str:
        size = functools.reduce(functools.partial(fn.binary, "or"), sides)
        half = fn.binary("lshr", fn.binary("add", fn.resize(size, UINT16), 1), 1)
        # Rounded up, but for 255, which is over every limit anyway.
        half = fn.resize(fn.minimum(fn.resize(half, UINT8), like(size, 127)), INT8)
        squares = fn.resize(self.step.halves(fn, size, half), UINT16)
        norms = _over_span(fn, squares, span, functools.partial(fn.intrinsic, "uadd.sat"))
        excess = fn.intrinsic("usub.sat", norms, limit)
        if self.signed:
            pairs = fn.resize(self.step.halves(fn, size, splat(1, INT8, TERMS)), UINT16)
            excess = fn.binary("or", excess, fn.binary("and", pairs, ~127))
        over = fn.compare("ne", excess, 0)
        return fn.call_scalar("i1", f"llvm.vector.reduce.or.v{over.lanes}i1", over)

    def _store(self, fn: Function, record: Pointer, sides: Sequence[Vec], span: int) -> None:
        d = functools.reduce(functools.partial(fn.binary, "sub"), sides)
        fn.store(record, d)
        if self.signed:
            bias = self.step.halves(fn, splat(128, UINT8, TERMS), fn.resize(d, INT8))
            bias = _over_span(fn, bias, span, functools.partial(fn.binary, "add"))
            starts = fn.shuffle(fn.bitcast(bias, INT32), range(0, STEPS, min(SPANS)))
            starts = fn.bitcast(starts, INT16)
            fn.store(record.plus(TERMS), fn.binary("sub", like(starts, 0), starts))

    def _multiply(
        self,
        fn: Function,
        isa: Isa,
        *,
        records: Pointer,
        record_count: Index,
        spans: Pointer,
        count: Index,
        capacity: Index,
        w: Pointer,
        blocks: Index,
        totals: Pointer,
        entries: Pointer,
        listed: Index,
    ) -> None:
        """`records` and `totals` have room for `capacity` pixels, in each record and block."""
        block_bytes, apart = STEPS * self.total_bytes, fn.times(capacity, self.total_bytes)
        tiles = fn.as_index(fn.pure(f"udiv i32 {fn.as_word(count)}, {self.pixels}"))

        def all_pixels(x: Pointer, w: Pointer, totals: Pointer, span: int) -> None:
            with fn.loop(STEPS // span) as part:
                first = fn.times(part.index, span)
                rest = fn.times(tiles, self.pixels)
                for pixels, start, stop in (self.pixels, 0, tiles), (1, rest, count):
                    with fn.loop_if_any(stop, (), start) as tile:
                        at = fn.advance(x, tile.index, pixels * self.record_bytes)
                        sums = self._sums(fn, isa, at, w, first, span, pixels)
                        place = fn.advance(totals, tile.index, pixels * self.total_bytes)
                        self._widen(fn, isa, place, sums, 1)

        with fn.loop(record_count) as record, fn.loop(blocks) as block:
            x = fn.advance(records, record.index, fn.times(capacity, self.record_bytes))
            own = fn.advance(w, fn.add(fn.times(record.index, blocks), block.index), block_bytes)
            for line in range(0, block_bytes, ALIGNMENT):
                fn.prefetch(own.plus(_PREFETCH_DISTANCE + line))
            chosen = _load_word(fn, fn.advance(spans, record.index, 4))
            for span in SPANS:
                with fn.when(fn.compare_indices("eq", chosen, span)):
                    all_pixels(x, own, fn.advance(totals, block.index, apart), span)
        with fn.loop_if_any(listed, (), 0) as loop:
            entry = fn.advance(entries, loop.index, ENTRY_BYTES)
            own = fn.advance(w, _load_word(fn, entry.plus(_ENTRY_WEIGHTS)), 1)
            place = fn.advance(totals, _load_word(fn, entry.plus(_ENTRY_TOTALS)), 1)
            with fn.loop(blocks) as block:
                at = fn.advance(own, block.index, block_bytes)
                sums = self._sums(fn, isa, entry, at, 0, STEPS, 1)
                self._widen(fn, isa, fn.advance(place, block.index, apart), sums, 16)

    def _sums(
        self, fn: Function, isa: Isa, x: Pointer, w: Pointer, first: Index, span: int, pixels: int
    ) -> list[Vec]:
        """A tile's 16-bit sums over `span` steps from `first`, pixel by pixel."""

        def word(base: Pointer, pixel: int) -> Vec:
            place = base.plus(pixel * self.record_bytes)
            return fn.load_splat(place, INT32, self.lanes, fixed=False)

        size, sums = self.lanes * DEPTH, dict[tuple[int, int], Vec]()
        x_type, w_type = (INT8, UINT8) if self.signed else (UINT8, INT8)
        for pixel in range(pixels * self.signed):
            start = word(fn.advance(x.plus(TERMS), first, DEPTH // min(SPANS)), pixel)
            sums |= {(pixel, vector): fn.bitcast(start, INT16) for vector in range(self.vectors)}
        x, w = fn.advance(x, first, DEPTH), fn.advance(w, first, self.total_bytes)
        for step in range(span):
            places = [w.plus(step * self.total_bytes + at * size) for at in range(self.vectors)]
            weights = [fn.load(place, w_type, size, fixed=False) for place in places]
            for pixel in range(pixels):
                d = fn.bitcast(word(x.plus(step * DEPTH), pixel), x_type)
                for vector, each in enumerate(weights):
                    term = self.step.halves(fn, *((each, d) if self.signed else (d, each)))
                    if (pixel, vector) in sums:
                        term = fn.binary("add", sums[pixel, vector], term)
                    sums[pixel, vector] = isa.pinned(fn, term)
        return list(sums.values())

    def _widen(
        self, fn: Function, isa: Isa, totals: Pointer, sums: Sequence[Vec], factor: int
    ) -> None:
        for index, each in enumerate(sums):
            place = totals.plus(index * self.lanes * INT32.itemsize)
            total = fn.load(place, INT32, self.lanes, fixed=False)
            fn.store(place, isa.dot_pair(fn, total, each, like(each, factor)))


def _over_span(fn: Function, halves: Vec, span: int, add: Callable[[Vec, Vec], Vec]) -> Vec:
    """Give each half the sum of the like halves in its span of words."""
    for bit in range(span.bit_length() - 1):
        others = fn.shuffle(fn.bitcast(halves, INT32), [at ^ (1 << bit) for at in range(STEPS)])
        halves = add(halves, fn.bitcast(others, halves.dtype))
    return halves


def _load_word(fn: Function, place: Pointer) -> Index:
    return fn.as_index(fn.load_element(place, INT32, fixed=False))


def _store_word(fn: Function, place: Pointer, value: Index) -> None:
    fn.do(f"store i32 {fn.as_word(value)}, ptr {fn.address(place)}")

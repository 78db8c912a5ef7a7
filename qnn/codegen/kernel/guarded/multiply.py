"""The inner loops, as routines that all of a model's guarded products share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from qnn.codegen.emit.routine import Argument, call_routine
from qnn.codegen.kernel.guarded import sparse
from qnn.codegen.kernel.guarded.strip import (
    ENTRY_BYTES,
    ENTRY_TOTALS,
    ENTRY_WEIGHTS,
    VERDICT_BYTES,
    WIDE_BYTES,
    WIDENED,
    Strip,
    even_and_odd,
    load_word,
)
from qnn.codegen.kernel.guarded.weights import DEPTH, SPANS, STEPS, TERMS
from qnn.codegen.llvm.text import Function, Index, Pointer, Vec, like
from qnn.codegen.program import ALIGNMENT
from qnn.codegen.target import Isa
from qnn.dtypes import INT8, INT16, INT32, UINT8

_PREFETCH_DISTANCE = 4096


def multiply(
    strip: Strip,
    spans: tuple[int, ...],
    listed_blocks: int,
    fn: Function,
    isa: Isa,
    **arguments: Argument,
) -> None:
    """Leave in `totals` the products of all records, and of the list, with one panel.

    `spans` are all that the guard may choose. `starts` holds, for each block, a tile of totals
    to begin with, and `room` is for one block's weights in 16 bits. `listed_blocks` is the number
    of blocks if the steps of a group may be listed, and else 0.
    """
    name = _name(strip, "multiply", *spans, "listing", listed_blocks)
    call_routine(fn, isa, name, _multiply, (strip, spans, listed_blocks), arguments)


def _name(strip: Strip, *words: object) -> str:
    return ".".join(map(str, (*words, f"{strip.pixels}x{strip.vectors}", strip.kind)))


def _multiply(
    owner: tuple[Strip, tuple[int, ...], int],
    fn: Function,
    isa: Isa,
    *,
    records: Pointer,
    wide: Pointer,
    verdicts: Pointer,
    record_count: Index,
    count: Index,
    capacity: Index,
    w: Pointer,
    blocks: Index,
    starts: Pointer,
    totals: Pointer,
    room: Pointer,
    entries: Pointer,
    listed: Index,
) -> None:
    """`records` and `totals` have room for `capacity` pixels, in each record and block."""
    strip, spans, listed_blocks = owner
    apart = fn.times(capacity, strip.total_bytes)
    with fn.loop(record_count) as record:
        verdict = fn.advance(verdicts, record.index, VERDICT_BYTES)
        chosen, pixel = load_word(fn, verdict), fn.times(record.index, capacity)
        common: dict[str, Argument] = {
            "w": fn.advance(w, fn.times(record.index, blocks), strip.block_bytes),
            "count": count,
            "trips": load_word(fn, verdict.plus(4)),
            "blocks": blocks,
            "totals": totals,
            "apart": apart,
            "starts": starts,
            "record": record.index,
        }
        for span in spans:
            with fn.when(fn.compare_indices("eq", chosen, span)):
                own = {"x": fn.advance(records, pixel, strip.record_bytes), **common}
                call_routine(fn, isa, _name(strip, "span", span), _spans, (strip, span), own)
        with fn.when(fn.compare_indices("eq", chosen, WIDENED)):
            own = {"x": fn.advance(wide, pixel, WIDE_BYTES), **common, "room": room}
            call_routine(fn, isa, _name(strip, "widened"), _widened, strip, own)
        if listed_blocks:
            with fn.when(fn.compare_indices("eq", chosen, sparse.LISTED)):
                with fn.when(fn.compare_indices("eq", record.index, 0)):
                    _begin(strip, fn, starts, totals, blocks, apart, count)
                own = {key: common[key] for key in ("trips", "w", "totals", "apart")}
                chunks = fn.advance(wide, pixel, WIDE_BYTES)
                sparse.multiply_listed(strip, listed_blocks, fn, isa, chunks=chunks, **own)
    with fn.loop_if_any(listed, (), 0) as loop:
        entry = fn.advance(entries, loop.index, ENTRY_BYTES)
        filters = fn.advance(w, load_word(fn, entry.plus(ENTRY_WEIGHTS)), 1)
        place = fn.advance(totals, load_word(fn, entry.plus(ENTRY_TOTALS)), 1)
        with fn.loop(blocks) as block:
            at = fn.advance(filters, block.index, strip.block_bytes)
            target = fn.advance(place, block.index, apart)
            _add(fn, isa, target, target, _sums(strip, fn, isa, entry, at, 0, STEPS, 1), 16)


def _begin(
    strip: Strip,
    fn: Function,
    starts: Pointer,
    totals: Pointer,
    blocks: Index,
    apart: Index,
    count: Index,
) -> None:
    with fn.loop(blocks) as block, fn.loop(count) as pixel:
        source = fn.advance(starts, block.index, strip.tile_bytes)
        row = fn.advance(fn.advance(totals, block.index, apart), pixel.index, strip.total_bytes)
        fn.store(row, fn.load(source, INT32, strip.vectors * strip.lanes, fixed=False))


def _spans(
    owner: tuple[Strip, int],
    fn: Function,
    isa: Isa,
    *,
    x: Pointer,
    w: Pointer,
    count: Index,
    trips: Index,
    blocks: Index,
    totals: Pointer,
    apart: Index,
    starts: Pointer,
    record: Index,
) -> None:
    strip, span = owner
    parts = trips if span <= STEPS // 2 else 1
    with _each_block(strip, fn, blocks, w) as (block, own), fn.loop(parts) as part:
        first = fn.times(part.index, span)
        target, begun = fn.advance(totals, block, apart), fn.add(record, first)
        for pixels, at, source, result in _tiles(strip, fn, count, target, starts, block, begun):
            terms = fn.advance(x, at, strip.record_bytes)
            _add(fn, isa, source, result, _sums(strip, fn, isa, terms, own, first, span, pixels), 1)


def _widened(
    strip: Strip,
    fn: Function,
    isa: Isa,
    *,
    x: Pointer,
    w: Pointer,
    count: Index,
    trips: Index,
    blocks: Index,
    totals: Pointer,
    apart: Index,
    starts: Pointer,
    record: Index,
    room: Pointer,
) -> None:
    size, vectors = strip.lanes * DEPTH, strip.vectors
    with _each_block(strip, fn, blocks, w) as (block, own):
        with fn.loop(fn.times(trips, vectors)) as loop:
            given = fn.load(
                fn.advance(own, loop.index, size), UINT8 if strip.signed else INT8, size
            )
            for half, each in enumerate(even_and_odd(fn, given)):
                place = fn.advance(room, loop.index, 2 * size).plus(half * size)
                fn.store(place, fn.binary("sub", each, 128) if strip.signed else each)
        target = fn.advance(totals, block, apart)
        for pixels, at, source, result in _tiles(strip, fn, count, target, starts, block, record):
            places = range(0, pixels * strip.total_bytes, size)
            sums = [fn.load(source.plus(each), INT32, strip.lanes, fixed=False) for each in places]
            with fn.loop(trips, sums) as step:
                terms = fn.advance(fn.advance(x, at, WIDE_BYTES), step.index, DEPTH)
                filters = fn.advance(room, step.index, 2 * strip.total_bytes)
                for half in (0, 1):
                    rows = (filters.plus((2 * each + half) * size) for each in range(vectors))
                    weights = [fn.load(row, INT16, 2 * strip.lanes, fixed=False) for row in rows]
                    for pixel in range(pixels):
                        place = terms.plus(pixel * WIDE_BYTES + half * TERMS)
                        d = fn.bitcast(fn.load_splat(place, INT32, strip.lanes, fixed=False), INT16)
                        for index, each in enumerate(weights, pixel * vectors):
                            total = isa.dot_pair(fn, step.values[index], d, each)
                            step.values[index] = isa.pinned(fn, total)
            for offset, total in zip(places, step.values, strict=True):
                fn.store(result.plus(offset), total)


@contextmanager
def _each_block(
    strip: Strip, fn: Function, blocks: Index, w: Pointer
) -> Iterator[tuple[Index, Pointer]]:
    with fn.loop(blocks) as block:
        own = fn.advance(w, block.index, strip.block_bytes)
        for line in range(0, strip.block_bytes, ALIGNMENT):
            fn.prefetch(own.plus(_PREFETCH_DISTANCE + line))
        yield block.index, own


def _tiles(
    strip: Strip,
    fn: Function,
    count: Index,
    totals: Pointer,
    starts: Pointer,
    block: Index,
    begun: Index,
) -> Iterator[tuple[int, Index, Pointer, Pointer]]:
    """Within a loop, each size of tile, its first pixel, and its totals before and afterwards.

    Unless the sums have `begun`, every tile takes the same totals from `starts`.
    """
    moves = fn.at_most(begun, 1)
    choices = (fn.address(totals), fn.address(fn.advance(starts, block, strip.tile_bytes)))
    test = fn.compare_indices("ne", begun, 0)
    source = Pointer(fn.pure(f"select i1 {test}, ptr {choices[0]}, ptr {choices[1]}"))
    stride = fn.times(moves, strip.total_bytes)
    tiles = fn.as_index(fn.pure(f"udiv i32 {fn.as_word(count)}, {strip.pixels}"))
    rest = fn.times(tiles, strip.pixels)
    for pixels, start, stop in (strip.pixels, 0, tiles), (1, rest, count):
        with fn.loop_if_any(stop, (), start) as tile:
            at = fn.times(tile.index, pixels)
            yield (
                pixels,
                at,
                fn.advance(source, at, stride),
                fn.advance(totals, at, strip.total_bytes),
            )


def _sums(
    strip: Strip,
    fn: Function,
    isa: Isa,
    x: Pointer,
    w: Pointer,
    first: Index,
    span: int,
    pixels: int,
) -> list[Vec]:
    """A tile's 16-bit sums over `span` steps from `first`, pixel by pixel."""

    def word(base: Pointer, pixel: int) -> Vec:
        place = base.plus(pixel * strip.record_bytes)
        return fn.load_splat(place, INT32, strip.lanes, fixed=False)

    size, sums = strip.lanes * DEPTH, dict[tuple[int, int], Vec]()
    x_type, w_type = (INT8, UINT8) if strip.signed else (UINT8, INT8)
    starts = fn.advance(x.plus(TERMS), first, DEPTH // min(SPANS))
    x, w = fn.advance(x, first, DEPTH), fn.advance(w, first, strip.total_bytes)
    for step in range(span):
        places = [w.plus(step * strip.total_bytes + at * size) for at in range(strip.vectors)]
        weights = [fn.load(place, w_type, size, fixed=False) for place in places]
        for pixel in range(pixels):
            d = fn.bitcast(word(x.plus(step * DEPTH), pixel), x_type)
            start = fn.bitcast(word(starts, pixel), INT16) if strip.signed and not step else None
            for vector, each in enumerate(weights):
                term = strip.step.halves(fn, *((each, d) if strip.signed else (d, each)))
                if before := sums.get((pixel, vector), start):
                    term = fn.binary("add", before, term)
                sums[pixel, vector] = isa.pinned(fn, term)
    return list(sums.values())


def _add(
    fn: Function, isa: Isa, source: Pointer, result: Pointer, sums: Sequence[Vec], factor: int
) -> None:
    for index, each in enumerate(sums):
        apart = index * isa.lanes * INT32.itemsize
        total = fn.load(source.plus(apart), INT32, isa.lanes, fixed=False)
        fn.store(result.plus(apart), isa.dot_pair(fn, total, each, like(each, factor)))

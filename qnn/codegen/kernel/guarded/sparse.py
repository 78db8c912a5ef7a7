"""Skips the steps whose four activations are all zero, as most are deep in a network of ReLUs.

For a *group* of records, each pixel's other steps are listed, and filled up to whole *chunks*. A
chunk is summed in 16 bits like a record, but each of its steps says where its weights are. That
is exact if the activations of each half add up to 256 at most, and any other chunk is halved.
"""

from __future__ import annotations

import functools

from qnn.codegen.emit.routine import Argument, call_routine
from qnn.codegen.kernel.guarded.strip import VERDICT_BYTES, Strip, store_word
from qnn.codegen.kernel.guarded.weights import DEPTH, STEPS, TERMS
from qnn.codegen.llvm.text import Function, Index, Pointer, Vec, like, splat
from qnn.codegen.program import ALIGNMENT
from qnn.codegen.target import Isa
from qnn.dtypes import INT8, INT16, INT32, INT64, UINT8, UINT16

#: The records in a group, whose weights for one panel stay in the first-level cache.
GROUP = 8
#: The verdicts on a group's first record, with the number of chunks, and on its others.
LISTED, SKIPPED = 16, 17
#: A step is its activations, then in 16 bits each the offsets of its weights and of its totals.
_STEP_BYTES, _WEIGHTS, _TOTALS = 8, 4, 6
_CHUNK_BYTES = STEPS * _STEP_BYTES
#: One in this many pixels is counted first.
_SAMPLED = 5
#: A list is given up past this many chunks a pixel. By then it may have taken a little more room.
_MOST_CHUNKS, SPARE_BYTES = 7, (GROUP + 1) * _CHUNK_BYTES
_MOST_SUM = 256
#: The share of steps at which chunks are as fast as records, and the filters that listing costs.
_BREAK_EVEN, _LISTING = 0.86, 40


def most_steps(filters: int) -> int:
    """How many of a group's steps a pixel may need, for a list to pay."""
    return int(GROUP * STEPS * (_BREAK_EVEN - _LISTING / filters))


def list_steps(strip: Strip, blocks: int, fn: Function, isa: Isa, **arguments: Argument) -> None:
    """Store the verdicts on a group. The first is not LISTED if a list does not pay."""
    name = f"list.{blocks}x{strip.total_bytes}"
    call_routine(fn, isa, name, _list, (strip, blocks), arguments)


def multiply_listed(
    strip: Strip, blocks: int, fn: Function, isa: Isa, **arguments: Argument
) -> None:
    name = f"listed.{blocks}x{strip.total_bytes}"
    call_routine(fn, isa, name, _multiply, (strip, blocks), arguments)


def _list(
    owner: tuple[Strip, int],
    fn: Function,
    isa: Isa,
    *,
    x: Pointer,
    offsets: Pointer,
    count: Index,
    allowed: Index,
    chunks: Pointer,
    verdicts: Pointer,
) -> None:
    """`chunks` has room for GROUP a pixel, and SPARE_BYTES more."""
    strip, blocks = owner

    def terms(pixel: Index) -> Pointer:
        return fn.advance(x, fn.load_scalar(fn.advance(offsets, pixel, 8), fn.index_type, False), 1)

    store_word(fn, verdicts, SKIPPED)
    samples = fn.as_index(
        fn.pure(f"udiv i32 {fn.as_word(fn.add(count, _SAMPLED - 1))}, {_SAMPLED}")
    )
    with fn.loop(samples, [splat(0, INT32, STEPS)]) as loop:
        row = terms(fn.times(loop.index, _SAMPLED))
        for record in range(GROUP):
            words = fn.bitcast(fn.load(row.plus(record * TERMS), UINT8, TERMS, False), INT32)
            needed = fn.convert("zext", fn.compare("ne", words, 0), INT32)
            loop.values = [fn.binary("add", loop.values[0], needed)]
    counted = fn.extract(fn.fold(loop.values[0], functools.partial(fn.binary, "add")), 0)
    most = fn.times(count, _MOST_CHUNKS * STEPS)
    with fn.exits() as leave:
        leave(fn.compare_indices("ugt", fn.as_index(counted), fn.times(samples, allowed)))
        with fn.loop(count, [_number(fn, 0)]) as pixel:
            row, totals = terms(pixel.index), fn.times(pixel.index, strip.total_bytes << 16)
            with fn.loop(GROUP, pixel.values) as record_loop:
                weights = fn.times(record_loop.index, blocks * strip.block_bytes)
                source, length = fn.advance(row, record_loop.index, TERMS), record_loop.values[0]
                for step in range(STEPS):
                    word = fn.bitcast(
                        fn.load(source.plus(step * DEPTH), UINT8, DEPTH, False), INT32
                    )
                    place = fn.advance(chunks, fn.extract(length, 0), _STEP_BYTES)
                    fn.store(place, word)
                    where = fn.add(fn.add(totals, weights), step * strip.total_bytes)
                    store_word(fn, place.plus(_WEIGHTS), where)
                    is_needed = fn.convert("zext", fn.compare("ne", word, 0), length.dtype)
                    length = fn.binary("add", length, is_needed)
                record_loop.values = [length]
            fn.store(fn.advance(chunks, fn.extract(length, 0), _STEP_BYTES), splat(0, INT64, STEPS))
            pixel.values = [fn.binary("and", fn.binary("add", length, STEPS - 1), -STEPS)]
            leave(fn.compare_indices("ugt", listed := fn.extract(pixel.values[0], 0), most))
        with fn.loop_if_any(listed, [_number(fn, 0), *pixel.values], 0) as check:
            at, end = _halve_if_large(strip, fn, chunks, *check.values)
            leave(fn.compare_indices("ugt", fn.extract(end, 0), most))
            check.values = [at, end]
            check.done = fn.compare_indices("eq", fn.extract(at, 0), fn.extract(end, 0))
        store_word(fn, verdicts, LISTED)
        store_word(fn, verdicts.plus(4), fn.extract(fn.binary("udiv", check.values[1], STEPS), 0))
        for record in range(1, GROUP):
            store_word(fn, verdicts.plus(record * VERDICT_BYTES), SKIPPED)


def _number(fn: Function, value: int) -> Vec:
    return splat(value, fn.index_dtype, 1)


def _halve_if_large(
    strip: Strip, fn: Function, chunks: Pointer, at: Vec, end: Vec
) -> tuple[Vec, Vec]:
    """Move past the chunk `at` a step, or else move half of its activations to the list's end."""
    place, last = (fn.advance(chunks, fn.extract(each, 0), _STEP_BYTES) for each in (at, end))
    given = [fn.load(place.plus(first), UINT8, TERMS, False) for first in (0, TERMS)]
    ones = fn.bitcast(splat(0x01010101, INT64, TERMS // 8), INT8)
    sums = [fn.bitcast(strip.step.halves(fn, each, ones), INT64) for each in given]
    add = functools.partial(fn.binary, "add")
    halves = fn.shuffle(fn.bitcast(fn.fold(add(*sums), add), INT16), (0, 1))
    is_large = fn.call_scalar(
        "i1", "llvm.vector.reduce.or.v2i1", fn.compare("sgt", halves, _MOST_SUM)
    )

    def halve() -> Vec:
        for first, each in zip((0, TERMS), given, strict=True):
            steps = fn.bitcast(each, INT64)
            half = fn.binary("and", fn.binary("lshr", steps, 1), 0x7F7F7F7F)
            fn.store(place.plus(first), fn.binary("sub", steps, half))
            fn.store(last.plus(first), fn.binary("or", fn.binary("and", steps, -(2**32)), half))
        return like(at, STEPS)

    added = fn.either(is_large, halve, lambda: like(at, 0))
    return fn.binary("sub", add(at, like(at, STEPS)), added), add(end, added)


def _multiply(
    owner: tuple[Strip, int],
    fn: Function,
    isa: Isa,
    *,
    chunks: Pointer,
    trips: Index,
    w: Pointer,
    totals: Pointer,
    apart: Index,
) -> None:
    strip, blocks = owner
    size, group_bytes = strip.lanes * DEPTH, GROUP * blocks * strip.block_bytes
    vectors = [(block, at * size) for block in range(blocks) for at in range(strip.vectors)]

    def offset(place: Pointer) -> Index:
        return fn.emit(f"zext i16 {fn.load_element(place, UINT16, False)} to {fn.index_type}")

    with fn.loop_if_any(trips, (), 0) as loop:
        chunk, sums = fn.advance(chunks, loop.index, _CHUNK_BYTES), list[Vec]()
        ahead = fn.advance(w, fn.at_most(fn.times(loop.index, 2 * ALIGNMENT), group_bytes), 1)
        for line in (0, ALIGNMENT):
            fn.prefetch(ahead.plus(group_bytes + line))
        for step in (chunk.plus(index * _STEP_BYTES) for index in range(STEPS)):
            x = fn.bitcast(fn.load_splat(step, INT32, strip.lanes, False), UINT8)
            row, before, sums = fn.advance(w, offset(step.plus(_WEIGHTS)), 1), sums, []
            for index, (block, at) in enumerate(vectors):
                weights = fn.load(row.plus(block * strip.block_bytes + at), INT8, size, False)
                term = strip.step.halves(fn, x, weights)
                sums.append(
                    isa.pinned(fn, fn.binary("add", before[index], term) if before else term)
                )
        own = fn.advance(totals, offset(chunk.plus(_TOTALS)), 1)
        for (block, at), each in zip(vectors, sums, strict=True):
            place = fn.advance(own, block, apart).plus(at)
            total = fn.load(place, INT32, strip.lanes, False)
            fn.store(place, isa.dot_pair(fn, total, each, like(each, 1)))

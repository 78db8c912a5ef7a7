"""The guard, as a routine that all of a model's guarded products share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from qnn.codegen.emit.routine import Argument, call_routine
from qnn.codegen.kernel.guarded.strip import (
    ENTRY_BYTES,
    ENTRY_TOTALS,
    ENTRY_WEIGHTS,
    TOLERATED,
    WIDE_BYTES,
    WIDENED,
    Strip,
    even_and_odd,
    load_word,
    store_word,
)
from qnn.codegen.kernel.guarded.weights import SPANS, STEPS, TERMS
from qnn.codegen.llvm.text import Function, Index, Pointer, Vec, like, splat
from qnn.codegen.target import Isa
from qnn.dtypes import INT8, INT16, INT32, UINT8, UINT16


def guard(strip: Strip, fn: Function, isa: Isa, **arguments: Argument) -> None:
    """Copy one record of `count` pixels to `records` or to `wide`, and store the verdict."""
    call_routine(fn, isa, f"guard.{strip.total_bytes}.{strip.kind}", _guard, strip, arguments)


def _guard(
    strip: Strip,
    fn: Function,
    isa: Isa,
    *,
    x: Pointer,
    offsets: Pointer,
    count: Index,
    steps: Index,
    centers: Pointer,
    center_stride: Index,
    limits: Pointer,
    records: Pointer,
    wide: Pointer,
    verdict: Pointer,
    failed: Pointer,
    entries: Pointer,
    listed: Pointer,
    weights_at: Index,
) -> None:
    """`failed` is room for `count` words, and `listed` holds the number of `entries`."""
    risky = fn.load(limits.plus(len(SPANS) * TERMS), UINT16, TERMS // 2)
    mask = fn.load(limits.plus((len(SPANS) + 1) * TERMS), UINT8, TERMS)

    def parts(pixel: Index) -> list[Vec]:
        """How far x is above the centre, and how far below."""
        offset = fn.load_scalar(fn.advance(offsets, pixel, 8), fn.index_type, fixed=False)
        given = fn.load(fn.advance(x, offset, 1), UINT8, TERMS, fixed=False)
        found = [given]
        if strip.signed:
            place = fn.advance(centers, fn.pure(f"mul {fn.index_type} {pixel}, {center_stride}"), 1)
            center = fn.load_splat(place, UINT8, TERMS, fixed=False)
            found = [fn.intrinsic("usub.sat", *side) for side in ((given, center), (center, given))]
        return [fn.binary("and", each, mask) for each in found]

    def split(failures: Index, span: int) -> None:
        before = load_word(fn, listed)
        # Apart from the test, since a store whose address waits for one holds later loads up.
        none = [splat(0, fn.index_dtype, 1)]
        with fn.when(fn.compare_indices("ne", failures, 0)), fn.loop(count, none) as loop:
            fails, (so_far,) = load_word(fn, fn.advance(failed, loop.index, 4)), loop.values
            store_word(fn, fn.advance(failed, fn.extract(so_far, 0), 4), loop.index)
            loop.values = [fn.binary("add", so_far, fn.spread_index(fails, fn.index_dtype, 1))]
        with fn.loop_if_any(failures, (), 0) as loop:
            pixel = load_word(fn, fn.advance(failed, loop.index, 4))
            entry, sides = (
                fn.advance(entries, fn.add(before, loop.index), ENTRY_BYTES),
                parts(pixel),
            )
            low = [fn.binary("and", each, 15) for each in sides]
            _store(strip, fn, fn.advance(records, pixel, strip.record_bytes), low, span)
            _store(strip, fn, entry, [fn.binary("lshr", each, 4) for each in sides], STEPS)
            store_word(fn, entry.plus(ENTRY_WEIGHTS), weights_at)
            store_word(fn, entry.plus(ENTRY_TOTALS), fn.times(pixel, strip.total_bytes))
        store_word(fn, listed, fn.add(before, failures))

    def decide(span: Index, trips: Index) -> None:
        store_word(fn, verdict, span)
        store_word(fn, verdict.plus(4), trips)

    def quotient(a: Index, b: int) -> Index:
        return fn.as_index(fn.pure(f"udiv i32 {fn.as_word(a)}, {b}"))

    with fn.exits() as leave:
        for level, span in enumerate(strip.spans):
            limit = fn.load(limits.plus(level * TERMS), UINT16, TERMS // 2)
            most = quotient(count, TOLERATED[span])
            with fn.loop(count, [splat(0, fn.index_dtype, 1)]) as loop:
                sides, (so_far,) = parts(loop.index), loop.values
                _store(strip, fn, fn.advance(records, loop.index, strip.record_bytes), sides, span)
                over = _fails(strip, fn, sides, limit, risky, span)
                fails = fn.emit(f"zext i1 {over} to {fn.index_type}")
                store_word(fn, fn.advance(failed, loop.index, 4), fails)
                loop.values = [fn.binary("add", so_far, fn.spread(fails, fn.index_dtype, 1))]
                failures = fn.extract(loop.values[0], 0)
                too_many = fn.compare_indices("ugt", failures, most)
                is_last = fn.compare_indices("eq", fn.add(loop.index, 1), count)
                loop.done = fn.pure(f"or i1 {too_many}, {is_last}")
            with fn.when(suits := fn.compare_indices("ule", failures, most)):
                split(failures, span)
                decide(fn.at_most(steps, span), quotient(fn.add(steps, span - 1), span))
            leave(suits)
        with fn.loop(count) as loop:
            place = fn.advance(wide, loop.index, WIDE_BYTES)
            widened = [even_and_odd(fn, each) for each in parts(loop.index)]
            for half, each in enumerate(zip(*widened, strict=True)):
                fn.store(place.plus(half * TERMS), _difference(fn, each))
        decide(WIDENED, steps)


def _difference(fn: Function, sides: Sequence[Vec]) -> Vec:
    return functools.reduce(functools.partial(fn.binary, "sub"), sides)


def _fails(
    strip: Strip, fn: Function, sides: Sequence[Vec], limit: Vec, risky: Vec, span: int
) -> str:
    size, excesses = functools.reduce(functools.partial(fn.binary, "or"), sides), []
    if span > 1:
        half = fn.binary("lshr", fn.binary("add", fn.resize(size, UINT16), 1), 1)
        # Rounded up, but for 255, which the limits allow for.
        half = fn.resize(fn.minimum(fn.resize(half, UINT8), like(size, 127)), INT8)
        squares = fn.resize(strip.step.halves(fn, size, half), UINT16)
        norms = _over_span(fn, squares, span, functools.partial(fn.intrinsic, "uadd.sat"))
        excesses.append(fn.intrinsic("usub.sat", norms, limit))
    if strip.signed or span != STEPS:
        pairs = fn.resize(strip.step.halves(fn, size, splat(1, INT8, TERMS)), UINT16)
        excesses.append(fn.binary("and", pairs, risky))
    over = fn.compare("ne", functools.reduce(functools.partial(fn.binary, "or"), excesses), 0)
    return fn.call_scalar("i1", f"llvm.vector.reduce.or.v{over.lanes}i1", over)


def _store(strip: Strip, fn: Function, record: Pointer, sides: Sequence[Vec], span: int) -> None:
    d = _difference(fn, sides)
    fn.store(record, d)
    if strip.signed:
        bias = strip.step.halves(fn, splat(128, UINT8, TERMS), fn.resize(d, INT8))
        bias = _over_span(fn, bias, span, functools.partial(fn.binary, "add"))
        words = [0] if span == STEPS else range(0, STEPS, min(SPANS))
        starts = fn.shuffle(fn.bitcast(bias, INT32), words)
        starts = fn.bitcast(starts, INT16)
        fn.store(record.plus(TERMS), fn.binary("sub", like(starts, 0), starts))


def _over_span(fn: Function, halves: Vec, span: int, add: Callable[[Vec, Vec], Vec]) -> Vec:
    """Give each half the sum of the like halves in its span of words."""
    for bit in range(span.bit_length() - 1):
        others = fn.shuffle(fn.bitcast(halves, INT32), [at ^ (1 << bit) for at in range(STEPS)])
        halves = add(halves, fn.bitcast(others, halves.dtype))
    return halves

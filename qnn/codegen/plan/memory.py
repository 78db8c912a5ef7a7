"""Places buffers in the arena, so that those never live together share memory."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from qnn.codegen.open_sizes import area_name
from qnn.codegen.plan.call import Call
from qnn.codegen.plan.task import Control
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import Buffer, Space, aligned
from qnn.ir import Dim, Size, dims

#: A result may overlap a source that it replaces, if it starts at least so many bytes before it.
Leads = Mapping[tuple[Buffer, Buffer], int]
#: How many times, in all, a buffer is placed in search of a tighter arena.
_PLACINGS = 6000


class Places(NamedTuple):
    places: dict[Buffer, int]
    #: Of the arena.
    size: int


def _moments(steps: Sequence[Call | Control[Call]]) -> Iterator[Call | Sequence[Buffer]]:
    """Each call, and what a loop or branch uses before and after its blocks."""
    for step in steps:
        if isinstance(step, Call):
            yield step
            continue
        yield [*step.lasting, *([step.condition.buffer.root] if step.condition else [])]
        for block in step.blocks:
            yield from _moments(block)
        yield step.lasting


def lifetimes(
    steps: Sequence[Call | Control[Call]], first: Sequence[Buffer], last: Sequence[Buffer]
) -> dict[Buffer, range]:
    """The moments, counted in steps, at which each arena buffer holds something.

    Those of `first` and `last` do so before and after all steps.
    """
    spans: dict[Buffer, range] = {}
    moments: list[Call | Sequence[Buffer]] = [first, *_moments(steps), last]
    for now, used in enumerate(moments):
        for buffer in [each.root for each, _ in used.operands] if isinstance(used, Call) else used:
            if buffer.space is Space.ARENA:
                spans[buffer] = range(spans[buffer].start if buffer in spans else now, now + 1)
    return spans


def live_bytes(
    steps: Sequence[Call | Control[Call]], spans: dict[Buffer, range]
) -> dict[Call, Size]:
    """The size of the arena's buffers that hold something during each call."""
    changes: dict[int, set[Buffer]] = defaultdict(set)
    for buffer, span in spans.items():
        changes[span.start].add(buffer)
        changes[span.stop].add(buffer)
    sizes, live = {}, changes[0]
    for now, moment in enumerate(_moments(steps), 1):
        live ^= changes[now]
        if isinstance(moment, Call):
            sizes[moment] = _covered(live)
    return sizes


def _covered(buffers: set[Buffer]) -> Size:
    """Bytes that a result shares with its source count once."""
    known = [dims.static([x.place, x.size]) for x in buffers if isinstance(x.size, int)]
    total = end = 0
    for place, size in sorted(known):
        total, end = total + max(place + size - max(place, end), 0), max(end, place + size)
    return total + sum(x.size for x in buffers if not isinstance(x.size, int))


def _size(buffer: Buffer) -> int:
    return dims.static([buffer.size])[0]


def _lowest_gaps(order: Iterable[Buffer], spans: dict[Buffer, range], leads: Leads) -> Places:
    def clearance(lower: Buffer, upper: Buffer) -> int:
        return min(leads.get((lower, upper), sizes[lower]), sizes[lower])

    living: dict[int, list[Buffer]] = {}
    sizes = {buffer: _size(buffer) for buffer in order}
    places: dict[Buffer, int] = {}
    for buffer in sizes:
        others = {other for moment in spans[buffer] for other in living.get(moment, ())}
        place = 0
        for below, above in sorted(
            (places[x] - clearance(buffer, x), places[x] + clearance(x, buffer)) for x in others
        ):
            if place <= below:
                break
            place = max(place, aligned(above))
        for moment in spans[buffer]:
            living.setdefault(moment, []).append(buffer)
        places[buffer] = place
    return Places(places, max((aligned(places[x] + sizes[x]) for x in places), default=0))


def largest_first(spans: dict[Buffer, range]) -> Places:
    return _lowest_gaps(sorted(spans, key=lambda buffer: -_size(buffer)), spans, {})


def tightest_places(spans: dict[Buffer, range], leads: Leads, enough: int) -> Places:
    """Largest first, but while the arena is over `enough`, what ends highest moves up the order."""
    rank = {buffer: _size(buffer) for buffer in spans}
    for result, source in sorted(leads, key=lambda pair: spans[pair[0]].start):
        rank[result] = max(rank[result], rank[source])
    order = sorted(spans, key=lambda buffer: (-rank[buffer], -spans[buffer].start))
    best = latest = _lowest_gaps(order, spans, leads)
    generator = random.Random(0)
    for _ in range(_PLACINGS // max(len(order), 1)):
        if best.size <= enough:
            break
        highest = max(order, key=lambda buffer: latest.places[buffer] + _size(buffer))
        near = [x for x in order if _meet(spans[x], spans[highest])]
        moved = generator.choice([highest, generator.choice(near)])
        changed = [buffer for buffer in order if buffer is not moved]
        changed.insert(min(order.index(generator.choice(near)), len(changed)), moved)
        if (tried := _lowest_gaps(changed, spans, leads)).size <= latest.size:
            order, latest = changed, tried
            best = tried if tried.size < best.size else best
    return best


def _meet(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def share_areas(spans: dict[Buffer, range]) -> tuple[tuple[Size, ...], ...]:
    """Put buffers of open sizes into areas, largest first, and return the sizes in each area.

    An area holds one buffer at a time. Its place is one more open size, which the caller supplies.
    """
    moments: list[set[int]] = []
    sizes: list[dict[Size, None]] = []
    for buffer in sorted(spans, key=lambda buffer: -typical(buffer.size)):
        free = (at for at, taken in enumerate(moments) if taken.isdisjoint(spans[buffer]))
        if (area := next(free, len(moments))) == len(moments):
            moments.append(set())
            sizes.append({})
        moments[area].update(spans[buffer])
        sizes[area][buffer.size] = None
        buffer.place = Dim.named(area_name(area))
    return tuple(map(tuple, sizes))

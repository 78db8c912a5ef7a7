"""Places buffers in the arena, so that those never live together share memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from qnn.codegen.open_sizes import area_name
from qnn.codegen.plan.call import Call
from qnn.codegen.plan.task import Control
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import Buffer, Space, aligned
from qnn.ir import Dim, Size, dims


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


def lifetimes(steps: Sequence[Call | Control[Call]], always: Buffer) -> dict[Buffer, range]:
    """The moments, counted in steps, at which each arena buffer holds something."""
    spans: dict[Buffer, range] = {}
    moments: list[Call | Sequence[Buffer]] = [[always], *_moments(steps), [always]]
    for now, used in enumerate(moments):
        for buffer in [each.root for each, _ in used.operands] if isinstance(used, Call) else used:
            if buffer.space is Space.ARENA:
                spans[buffer] = range(spans[buffer].start if buffer in spans else now, now + 1)
    return spans


def live_bytes(
    steps: Sequence[Call | Control[Call]], spans: dict[Buffer, range]
) -> dict[Call, Size]:
    """The size of the arena's buffers that hold something during each call."""
    changes: dict[int, Size] = defaultdict(int)
    for buffer, span in spans.items():
        changes[span.start] += buffer.size
        changes[span.stop] -= buffer.size
    sizes, size = {}, changes[0]
    for now, moment in enumerate(_moments(steps), 1):
        size += changes[now]
        if isinstance(moment, Call):
            sizes[moment] = size
    return sizes


def place_buffers(spans: dict[Buffer, range]) -> int:
    """Set each buffer's place, largest first, in the lowest gap. Return the arena's size."""
    living: dict[int, list[range]] = {}
    total = 0
    for size, buffer in sorted(((dims.static([b.size])[0], b) for b in spans), key=lambda x: -x[0]):
        others = {(x.start, x.stop) for moment in spans[buffer] for x in living.get(moment, ())}
        place = 0
        for start, stop in sorted(others):
            if place + size <= start:
                break
            place = max(place, aligned(stop))
        for moment in spans[buffer]:
            living.setdefault(moment, []).append(range(place, place + size))
        buffer.place, total = place, max(total, aligned(place + size))
    return total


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

"""Chooses the chains that bring a model's arena under a limit at the least cost."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from qnn.codegen.plan import memory
from qnn.codegen.plan.bands.loop import Step
from qnn.codegen.plan.bands.segments import Segment, Segments
from qnn.codegen.plan.call import Call, KernelPlan
from qnn.codegen.plan.selection import Choose, candidates_for, select
from qnn.codegen.plan.task import Control, Task, flatten
from qnn.codegen.plan.views import OVERREAD, Buffer

#: Once the peak is at its least, the rest may shrink to these parts of it, to leave fewer gaps.
_SQUEEZES = (0.9, 0.75, 0.5)
#: Without a budget, a plan this much larger than the smallest is near enough to it.
_NEAR = 16 / 15


class Placed(NamedTuple):
    steps: list[Call | Control[Call]]
    lifetimes: dict[Buffer, range]
    arena: memory.Places


def fit(
    steps: Sequence[Step],
    kernels: Sequence[type[KernelPlan]],
    choose: Choose,
    first: Sequence[Buffer],
    last: Sequence[Buffer],
    limit: int | None,
) -> Placed:
    """The fastest plan within the limit or, if there is none, the smallest.

    The plans to choose from do not depend on the limit, so the size of the smallest can be met.
    Without a limit, the aim is an interpreter's arena, or else to come near the smallest.
    """

    def cycles_of(task: Task) -> float:
        return min(candidate.cost for candidate in candidates_for(task, kernels))

    segments = Segments(steps, first, last, cycles_of)

    @functools.cache
    def calls_of(segment: Segment) -> list[Call | Control[Call]]:
        return list(select(segments.steps(segment), kernels, choose))

    @functools.cache
    def placed(*route: Segment) -> Placed:
        calls = [call for segment in route for call in calls_of(segment)]
        spans = memory.lifetimes(calls, first, last)
        leads = {pair: n for x in route if x.chain for pair, n in x.chain.leads.items()}
        return Placed(calls, spans, memory.tightest_places(spans, leads, _peak(route)))

    def size(route: Sequence[Segment]) -> int:
        """A budget leaves scratch memory out, since it goes by the finished code."""
        plan = placed(*route)
        scratch = (call.plan.scratch_estimate for call in flatten(plan.steps) if limit is None)
        return plan.arena.size + max(scratch, default=0)

    def fastest(routes: Iterable[list[Segment]], most: float) -> Placed | None:
        return next((placed(*x) for x in routes if _peak(x) <= most and size(x) <= most), None)

    routes, again = itertools.tee(_routes(segments))
    most = segments.peak_without_borders() - OVERREAD if limit is None else limit
    if plan := fastest(routes, most):
        return plan
    tried, least = list(again), math.inf
    for route in sorted(tried, key=_peak):
        if _peak(route) < least:
            least = min(least, size(route))
    plan = fastest(tried, least * _NEAR if limit is None else least)
    return plan or placed(*min(tried, key=size))


def _peak(route: Sequence[Segment]) -> int:
    return max((segment.size for segment in route), default=0)


def _routes(segments: Segments) -> Iterator[list[Segment]]:
    """Ways to cover all steps with segments, from the fastest to the smallest.

    Overlaps save less than they promise where they follow each other, so one series trusts them
    and another allows for that.
    """
    yield segments.plain
    series = (
        _shrinking({each: each.size + wary * each.drift for each in segments.all}, segments.plain)
        for wary in (False, True)
    )
    yield from heapq.merge(*series, key=lambda route: sum(each.cycles for each in route))


def _shrinking(sizes: Mapping[Segment, int], route: list[Segment]) -> Iterator[list[Segment]]:
    count = len(route)
    least = [0.0] + [math.inf] * count
    for each, size in sizes.items():
        least[each.stop] = min(least[each.stop], max(least[each.start], size))
    floor = int(least[count])
    while (peak := max((sizes[each] for each in route), default=0)) > floor:
        limit = max(peak - 1 - peak // 100, floor)
        yield (route := _fastest(sizes, count, limit, limit))
    for part in _SQUEEZES:
        yield _fastest(sizes, count, floor, int(floor * part))


def _fastest(sizes: Mapping[Segment, int], count: int, limit: int, aim: int) -> list[Segment]:
    """Of the routes within `limit`, the fastest of those that exceed `aim` least."""
    costs: dict[int, tuple[int, float]] = {0: (0, 0.0)}
    last: dict[int, Segment] = {}
    for each, size in sizes.items():
        if size <= limit and each.start in costs:
            excess, cycles = costs[each.start]
            cost = (excess + max(size - aim, 0) ** 2, cycles + each.cycles)
            if each.stop not in costs or cost < costs[each.stop]:
                costs[each.stop], last[each.stop] = cost, each
    route = []
    while count:
        route.append(last[count])
        count = route[-1].start
    return route[::-1]

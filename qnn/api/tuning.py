"""Chooses among each kernel's candidates by timing them on this CPU.

They are timed within the whole model, where weights are as cold and activations as spread as they
will be. Trial n builds the model with every task's n-th contender, and runs it in turns with the
cost model's choice, since the CPU's speed drifts.
"""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np

from qnn.api.step_clock import StepClock, random_input
from qnn.codegen.jit.call import Binary
from qnn.codegen.plan.call import Call, Candidate
from qnn.codegen.plan.selection import Choose
from qnn.codegen.plan.task import Task
from qnn.dtypes import Array
from qnn.errors import InputError
from qnn.ir import Graph, Tensor, Value, dims
from qnn.ir.graph import all_nodes
from qnn.op import prim

_CONTENDERS = 6
#: A candidate whose estimate is this many times the best is not worth a trial.
_HOPELESS = 2
#: A contender must take less than this share of the estimate's choice, so that noise wins nothing.
_MARGIN = 0.97
_ROUNDS, _SECONDS = 7, 0.3
#: The sides of the patches that a made-up picture is mixed from.
_PATCHES = (2, 4, 8, 16)


class _Choices:
    """A `Choose` that takes the contender of a given rank for each task, in their order."""

    def __init__(self, rank_of: Callable[[int], int]) -> None:
        self._rank_of = rank_of
        #: How many contenders each task has.
        self.counts: list[int] = []
        #: The task that each call is for.
        self.owners: list[int] = []
        self._unbuilt = 0

    def __call__(self, task: Task, candidates: Sequence[Candidate]) -> Candidate:
        # The copies that a candidate asks for are chosen before it is built, and count as its own.
        is_copy = self._unbuilt > 0
        contenders, rank = _contenders(candidates), 0
        if not is_copy:
            rank = self._rank_of(len(self.counts))
            self.counts.append(len(contenders))
        chosen = contenders[rank if rank < len(contenders) else 0]
        self._unbuilt += 1

        def build() -> Sequence[Call]:
            calls = chosen.build()
            self.owners += [len(self.counts) - 1] * len(calls)
            self._unbuilt -= 1
            return calls

        return attrs.evolve(chosen, build=build)


def _contenders(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The cheapest tile of each algorithm, then the second of each, and so on."""
    ranked = sorted(candidates, key=lambda each: each.cost)
    if len(ranked) == 1:
        return ranked
    by_family: dict[object, list[Candidate]] = {}
    for each in ranked:
        if each is ranked[0] or each.cost <= _HOPELESS * ranked[0].cost:
            by_family.setdefault(each.build()[-1].plan.family, []).append(each)
    tiers = itertools.zip_longest(*by_family.values())
    return [each for tier in tiers for each in tier if each][:_CONTENDERS]


def _is_safe_to_try(graph: Graph) -> bool:
    """On made-up inputs, a loop might never end, and a C function might do anything."""
    ops = [node.op for node in all_nodes(graph)]
    endless = any(isinstance(op, prim.Scan) and op.length is None for op in ops)
    return not endless and not any(isinstance(op, prim.Call) for op in ops)


def tune(
    legal: Graph, sizes: Mapping[str, int], threads: int, compile_timed: Callable[[Choose], Binary]
) -> Choose | None:
    """The winners, for one more compile of this graph. None if it cannot run on made-up inputs."""
    if not _is_safe_to_try(legal):
        return None
    usual = _Choices(lambda _: 0)
    binary = compile_timed(usual)
    if binary.program.sizes and binary.program.sizes.complaint(sizes):
        return None
    random, value_of = np.random.default_rng(0), dims.Evaluation(sizes)
    shaped = (Tensor(tuple(map(value_of, x.shape)), x.type.element) for x in legal.inputs)
    arrays = [_smoothed(random_input(Value(each), random)) for each in shaped]
    baseline, counts = StepClock(binary, sizes, threads), np.array(usual.counts, int)
    ratios = [np.full(len(counts), _MARGIN)]
    try:
        for rank in range(1, counts.max(initial=0)):
            trial = _Choices(lambda _, rank=rank: rank)  # type: ignore[misc]
            clock = StepClock(compile_timed(trial), sizes, threads)
            before, after = _in_turns([(baseline, usual), (clock, trial)], arrays)
            ratios.append(np.where(rank < counts, (after + 1) / (before + 1), np.inf))
    except InputError:
        return None
    winners = np.argmin(ratios, 0).tolist()
    return _Choices(winners.__getitem__)


def _smoothed(noise: Array) -> Array:
    """A guarded product is slower on noise than on a picture, whose neighbours are alike."""
    if noise.ndim != 4:
        return noise

    def in_patches(side: int) -> Array:
        axes = (np.arange(size) // (side if size >= _PATCHES[-1] else 1) for size in noise.shape)
        return noise[np.ix_(*axes)]

    return np.asarray(np.mean([in_patches(side) for side in _PATCHES], 0), noise.dtype)


def _in_turns(builds: Sequence[tuple[StepClock, _Choices]], arrays: Sequence[Array]) -> list[Array]:
    """The ticks of each task in each build. The least leaves interruptions out."""
    samples: list[list[Array]] = [[] for _ in builds]
    start = time.perf_counter()
    while len(samples[0]) < _ROUNDS or time.perf_counter() < start + _SECONDS:
        for (clock, _), own in zip(builds, samples, strict=True):
            clock.run(arrays)  # which brings its weights back into the caches
            own.append(clock.run(arrays))
    return [
        np.bincount(choices.owners, np.min(own, 0), len(choices.counts))
        for (_, choices), own in zip(builds, samples, strict=True)
    ]

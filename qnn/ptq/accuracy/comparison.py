"""`qnn.ptq.compare`: where two graphs differ, and by how much."""

import math
from collections.abc import Iterable, Sequence

import attrs
import numpy as np
from numpy.typing import ArrayLike

from qnn.dtypes import FLOAT32, Array, int_range
from qnn.errors import InputError, QnnError
from qnn.ir import Graph, QType, Shape, Value, dims, retype
from qnn.ir.graph import require_graph
from qnn.ptq import engines
from qnn.ptq.accuracy.causes import Cause, find_causes
from qnn.ptq.accuracy.pairing import Pair, pair_outputs, pair_tensors
from qnn.ptq.batches import Batch, calls
from qnn.ptq.profiler.histogram import Histogram

#: Where both graphs hold the same number beyond this, it is a mask and would drown the signal.
_MASKED = 1e8
#: Equalization only widens channels, so a fit far under 1 is of noise.
_LEAST_GAIN = 0.5


@attrs.frozen
class Difference:
    """How one tensor of the second graph differs from that of the first."""

    name: str
    kind: str
    qtype: QType | None
    #: Signal-to-noise ratio in dB, infinite where the two are equal.
    snr: float
    #: The dB lost since the noisiest tensor that this one was computed from, if that had noise.
    drop: float | None
    #: The share of the first graph's values that lie over a step outside the range of `qtype`.
    clipped: float
    #: The share of values that differ at all.
    differing: float
    max_error: float
    cosine: float
    #: Of the first graph's values.
    histogram: Histogram = attrs.field(repr=False)

    @property
    def relative_error(self) -> float:
        """The RMS of the difference over that of the tensor, which `max_error=` bounds."""
        return float(10 ** (-self.snr / 20))


@attrs.frozen
class Comparison:
    samples: int
    #: In execution order, the outputs included.
    tensors: tuple[Difference, ...] = attrs.field(repr=False)
    outputs: tuple[Difference, ...]
    #: The share of samples with the same top-1 class, if the first output holds class scores.
    agreement: float | None
    #: The top-1 accuracy of each graph, given labels.
    accuracy: tuple[float, float] | None
    #: The layers that add noise, from the worst down.
    causes: tuple[Cause, ...] = attrs.field(default=(), repr=False)

    @property
    def first_difference(self) -> str | None:
        """The name of the first layer whose results differ."""
        layers = (each for each in self.tensors if each.kind != "input" or each in self.outputs)
        return next((each.name for each in layers if each.differing), None)

    @property
    def ranking(self) -> list[Difference]:
        """The tensors from the noisiest to the cleanest."""
        return sorted(self.tensors, key=lambda each: (each.snr, -each.clipped))


def compare(
    first: Graph,
    second: Graph,
    batches: Iterable[Batch],
    labels: ArrayLike | None = None,
    *,
    progress: bool = True,
) -> Comparison:
    """Run two graphs on the same batches, and compare the tensors that have the same name.

    Either may be quantized. The batches are inputs of `first`; they are converted if `second`
    takes another type. `labels` has one class for each sample.
    """
    require_graph("first", first)
    require_graph("second", second)
    classes = _classes(labels)
    pairs, outputs = pair_tensors(first, second), pair_outputs(first, second)
    decided = first.defined_sizes
    tallies = {
        pair.first: _Tally(pair, any(decided & dims.names(size) for size in pair.first.shape))
        for pair in pairs
    }
    ours = _returning(first, [pair.first for pair in pairs])
    theirs = _returning(second, [pair.second for pair in pairs])
    run_first, run_second = engines.runner(ours, "native"), engines.runner(theirs, "native")
    scored = list(tallies).index(outputs[0].first)
    samples = 0
    answers: list[list[Array]] = []
    for call in calls(theirs if theirs.is_static else ours, batches, "comparing" * progress):
        try:
            a = run_first(call.arrays)
            b = run_second(list(map(_converted, call.arrays, first.inputs, second.inputs)))
        except QnnError as error:
            raise type(error)(f"batch {call.batch}: {error}") from None
        for tally, one, other in zip(tallies.values(), a, b, strict=True):
            tally.add(one, other)
        samples += call.samples
        scores = (_real(a[scored], outputs[0].first), _real(b[scored], outputs[0].second))
        if holds_scores(scores[0].shape) and scores[0].shape == scores[1].shape:
            if classes is not None and not answers:
                require_classes(classes, math.prod(scores[0].shape[1:]))
            answers.append(
                [each.reshape(len(each), -1)[: call.samples].argmax(1) for each in scores]
            )
    errors = _with_drops(first, {value: tally.result() for value, tally in tallies.items()})
    return Comparison(
        samples,
        tuple(errors.values()),
        tuple(errors[pair.first] for pair in outputs),
        *_top1(np.concatenate(answers, axis=1) if answers else None, classes),
        find_causes(
            first,
            {value: each.relative_error**2 for value, each in errors.items()},
            {value: each.clipped for value, each in errors.items()},
        ),
    )


def holds_scores(shape: Shape) -> bool:
    """Whether a tensor of this shape has one row of class scores for each sample."""
    return sum(size != 1 for size in shape[1:]) == 1 and 0 not in shape


def require_classes(labels: Array, count: int) -> None:
    """Refuse labels that a model with `count` classes can never answer."""
    if ((labels >= 0) & (labels < count)).all():
        return
    low, high = labels.min(), labels.max()
    if low < 0:
        cause = "a negative one may mark a sample without a class: leave those out"
    elif low > 0 and high == count:
        cause = "they seem to count from 1: subtract 1"
    elif high == count:
        cause = "they may count from 1, or have a background class that the model lacks"
    else:
        cause = "they may be another data set's, or ids rather than places in the model's output"
    raise InputError(
        f"the labels run from {low} to {high}, but the model's classes from 0 to {count - 1}; "
        f"{cause}"
    )


def _classes(labels: ArrayLike | None) -> Array | None:
    classes = None if labels is None else np.asarray(labels).ravel()
    if classes is not None and classes.dtype.kind not in "iu":
        raise InputError(f"the labels have the dtype {classes.dtype}; expected class numbers")
    return classes


def _top1(
    answers: Array | None, classes: Array | None
) -> tuple[float | None, tuple[float, float] | None]:
    if answers is None:
        if classes is not None:
            raise InputError("there are labels, but the first output is no row of class scores")
        return None, None
    agreement = float(np.mean(answers[0] == answers[1]))
    if classes is None:
        return agreement, None
    if len(classes) != answers.shape[1]:
        raise InputError(f"there are {len(classes)} labels for {answers.shape[1]} samples")
    ours, theirs = np.mean(answers == classes, axis=1).tolist()
    return agreement, (ours, theirs)


def _returning(graph: Graph, values: Sequence[Value]) -> Graph:
    states = [attrs.evolve(state, update=state.value) for state in graph.states]
    return Graph(
        graph.inputs,
        [retype(value, None) for value in values],
        states,
        definitions=graph.definitions,
    )


def _real(array: Array, value: Value) -> Array:
    return value.qtype.to_real(array).astype(FLOAT32) if value.qtype else array


def _converted(array: Array, given: Value, wanted: Value) -> Array:
    if given.qtype == wanted.qtype:
        return array
    return wanted.qtype.from_real(_real(array, given)) if wanted.qtype else _real(array, given)


@attrs.define
class _Tally:
    pair: Pair
    #: Whether data decides its size, which may then differ between the graphs.
    ragged: bool
    #: Sums of a * a, b * b, a * b and (a - b) ** 2, and counts: clipped, differing and all.
    sums: Array = attrs.Factory(lambda: np.zeros(7))
    max_error: float = 0.0
    histogram: Histogram = attrs.Factory(lambda: Histogram.of([]))
    #: By channel, for an equalized tensor: the count, and the sums of a, b, a * a and a * b.
    moments: Array | float = 0.0

    def add(self, one: Array, other: Array) -> None:
        if one.shape != other.shape and not (self.ragged and one.ndim == other.ndim):
            raise InputError(f"{self.pair.name!r} has the shapes {one.shape} and {other.shape}")
        a, b = engines.of_one_shape(_real(one, self.pair.first), _real(other, self.pair.second))
        gain, shift = self._fitted(a, b) if self.pair.equalized else (np.ones(()), np.zeros(()))
        a = a * gain + shift if self.pair.equalized else a
        self.histogram = self.histogram.merge(Histogram.of(a))
        clipped = 0
        if qtype := self.pair.second.qtype:
            step, zero = qtype.scales(a.ndim), qtype.zero_points(a.ndim)
            low, high = ((end - zero) * step for end in int_range(qtype.dtype))
            if self.pair.shielded:
                a = np.clip(a, low, high)
            else:
                clipped = int(np.count_nonzero((a < low - step) | (a > high + step)))
        if self.pair.equalized:
            a, b = (a - shift) / gain, (b - shift) / gain
        a, b = a.astype(float).ravel(), b.astype(float).ravel()
        if not (ordinary := np.abs(a) < _MASKED).all():
            same = ~ordinary & ((a == b) | (np.isnan(a) & np.isnan(b)))
            a, b = np.where(same, 0, a), np.where(same, 0, b)
        with np.errstate(all="ignore"):
            gap = a - b
            self.sums += (a @ a, b @ b, a @ b, gap @ gap, clipped, np.count_nonzero(gap), a.size)
        self.max_error = max(self.max_error, float(np.abs(gap).max(initial=0)))

    def _fitted(self, a: Array, b: Array) -> tuple[Array, Array]:
        """The gain and the shift by channel that best turn a into b, over all calls so far."""
        a, b = (np.nan_to_num(x, posinf=0, neginf=0).reshape(-1, x.shape[-1]) for x in (a, b))
        if self.pair.shielded and (qtype := self.pair.second.qtype):
            inside = (b > qtype.real_range[0]) & (b < qtype.real_range[1])
        else:
            inside = np.ones(a.shape, bool)
        terms = (np.ones_like(a), a, b, a * a, a * b)
        self.moments = self.moments + np.stack([x.sum(0, float, where=inside) for x in terms])
        count, mean_a, mean_b, square, product = self.moments / np.maximum(self.moments[0], 1)
        spread = square - mean_a**2
        gain = (product - mean_a * mean_b) / np.where(spread > 0, spread, np.inf)
        gain = np.where(np.abs(gain) > _LEAST_GAIN, gain, 1.0)
        return gain, (mean_b - gain * mean_a) * count

    def result(self) -> Difference:
        signal, energy, product, noise, clipped, differing, count = self.sums.tolist()
        measurable = 0 < signal < math.inf and 0 < noise < math.inf
        snr = 10 * math.log10(signal / noise) if measurable else -math.inf if noise else math.inf
        norms = math.sqrt(signal * energy)
        return Difference(
            self.pair.name,
            self.pair.kind,
            self.pair.qtype,
            snr,
            None,
            clipped / max(count, 1),
            differing / max(count, 1),
            self.max_error,
            product / norms if norms > 0 else float(not noise),
            self.histogram,
        )


def _with_drops(graph: Graph, errors: dict[Value, Difference]) -> dict[Value, Difference]:
    levels = {value: error.snr for value, error in errors.items()}
    for node in graph.nodes:
        before = min((levels.get(value, math.inf) for value in node.inputs), default=math.inf)
        for value in node.outputs:
            if value in errors and math.isfinite(drop := before - levels[value]):
                errors[value] = attrs.evolve(errors[value], drop=drop)
            levels.setdefault(value, before)
    return errors

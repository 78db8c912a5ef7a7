"""Rounds each layer's weights against its output error, from the inputs that it gets on data."""

from collections.abc import Iterable

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.ir import Graph, Node, dims
from qnn.op import nn
from qnn.ptq import engines
from qnn.ptq.batches import CallInputs
from qnn.ptq.feedback import DAMPING, Feedback, Grid
from qnn.ptq.source.naming import is_activation, tensor_keys

#: Of a layer's input, at most so many rows are taken from one sample, and so many for each weight
#: of a filter in all.
_ROWS_PER_SAMPLE, _ROWS_PER_TERM, _LEAST_ROWS = 256, 16, 2**15
#: What all the matrices may take. The widest layers past it are rounded to nearest.
_MOST_BYTES = 2**30


@attrs.define
class Hessian:
    """Sums of x.T @ x and of x, over the rows x that each group of filters multiplied."""

    products: Array
    sums: Array
    rows: int = 0

    def add(self, rows: Array) -> None:
        """`rows` is (group, row, term)."""
        rows = np.where(np.isfinite(rows), rows, 0)
        self.products += rows.swapaxes(1, 2) @ rows
        self.sums += rows.sum(1)
        self.rows += rows.shape[1]

    def round(
        self, w: Array, scale: Array, most: int, centered: bool = False, least: int | None = None
    ) -> Array:
        """The integers for w (filter, ...). With `centered`, a bias takes the mean error."""
        groups, terms = self.sums.shape
        weights = w.reshape(groups, -1, terms)
        scales = np.broadcast_to(scale, w.shape).reshape(weights.shape)
        # Few rows make correlations up.
        damping = DAMPING + 0.1 * terms / self.rows
        integers = []
        for products, sums, part, steps in zip(
            self.products, self.sums, weights, scales, strict=True
        ):
            matrix = products - centered * np.outer(sums, sums / self.rows)
            grid = Grid(steps, 0.0, -most if least is None else least, most)
            try:
                integers.append(Feedback(matrix, damping).round(part, grid))
            except np.linalg.LinAlgError:  # an input that is constant, to within rounding
                integers.append(grid.nearest(part).astype(np.int32))
        return np.stack(integers).reshape(w.shape)


def collect(graph: Graph, calls: Iterable[CallInputs]) -> dict[str, Hessian]:
    """Run a prepared graph, and return the Hessian of each dense layer and convolution by key."""
    keys, room, layers = tensor_keys(graph), _MOST_BYTES, {}
    for node in sorted(filter(_has_weights, graph.nodes), key=_terms):
        groups, terms = getattr(node.op, "groups", 1), _terms(node)
        if (room := room - 4 * groups * terms**2) >= 0:
            layers[node] = Hessian(np.zeros((groups, terms, terms), "f"), np.zeros((groups, terms)))
    taps = list(dict.fromkeys(node.inputs[0] for node in layers))
    watched = (
        Graph(graph.inputs, taps, graph.states, definitions=graph.definitions) if taps else None
    )
    run, random = watched and engines.stream(watched, "native"), np.random.default_rng(0)
    for call in calls:
        wanted = [
            n for n, h in layers.items() if h.rows < max(_ROWS_PER_TERM * _terms(n), _LEAST_ROWS)
        ]
        if run and wanted:
            arrays = dict(zip(taps, run(call.arrays), strict=True))
            for node in wanted:
                most = _ROWS_PER_SAMPLE * call.samples
                layers[node].add(_rows(node, arrays[node.inputs[0]], most, random))
    usable = (n for n, each in layers.items() if each.rows and np.isfinite(each.products).all())
    return {keys[node.outputs[0]]: layers[node] for node in usable}


def _has_weights(node: Node) -> bool:
    if not isinstance(node.op, nn.Conv2d | nn.Dense) or not is_activation(node.inputs[0]):
        return False
    return node.inputs[1].data is not None and node.inputs[1].data.size > 0 and _terms(node) > 1


def _terms(node: Node) -> int:
    return int(np.prod(dims.static(node.inputs[1].shape[1:])))


def _rows(node: Node, x: Array, most: int, random: np.random.Generator) -> Array:
    """Some of the rows that the layer multiplies, as (group, row, term)."""
    op = node.op
    if isinstance(op, nn.Conv2d):
        # Padding that follows an open size is left out: the rows are only a sample.
        top, left, bottom, right = (n if isinstance(n, int) and n > 0 else 0 for n in op.padding)
        x = np.pad(x, ((0, 0), (top, bottom), (left, right), (0, 0)))
        taps = dims.static(node.inputs[1].shape[1:3])
        spans = [(count - 1) * gap + 1 for count, gap in zip(taps, op.dilation, strict=True)]
        if x.shape[1] < spans[0] or x.shape[2] < spans[1]:
            return np.zeros((op.groups, 0, _terms(node)), x.dtype)
        windows = np.lib.stride_tricks.sliding_window_view(x, spans, (1, 2))
        windows = windows[
            :, :: op.strides[0], :: op.strides[1], :, :: op.dilation[0], :: op.dilation[1]
        ]
    else:
        windows = x.reshape(-1, 1, 1, x.shape[-1], 1, 1)
    count, groups = int(np.prod(windows.shape[:3])), getattr(op, "groups", 1)
    chosen = random.choice(count, most, replace=False) if count > most else np.arange(count)
    patches = windows[np.unravel_index(chosen, windows.shape[:3])] if count else windows[:0, 0, 0]
    patches = patches.reshape(len(chosen), groups, x.shape[-1] // groups, *windows.shape[4:])
    return np.asarray(patches.transpose(1, 0, 3, 4, 2).reshape(groups, len(chosen), _terms(node)))

"""Quantizes the weights and the bias of a layer."""

import numpy as np

from qnn import dtypes
from qnn.dtypes import INT32, Array
from qnn.ir import Node, QType, Value, const, dims
from qnn.op import nn
from qnn.op.builder import qtype_of
from qnn.ptq.batches import progress_bar
from qnn.ptq.hessians import Hessian
from qnn.ptq.quantizer.ranges.schema import Schema

#: The steps of an int32 accumulator that a bias may take. The products need the rest.
_BIAS_STEPS = 2**30


def quantized_weights(
    w: Array, name: str, schema: Schema, axis: int | None, least_scales: Array | float = 0.0
) -> Value:
    """Symmetric weights, with one scale for each index of `axis`, or one for all."""
    others = tuple(at for at in range(w.ndim) if at != axis)
    peaks = np.maximum(w.max(others, initial=0), -w.min(others, initial=0))
    floor = least_scales if axis is not None else np.max(least_scales, initial=0)
    qtype = schema.weights(peaks, floor, axis)
    most = dtypes.qmax(qtype.dtype)
    steps = np.rint(w / qtype.scales(w.ndim).astype(w.dtype)).clip(-most, most)
    return const(steps.astype(qtype.dtype), qtype, name=name)


class Rounder:
    """Rounds the weights of the layers whose Hessians it has, each once."""

    def __init__(
        self,
        hessians: dict[str, Hessian] | None = None,
        centered: bool = False,
        progress: bool = False,
    ) -> None:
        self._hessians, self._centered = hessians or {}, centered
        self._done: dict[str, Value] = {}
        self._bar = progress_bar(
            "weights" * (progress and bool(hessians)), len(self._hessians), "layer"
        )

    def improved(self, key: str, exact: Array, nearest: Value) -> Value:
        qtype = qtype_of(nearest)
        if key not in self._hessians or qtype.dtype.itemsize > 1:
            return nearest
        if key not in self._done or self._done[key].qtype != qtype:
            scales, most = qtype.scales(exact.ndim), dtypes.qmax(qtype.dtype)
            steps = self._hessians[key].round(exact, scales, most, self._centered)
            self._bar.update(key not in self._done)
            self._done[key] = const(steps, qtype, name=nearest.name)
        return self._done[key]

    def close(self) -> None:
        self._bar.close()


def least_scales(bias: Array, x: QType) -> Array:
    """The weight scales under which the bias would not fit, as in a nearly dead channel."""
    return np.asarray(np.abs(bias, dtype=float) / x.scale / _BIAS_STEPS)


def quantized_bias(bias: Array, name: str, x: QType, w: QType) -> Value:
    qtype = QType(INT32, x.scale * w.scale, 0, 0 if w.channels else None)
    return const(qtype.from_real(bias), qtype, name=name)


def mean_error(node: Node, weights: Value, means: Array) -> Array:
    """What rounding a layer's weights adds to each channel, given the means of its input."""
    exact = node.inputs[1].data
    assert exact is not None and weights.data is not None
    error = weights.data * qtype_of(weights).scales(weights.rank).astype(exact.dtype) - exact
    if not isinstance(node.op, nn.Conv2d):
        return np.asarray(error @ means)
    rows, columns = (_coverage(node, node.op, axis) for axis in (0, 1))
    by_input = np.einsum("ohwi,h,w->oi", error, rows, columns)
    grouped = by_input.reshape(node.op.groups, -1, by_input.shape[1])
    return np.asarray(np.einsum("goi,gi->go", grouped, means.reshape(node.op.groups, -1)).ravel())


def _coverage(node: Node, op: nn.Conv2d, axis: int) -> Array:
    """For each tap along a spatial axis, how often it lies on the image and not on padding."""
    (taps,) = dims.static([node.inputs[1].shape[axis + 1]])
    sizes = (node.inputs[0].shape[axis + 1], node.outputs[0].shape[axis + 1], op.padding[axis])
    if not dims.is_static(sizes) or not sizes[1]:
        return np.ones(taps)
    size, outputs, before = dims.static(sizes)
    at = np.arange(taps)[:, None] * op.dilation[axis] + np.arange(outputs) * op.strides[axis]
    return np.asarray(((at >= before) & (at < before + size)).mean(axis=1))

"""Transposed convolution, computed without multiplying the zeros that its stride inserts."""

import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from qnn.dtypes import Array, DType
from qnn.ir import Shape, Size, Tensor, Value, dims
from qnn.op.builder import Builder
from qnn.op.support.checks import require, require_rank
from qnn.resources import limits


@attrs.frozen
class _Axis:
    """A transposed convolution along one axis, as a plain one that yields `stride` phases."""

    #: Shaped (stride, taps): the weight that each phase applies at each tap, or -1 for none.
    weights: Array
    dilation: int
    before: int
    after: int
    #: Where the result starts among the interleaved phases.
    start: int


def _plan(taps: int, stride: int, dilation: int, before: int, after: int) -> _Axis:
    """`before` and `after` are cut from the full result; a negative `after` extends it."""
    span = (taps - 1) * dilation + 1
    reach = (span - 1) // stride
    if stride == 1:
        weights, gap = np.arange(taps)[None, ::-1], dilation
    else:
        offsets = np.arange(stride)[:, None] + stride * np.arange(reach, -1, -1)
        present = (offsets % dilation == 0) & (offsets < span)
        weights, gap = np.where(present, offsets // dilation, -1), 1
    skipped = min(before // stride, reach)
    trailing = max((span - 1 - after) // stride, 0)
    return _Axis(weights, gap, reach - skipped, trailing, before - skipped * stride)


@attrs.frozen
class Upsampling:
    """The geometry of a transposed convolution of NHWC data with OHWI weights."""

    strides: tuple[int, ...]
    padding: tuple[int, ...]
    output_padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def shape(self, x: Tensor, w: Tensor) -> Shape:
        require_rank("x", x, 4, "(NHWC)")
        require_rank("w", w, 4, "(OHWI)")
        self._check()
        require(dims.is_static(w.shape) and 0 not in w.shape, "w", w, "a known shape, not empty")
        require(w.shape[0] % self.groups == 0, "w", w, f"filters in {self.groups} equal groups")
        channels = w.shape[3] * self.groups
        takes = f"{channels} channels, for w of shape {w.shape} and groups={self.groups}"
        require(dims.may_equal(x.shape[3], channels), "x", x, takes)
        require(0 not in x.shape[1:3], "x", x, "an image that is not empty")
        image = self._image(x.shape, w.shape)
        visible = all(not isinstance(size, int) or size > 0 for size in image)
        require(visible, "padding", self.padding, "less than the whole result")
        return (x.shape[0], *image, w.shape[0])

    def _check(self) -> None:
        for role, count, least in (
            ("strides", 2, 1),
            ("dilation", 2, 1),
            ("padding", 4, 0),
            ("output_padding", 2, 0),
        ):
            given = getattr(self, role)
            usable = len(given) == count and min(given) >= least
            require(usable, role, given, f"{count} integers, each {least} or more")
        positive = isinstance(self.groups, int) and self.groups > 0
        require(positive, "groups", self.groups, "a positive integer")

    def _cuts(self, axis: int) -> tuple[int, int]:
        return self.padding[axis], self.padding[axis + 2] - self.output_padding[axis]

    def _image(self, x: Sequence[Size], w: Sequence[Size]) -> Shape:
        return tuple(
            (x[axis + 1] - 1) * self.strides[axis]
            + (w[axis + 1] - 1) * self.dilation[axis]
            + 1
            - sum(self._cuts(axis))
            for axis in range(2)
        )

    def scatter(self, x: Array, w: Array) -> Array:
        """The definition, in NumPy: each pixel adds its multiple of the filters to the result."""
        height, width = dims.static(self._image(x.shape, w.shape))
        (top, left, bottom, right), (down, across) = self.padding, self.strides
        full = (x.shape[0], top + height + bottom, left + width + right, w.shape[0])
        total = np.zeros(full, np.result_type(x, w))
        data = x.reshape(*x.shape[:3], self.groups, w.shape[3])
        for row, column in np.ndindex(*w.shape[1:3]):
            tap = w[:, row, column].reshape(self.groups, -1, w.shape[3])
            part = np.einsum("nhwgi,goi->nhwgo", data, tap).reshape(*x.shape[:3], w.shape[0])
            cells = total[:, row * self.dilation[0] :: down, column * self.dilation[1] :: across]
            cells[:, : x.shape[1], : x.shape[2]] += part
        return total[:, top : top + height, left : left + width]

    def build(
        self, b: Builder, x: Value, w: Value, dtype: DType, finish: Callable[[Value, Array], Value]
    ) -> Value:
        """One convolution with a set of filters for each phase of the stride, then a shuffle.

        `finish(sums, filters)` adds the elementwise tail before the shuffle, where it fuses.
        `filters` says which filter of `w` each channel of `sums` comes from.
        """
        count, *window, depth = dims.static(w.shape)
        axes = zip(window, self.strides, self.dilation, strict=True)
        spread = math.prod(n if step == 1 else (n - 1) * gap + step for n, step, gap in axes)
        limits.check("arena_bytes", count * spread * max(depth, 8), "the spread-out filter")
        rows, columns = (
            _plan(window[axis], self.strides[axis], self.dilation[axis], *self._cuts(axis))
            for axis in range(2)
        )
        # The new filters are ordered by group, row phase, column phase and old filter.
        order = (self.groups, *self.strides, count // self.groups)
        filters = np.broadcast_to(np.arange(count).reshape(self.groups, 1, 1, -1), order)
        row = rows.weights[:, None, None, :, None]
        column = columns.weights[:, None, None, :]
        taps = (filters[..., None, None] * window[0] + row) * window[1] + column
        present = np.broadcast_to((row >= 0) & (column >= 0), taps.shape)
        taps = np.where(present, taps, 0).reshape(-1, *taps.shape[4:])
        filters = filters.ravel()

        x_zero, w_zero = (np.asarray(v.qtype.zero_point if v.qtype else 0) for v in (x, w))
        w_zero = w_zero[filters] if w_zero.ndim else w_zero
        phased = b.gather(b.reshape(b.raw(w), (-1, depth)), taps, 0)
        if not present.all():
            mask = b.const(present.reshape(*taps.shape, 1), bool)
            phased = b.select(mask, phased, w_zero.reshape(-1, 1, 1, 1))
        sums = b.conv(
            x,
            phased,
            x_zero,
            w_zero,
            padding=(rows.before, columns.before, rows.after, columns.after),
            dilation=(rows.dilation, columns.dilation),
            groups=self.groups,
            dtype=dtype,
        )
        batch, height, width, _ = sums.shape
        phases = b.reshape(b.raw(finish(sums, filters)), (batch, height, width, *order))
        full = (batch, height * self.strides[0], width * self.strides[1], count)
        result = b.reshape(b.transpose(phases, (0, 1, 4, 2, 5, 3, 6)), full)
        image = self._image(x.shape, w.shape)
        for axis, plan, size in zip((1, 2), (rows, columns), image, strict=True):
            if size != full[axis]:
                result = b.slice(result, axis, plan.start, size)
        return result

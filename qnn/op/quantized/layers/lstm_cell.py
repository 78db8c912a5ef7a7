"""One step of the quantized LSTM.

Inside a step every quantity is int32. Sums have the scale 2^-12, and gates the scale 2^-15.
"""

import math
from collections.abc import Mapping

import attrs
import numpy as np
from numpy.typing import ArrayLike

from qnn.dtypes import INT16, INT32, INT64, Array
from qnn.ir import QType, Value, dims, retype
from qnn.op.builder import Builder, qtype_of
from qnn.op.quantized.sigmoids import table_logistic, table_tanh
from qnn.op.rounding import Rounding, double_round, split_multiplier
from qnn.op.support import fixed_point

_SUM_SCALE = 2.0**-12
#: Sums are held under this, so that adding a few cannot wrap.
_ROOM = 2**28


@attrs.frozen(kw_only=True, slots=False)
class Form:
    """The attrs of the op that shape a step."""

    coupled: bool = False
    cell_clip: float | None = None
    projection_clip: float | None = None
    gate_scales: tuple[float, ...] = attrs.field(default=(), converter=tuple)
    unprojected: QType | None = None

    @property
    def gate_names(self) -> tuple[str, ...]:
        return ("input", "forget", "candidate", "output")[self.coupled :]


@attrs.frozen
class Cell:
    """The most accurate arithmetic that the types allow."""

    b: Builder
    form: Form
    #: The weights and biases, by the names of the op's operands.
    given: Mapping[str, Value]

    def step(self, projected: Value, hidden: Value, cell: Value) -> list[Value]:
        """The next hidden and cell states, given this step's row of `project(x, w, bias)`."""
        b, form, cell_type = self.b, self.form, qtype_of(cell)
        exponent = round(math.log2(cell_type.scale))
        sums = self.join(projected, self.layer(hidden, self.given["r"], None, self.sum_scales()))
        state = b.cast(cell, INT32)
        forget = self.gate("forget", sums, state, exponent)
        admitted = 32767 - forget if form.coupled else self.gate("input", sums, state, exponent)
        added = self.shift(admitted * self.gate("candidate", sums, state, exponent), 30 + exponent)
        state = self.int16(self.shift(forget * state, 15) + added)
        state = self.clip(state, form.cell_clip, cell_type)
        product = self.gate("output", sums, state, exponent) * self.tanh(state, exponent)
        return [self.output(product, qtype_of(hidden)), retype(b.cast(state, INT16), cell_type)]

    def project(self, x: Value, w: Value, bias: Value | None) -> Value:
        """The part of the gates' sums that does not wait for the previous step."""
        return self.layer(x, w, bias, self.sum_scales())

    def sum_scales(self) -> Array:
        """The scale of each column of the sums."""
        if not self.form.gate_scales:
            return np.asarray(_SUM_SCALE)
        (rows,) = dims.static(self.given["r"].shape[:1])
        return np.repeat(self.form.gate_scales, rows // len(self.form.gate_scales))

    def layer(self, x: Value, w: Value, bias: Value | None, out_scale: ArrayLike) -> Value:
        """x @ w.T + bias, in steps of `out_scale`."""
        b, qtype = self.b, qtype_of(x)
        dtype = INT32 if x.dtype.itemsize == w.dtype.itemsize == 1 else INT64
        total = b.matmul(x, b.transpose(b.raw(w), (1, 0)), qtype.zero_point, dtype=dtype)
        if bias is not None:
            total = total + b.cast(bias, dtype)
        return self.multiply(total, self.ratio(qtype.scale, qtype_of(w).scale, out_scale))

    def ratio(self, first: ArrayLike, second: ArrayLike, divisor: ArrayLike) -> Array:
        return np.asarray(np.multiply(first, second) / divisor)

    def multiply(self, x: Value, ratio: ArrayLike) -> Value:
        rounding = Rounding.TFLITE_DOUBLE if x.dtype == INT32 else Rounding.TFLITE_INT16
        steps = self.b.multiply(x, ratio, rounding)
        return self.b.cast(self.b.clamp(steps, -_ROOM, _ROOM), INT32)

    def join(self, projected: Value, recurrent: Value) -> Value:
        return projected + recurrent

    def shift(self, product: Value, count: int) -> Value:
        return self.b.shr_round(product, count)

    def int16(self, x: Value) -> Value:
        return self.b.clamp(x, -32768, 32767)

    def clip(self, steps: Value, limit: float | None, qtype: QType) -> Value:
        if limit is None:
            return steps
        bound = int(min(limit / qtype.scale, _ROOM))
        return self.b.clamp(steps, -bound, bound)

    def gate(self, role: str, sums: Value, state: Value, exponent: int) -> Value:
        b, index = self.b, self.form.gate_names.index(role)
        (units,) = dims.static(state.shape[1:])

        def part(name: str) -> Value:
            return b.cast(b.slice(b.raw(self.given[name]), 0, index * units, units), INT32)

        def scales(name: str) -> Array:
            rows = np.broadcast_to(qtype_of(self.given[name]).scale, dims.static(sums.shape[1:]))
            return rows[index * units :][:units]

        total = b.slice(sums, 1, index * units, units)
        if "peephole" in self.given and role != "candidate":
            sum_scale = self.form.gate_scales[index] if self.form.gate_scales else _SUM_SCALE
            ratio = self.ratio(2.0**exponent, scales("peephole"), sum_scale)
            total = self.join(total, self.multiply(state * part("peephole"), ratio))
        if "norm_scale" in self.given:
            scale = scales("norm_scale")
            normal = self.normalize(self.int16(total), max(int(10000 * min(scale.max(), 1e5)), 1))
            affine = b.cast(normal, INT64) * b.cast(part("norm_scale"), INT64)
            rounded = b.saturate(b.shr_round(affine + b.cast(part("bias"), INT64), 10), INT32)
            total = self.int16(double_round(rounded, *split_multiplier(scale / _SUM_SCALE)))
        return self.tanh(total, -12) if role == "candidate" else self.logistic(total)

    def normalize(self, x: Value, flat_variance: int) -> Value:
        """Each row at mean 0 and variance 1, in the scale 2^-10."""
        b, (count,) = self.b, dims.static(x.shape[1:])
        mean = b.reduce("sum", x, [1], INT64) * 1024 / count
        squares = self.mean_square(b.reduce("sum", x * x, [1], INT64), count)
        variance = b.cast((squares - mean * mean) / 2**20, INT32)
        variance = b.select(b.lt(variance, 1), flat_variance, variance)
        multiplier, shift = fixed_point.inverse_sqrt(variance)
        return b.shr_round(b.mulh_round(x * 1024 - b.cast(mean, INT32), multiplier), shift)

    def mean_square(self, total: Value, count: int) -> Value:
        """The mean of the squares, times 2^20."""
        return (total * 1024 / count) * 1024

    def logistic(self, total: Value) -> Value:
        return table_logistic(self.b, total * 3)

    def tanh(self, x: Value, exponent: int) -> Value:
        """tanh of x * 2^exponent."""
        shift = exponent + 12
        scaled = x * (3 << shift) if shift >= 0 else (x * 3 + (1 << (-shift - 1))) >> -shift
        return table_tanh(self.b, scaled)

    def output(self, product: Value, out: QType) -> Value:
        """The hidden state, from the output gate times the squashed cell."""
        inner = self.form.unprojected or out
        steps = self.multiply(product, self.ratio(2.0**-30, 1, inner.scale))
        if "projection" not in self.given:
            return retype(self.b.narrow(steps, inner), out)
        hidden, bias = self.before_projection(steps, inner, self.given.get("projection_bias"))
        steps = self.layer(hidden, self.given["projection"], bias, out.scale)
        return self.b.narrow(self.clip(steps, self.form.projection_clip, out), out)

    def before_projection(
        self, steps: Value, inner: QType, bias: Value | None
    ) -> tuple[Value, Value | None]:
        """The data and the bias of the projection."""
        return self.b.narrow(steps, inner), bias

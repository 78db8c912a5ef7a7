"""The quantized LSTM: one node, which lowers to one loop."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, INT8, INT16, INT32, INT64, Array
from qnn.errors import GraphError
from qnn.ir import Op, Tensor, Value, define_op
from qnn.op import nn, runtimes
from qnn.op.builder import Builder, qtype_of
from qnn.op.lowering import lowering
from qnn.op.quantized.layers.linear import NARROW
from qnn.op.quantized.layers.lstm_cell import Cell, Form
from qnn.op.quantized.sigmoids import Kernel, check_kernel, exponent_of
from qnn.op.support.checks import per_tensor, quantized, require, require_dtype, require_qtype


@define_op("qnn.lstm")
@attrs.frozen(kw_only=True)
class Lstm(Form, Op):
    """`nn.lstm` on integers, with its operands and results, and sigmoid and tanh activations.

    - x and `hidden` have 8 or 16 bits and one scale. Every step's output has the type of `hidden`.
    - `cell` is int16, with zero point 0 and a power of two from 2^-30 to 1 as its scale.
    - w, r and `projection` have 8 or 16 bits; `peephole` and `norm_scale` are int16. All have zero
      point 0, and one scale or one for each row.
    - Biases are int32, or int64 where their layer's input has 16 bits. `bias` has the scale of x
      times that of w; with `norm_scale`, that one's scale over 1024. `projection_bias` has the
      scale of `unprojected` times that of `projection`.

    The gates' sums are int16 in the scale 2^-12, or in `gate_scales` (one for each gate) ahead of
    a layer normalization. `unprojected` is the type of the output gate's product, which enters the
    projection or else is taken as the hidden state. `kernel` names a runtime to agree with; without
    one, partial sums do not saturate.
    """

    reverse: bool = False
    extras: tuple[str, ...] = ()
    kernel: Kernel = None

    def in_float(self) -> nn.Lstm:
        """The op that this one approximates."""
        return nn.Lstm(
            reverse=self.reverse,
            extras=self.extras,
            coupled=self.coupled,
            cell_clip=self.cell_clip,
            projection_clip=self.projection_clip,
        )

    def by_name(self, operands: Sequence[Any]) -> dict[str, Any]:
        return dict(
            zip(("x", "w", "r", "bias", "hidden", "cell", *self.extras), operands, strict=False)
        )

    def infer(self, x: Tensor, w: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
        given = self.by_name((x, w, *operands))
        floats = [
            each if each is given.get("lengths") else Tensor(each.shape, FLOAT32)
            for each in (x, w, *operands)
        ]
        outputs, hidden, cell = self.in_float().infer(*floats)
        self._check_types(given)
        self._check_attrs(given)
        out = given["hidden"].element
        return Tensor(outputs.shape, out), Tensor(hidden.shape, out), given["cell"]

    def _check_types(self, given: dict[str, Tensor]) -> None:
        per_tensor("x", given["x"], *NARROW)
        per_tensor("hidden", given["hidden"], *NARROW)
        cell = per_tensor("cell", given["cell"], INT16)
        usable = cell.zero_point == 0 and exponent_of(cell.scale) in range(-30, 1)
        require(usable, "cell", given["cell"], "zero point 0, and a power of two from 2^-30 to 1")
        for role in ("w", "r", "projection", "peephole", "norm_scale"):
            if (operand := given.get(role)) is not None:
                allowed = (INT8, INT16) if operand.rank == 2 else (INT16,)
                symmetric = not np.any(quantized(role, operand, *allowed).zero_point)
                by_row = operand.channel_axis in (None, 0)
                require(symmetric and by_row, role, operand, "zero point 0, and scales by row")
        for role, source in (("bias", given["x"]), ("projection_bias", self.unprojected)):
            if role in given:
                wide = source is not None and source.dtype.itemsize == 2
                require_dtype(role, given[role], *((INT32, INT64) if wide else (INT32,)))

    def _check_attrs(self, given: dict[str, Tensor]) -> None:
        check_kernel(self.kernel)
        for role, limit in (
            ("cell_clip", self.cell_clip),
            ("projection_clip", self.projection_clip),
        ):
            require(limit is None or 0 < limit < math.inf, role, limit, "None or a positive number")
        if "projection" in given or self.unprojected is not None:
            require_qtype("unprojected", self.unprojected)
            assert self.unprojected is not None
            allowed = NARROW if "projection" in given else (given["hidden"].dtype,)
            per_tensor("unprojected", Tensor(given["cell"].shape, self.unprojected), *allowed)
        count = len(self.gate_names) if "norm_scale" in given else 0
        usable = len(self.gate_scales) == count and all(0 < s < math.inf for s in self.gate_scales)
        require(usable, "gate_scales", self.gate_scales, f"{count} positive numbers")

    def reference(self, *operands: Array) -> tuple[Array, ...]:
        return self.in_float().reference(*operands)

    @property
    def arithmetic(self) -> str | None:
        return runtimes.of_kernel(self.kernel)


@lowering(Lstm)
def loop_over_time(b: Builder, op: Lstm, *operands: Value, kind: type[Cell] = Cell) -> list[Value]:
    fixed = op.by_name(operands)
    x, w, *initial = (fixed.pop(role) for role in ("x", "w", "hidden", "cell"))
    lengths = fixed.pop("lengths", None)
    bias = None if "norm_scale" in fixed else fixed.pop("bias")
    sequences = [kind(b, op, fixed).project(x, w, bias).named("input_projection")]
    if lengths is not None:
        times = b.reshape(b.iota(x.shape[0]), (x.shape[0], 1, 1))
        sequences.append(b.lt(times, b.reshape(lengths, (x.shape[1], 1))))

    def step(
        states: list[Value], entries: list[Value], invariants: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        cell = kind(b, op, dict(zip(fixed, invariants, strict=True)))
        following = cell.step(entries[0], *states)
        if lengths is None:
            return following, following[:1]
        kept = [b.select(entries[1], *pair) for pair in zip(following, states, strict=True)]
        return kept, [b.select(entries[1], following[0], qtype_of(states[0]).zero_point)]

    last, outputs = b.scan(step, initial, sequences, list(fixed.values()), reverse=op.reverse)
    return [*outputs, *last]


def lstm_layer(
    x: Value, w: Value, r: Value, bias: Value, hidden: Value, cell: Value, **options: Any
) -> tuple[Value, ...]:
    """`qnn.lstm` over x (steps, batch, inputs): all outputs, then the last hidden state and cell.

    `options` are the op's attrs and its extra operands, by name.
    """
    extras = {name: each for name, each in options.items() if isinstance(each, Value)}
    given = {n: each for n, each in options.items() if n not in extras and each is not None}
    if unknown := given.keys() - (attrs.fields_dict(Lstm).keys() - {"extras"}):
        raise GraphError(f"qnn.lstm: {min(unknown)} is no attr of it, and no value")
    return Lstm(extras=tuple(extras), **given).apply(x, w, r, bias, hidden, cell, *extras.values())

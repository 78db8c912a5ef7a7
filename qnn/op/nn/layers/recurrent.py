"""Float recurrent layers. Each is one node, and lowers to one loop.

A cell's arithmetic is written once, over a `Calculator`: on values it builds the loop's body,
and on arrays it is the reference.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, INT32, Array
from qnn.errors import GraphError
from qnn.ir import Op, Shape, Size, Tensor, Value, const, define_op, dims
from qnn.ir.registry import registered_ops
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.base import Unary
from qnn.op.nn.elementwise.activation import Clip
from qnn.op.nn.elementwise.arithmetic import Add, Mul, Sub
from qnn.op.nn.layers.linear import Dense
from qnn.op.nn.layers.normalization import LayerNorm
from qnn.op.support.checks import require, require_dtype, require_rank

#: The name of a unary float op without its prefix, then its attrs: ("clip", 0.0, 6.0).
Activation: TypeAlias = tuple[Any, ...]
SIGMOID: Activation = ("sigmoid",)
TANH: Activation = ("tanh",)


def activation_op(activation: Activation) -> Op:
    cls: Any = registered_ops().get(f"nn.{activation[0]}") if activation else None
    if cls is None or not issubclass(cls, Unary) or len(activation) > len(attrs.fields(cls)) + 1:
        raise GraphError(f"{activation} is not the name and the attrs of a unary float op")
    op: Op = cls(*activation[1:])
    return op


class Calculator:
    """Applies ops to values, and names each result after its role; or computes on arrays."""

    def __call__(self, role: str, op: Op, *operands: Any) -> Any:
        if isinstance(operands[0], Value):
            return op(*operands).named(role)
        return op.reference(*operands)

    def part(self, x: Any, start: Size, size: Size, axis: int = -1) -> Any:
        if isinstance(x, Value):
            return Builder().slice(x, axis, start, size)
        return x.take(range(*dims.static((start, start + size))), axis)

    def complement(self, role: str, x: Any) -> Any:
        return self(role, Sub(), const(1, FLOAT32) if isinstance(x, Value) else np.ones(()), x)


@attrs.frozen(kw_only=True)
class Recurrent(Op):
    """What the layers share.

    The operands are x (time, batch, inputs), w (gates * units, inputs), r (gates * units,
    outputs), bias (gates * units), the initial states (batch, size), and then those that `extras`
    names. The results are the hidden state at every step, and then the last states.

    `clip` bounds what enters each gate. With the extra `lengths` (int32, one per batch entry),
    steps past a sequence's length give zeros and leave the states alone.
    """

    states: ClassVar[tuple[str, ...]] = ("hidden",)
    activation_count: ClassVar[int]
    activations: tuple[Activation, ...]
    reverse: bool = False
    clip: float | None = None
    extras: tuple[str, ...] = ()

    @property
    def gates(self) -> int:
        raise NotImplementedError

    def cell(self, do: Calculator, projected: Any, given: dict[str, Any]) -> list[Any]:
        """The next states, from this step's `x @ w.T + bias` and the operands by name."""
        raise NotImplementedError

    def shapes(self, batch: Size, units: Size, outputs: Size) -> dict[str, Shape]:
        """The shape of each state and of each possible extra."""
        return {"hidden": (batch, units), "lengths": (batch,)}

    def by_name(self, operands: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(("r", "bias", *self.states, *self.extras), operands, strict=True))

    def infer(self, x: Tensor, w: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
        names = ("r", "bias", *self.states, *self.extras)
        require(len(operands) == len(names), "the operand count", len(operands) + 2, str(names))
        count = self.activation_count
        require(len(self.activations) == count, "activations", self.activations, f"{count}")
        for activation in self.activations:
            activation_op(activation)
        given = {"x": x, "w": w, **self.by_name(operands)}
        require_rank("x", x, 3, "(time, batch, inputs)")
        require_rank("r", given["r"], 2, "(gates * units, outputs)")
        rows, outputs = given["r"].shape
        units = rows // self.gates
        shapes = self.shapes(x.shape[1], units, outputs if "projection" in given else units)
        shapes |= {"x": x.shape, "w": (rows, x.shape[2]), "bias": (rows,)}
        shapes["r"] = (units * self.gates, shapes["hidden"][1])
        for role, operand in given.items():
            require(role in shapes, "extras", self.extras, "the names of optional operands")
            require_dtype(role, operand, INT32 if role == "lengths" else FLOAT32)
            wanted = shapes[role]
            fits = dims.may_match(operand.shape, wanted)
            require(fits, role, operand, f"the shape {wanted}")
        states = [Tensor(shapes[role], FLOAT32) for role in self.states]
        return (Tensor((x.shape[0], *shapes["hidden"]), FLOAT32), *states)

    def activate(self, do: Calculator, role: str, which: int, x: Any) -> Any:
        if self.clip is not None:
            x = do(f"{role}_clipped", Clip(-self.clip, self.clip), x)
        return do(role, activation_op(self.activations[which]), x)

    def reference(self, x: Array, w: Array, *operands: Array) -> tuple[Array, ...]:
        given = self.by_name(operands)
        outputs = np.zeros((len(x), *given["hidden"].shape), x.dtype)
        for time in reversed(range(len(x))) if self.reverse else range(len(x)):
            running = (time < given["lengths"])[:, None] if "lengths" in given else True
            projected = x[time] @ w.T + (0 if "norm_scale" in given else given["bias"])
            following = self.cell(Calculator(), projected, given)
            for role, state in zip(self.states, following, strict=True):
                given[role] = np.where(running, state, given[role])
            outputs[time] = np.where(running, following[0], 0)
        return (outputs, *(given[role] for role in self.states))


@define_op("nn.rnn")
@attrs.frozen(kw_only=True)
class Rnn(Recurrent):
    """The plain recurrence: hidden = activation(x @ w.T + hidden @ r.T + bias)."""

    activation_count = 1
    activations: tuple[Activation, ...] = (TANH,)

    @property
    def gates(self) -> int:
        return 1

    def cell(self, do: Calculator, projected: Any, given: dict[str, Any]) -> list[Any]:
        recurrent = do("recurrent_projection", Dense(), given["hidden"], given["r"])
        return [self.activate(do, "hidden", 0, do("sum", Add(), recurrent, projected))]


@define_op("nn.gru")
@attrs.frozen(kw_only=True)
class Gru(Recurrent):
    """A gated recurrent unit, with the gates update, reset and candidate in that order.

    The reset gate scales the hidden state before its projection. Given the extra `reset_bias`
    (units), it scales the projection plus that bias instead, as PyTorch and cuDNN do.
    `activations` are those of the gates and of the candidate.
    """

    activation_count = 2
    activations: tuple[Activation, ...] = (SIGMOID, TANH)

    @property
    def gates(self) -> int:
        return 3

    def shapes(self, batch: Size, units: Size, outputs: Size) -> dict[str, Shape]:
        return super().shapes(batch, units, outputs) | {"reset_bias": (units,)}

    def cell(self, do: Calculator, projected: Any, given: dict[str, Any]) -> list[Any]:
        hidden, r = given["hidden"], given["r"]
        units = hidden.shape[1]
        rows = r if "reset_bias" in given else do.part(r, 0, 2 * units, 0)
        recurrent = do("recurrent_projection", Dense(), hidden, rows)
        sums = do("sums", Add(), do.part(recurrent, 0, 2 * units), do.part(projected, 0, 2 * units))
        update = self.activate(do, "update", 0, do.part(sums, 0, units))
        reset = self.activate(do, "reset", 0, do.part(sums, units, units))
        if "reset_bias" in given:
            past = do("past", Add(), do.part(recurrent, 2 * units, units), given["reset_bias"])
            past = do("reset_past", Mul(), reset, past)
        else:
            past = do("reset_past", Mul(), reset, hidden)
            past = do("past", Dense(), past, do.part(r, 2 * units, units, 0))
        total = do("candidate_sum", Add(), past, do.part(projected, 2 * units, units))
        candidate = self.activate(do, "candidate", 1, total)
        added = do("added", Mul(), do.complement("admitted", update), candidate)
        return [do("hidden", Add(), added, do("kept", Mul(), update, hidden))]


@define_op("nn.lstm")
@attrs.frozen(kw_only=True)
class Lstm(Recurrent):
    """Long short-term memory, with the gates input, forget, candidate and output in that order.

    The states are hidden, then cell. `activations` are those of the gates, of the candidate and
    of the cell on its way out. If `coupled`, the operands lack the input gate, which is one less
    the forget gate. The extras are:

    - `peephole` (gates * units): weights of the cell in each gate; the candidate's are unused.
    - `norm_scale` (gates * units): each gate is layer-normalized and scaled before its bias.
    - `projection` (outputs, units) and `projection_bias` (outputs): a dense layer on the hidden
      state, bounded by `projection_clip`.
    """

    states = ("hidden", "cell")
    activation_count = 3
    activations: tuple[Activation, ...] = (SIGMOID, TANH, TANH)
    coupled: bool = False
    cell_clip: float | None = None
    projection_clip: float | None = None
    norm_epsilon: float = 1e-8

    @property
    def gate_names(self) -> tuple[str, ...]:
        return ("input", "forget", "candidate", "output")[self.coupled :]

    @property
    def gates(self) -> int:
        return len(self.gate_names)

    def shapes(self, batch: Size, units: Size, outputs: Size) -> dict[str, Shape]:
        return super().shapes(batch, outputs, outputs) | {
            "cell": (batch, units),
            "peephole": (self.gates * units,),
            "norm_scale": (self.gates * units,),
            "projection": (outputs, units),
            "projection_bias": (outputs,),
        }

    def _gate(self, do: Calculator, role: str, sums: Any, cell: Any, given: dict[str, Any]) -> Any:
        span = self.gate_names.index(role) * cell.shape[1], cell.shape[1]
        total = do.part(sums, *span)
        if "peephole" in given and role != "candidate":
            peek = do(f"{role}_peek", Mul(), cell, do.part(given["peephole"], *span))
            total = do(f"{role}_sum", Add(), total, peek)
        if "norm_scale" in given:
            affine = [do.part(given[name], *span) for name in ("norm_scale", "bias")]
            total = do(f"{role}_norm", LayerNorm(epsilon=self.norm_epsilon), total, *affine)
        return self.activate(do, role, int(role == "candidate"), total)

    def cell(self, do: Calculator, projected: Any, given: dict[str, Any]) -> list[Any]:
        recurrent = do("recurrent_projection", Dense(), given["hidden"], given["r"])
        sums, cell = do("sums", Add(), recurrent, projected), given["cell"]
        forget = self._gate(do, "forget", sums, cell, given)
        if self.coupled:
            admitted = do.complement("input", forget)
        else:
            admitted = self._gate(do, "input", sums, cell, given)
        added = do("added", Mul(), admitted, self._gate(do, "candidate", sums, cell, given))
        cell = do("cell", Add(), do("kept", Mul(), forget, cell), added)
        if self.cell_clip is not None:
            cell = do("cell_clipped", Clip(-self.cell_clip, self.cell_clip), cell)
        squashed = do("cell_activation", activation_op(self.activations[2]), cell)
        hidden = do("hidden", Mul(), self._gate(do, "output", sums, cell, given), squashed)
        if "projection" in given:
            layer = [given[name] for name in ("projection", "projection_bias") if name in given]
            hidden = do("projected", Dense(), hidden, *layer)
            if (limit := self.projection_clip) is not None:
                hidden = do("projected_clipped", Clip(-limit, limit), hidden)
        return [hidden, cell]


@lowering(Rnn)
@lowering(Gru)
@lowering(Lstm)
def loop_over_time(b: Builder, op: Recurrent, x: Value, w: Value, *operands: Value) -> list[Value]:
    return run_steps(b, op, Calculator(), x, w, *operands)


def run_steps(
    b: Builder, op: Recurrent, do: Calculator, x: Value, w: Value, *operands: Value
) -> list[Value]:
    fixed = op.by_name(operands)
    initial = [fixed.pop(role) for role in op.states]
    bias = [] if "norm_scale" in fixed else [fixed.pop("bias")]
    sequences = [do("input_projection", Dense(), x, w, *bias)]
    if "lengths" in fixed:
        times = b.reshape(b.iota(x.shape[0]), (x.shape[0], 1, 1))
        sequences.append(b.lt(times, b.reshape(fixed.pop("lengths"), (x.shape[1], 1))))

    def step(
        states: list[Value], entries: list[Value], invariants: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        given = dict(zip((*op.states, *fixed), (*states, *invariants), strict=True))
        following = op.cell(do, entries[0], given)
        if len(entries) == 1:
            return following, following[:1]
        kept = [b.select(entries[1], *pair) for pair in zip(following, states, strict=True)]
        return kept, [b.select(entries[1], following[0], 0.0)]

    last, outputs = b.scan(step, initial, sequences, list(fixed.values()), reverse=op.reverse)
    return [*outputs, *last]

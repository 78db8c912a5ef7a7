"""The one loop."""

import attrs

from qnn.ir import Graph, Size, Tensor, define_op, dims
from qnn.op.prim.base import Primitive
from qnn.op.support.checks import require


@define_op("prim.scan")
@attrs.frozen
class Scan(Primitive):
    """Run `body` `length` times.

    The operands, like the body's inputs, are the `carries`, then the `sequences` (each step gets
    one entry of their first axis), then any values that every step sees whole. The body returns
    the next carries, then its step's outputs. The results are the last carries, then those
    outputs stacked. With `reverse`, steps run from the last entry to the first.
    """

    body: Graph
    length: Size
    carries: int
    sequences: int
    reverse: bool = False

    def infer(self, *operands: Tensor) -> tuple[Tensor, ...]:
        body = self.body
        counts = (self.carries, self.sequences, len(operands) - self.carries - self.sequences)
        usable = len(body.inputs) == len(operands) and len(body.outputs) >= self.carries
        require(usable and min(counts) >= 0, "body", repr(body), "one input for each operand")
        require(not body.states, "body", repr(body), "a graph without state")
        for index, (operand, inner) in enumerate(zip(operands, body.inputs, strict=True)):
            stepped = self.carries <= index < self.carries + self.sequences
            shape = (self.length, *inner.shape) if stepped else inner.shape
            _require_like(f"operand {index}", operand, Tensor(shape, inner.dtype))
        for index, value in enumerate(body.outputs[: self.carries]):
            _require_like(f"the next carry {index}", value.type, operands[index])
        stacked = [
            Tensor((self.length, *value.shape), value.dtype)
            if value.type.channel_axis is not None
            else Tensor((self.length, *value.shape), value.type.element)
            for value in body.outputs[self.carries :]
        ]
        return (*operands[: self.carries], *stacked)


def _require_like(role: str, got: Tensor, wanted: Tensor) -> None:
    same_shape = got.rank == wanted.rank and all(map(dims.may_equal, got.shape, wanted.shape))
    require(same_shape and got.dtype == wanted.dtype, role, got, str(wanted))

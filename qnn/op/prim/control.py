"""The branch, the loop, and the primitives by which data decides a size or refuses a call."""

import attrs
import numpy as np

from qnn.dtypes import BOOL, INT64, Array
from qnn.errors import InputError
from qnn.ir import Dim, Graph, Shape, Size, Tensor, define_op, dims
from qnn.op.prim.base import Primitive
from qnn.op.support.checks import require

_TRUTH = Tensor((), BOOL)


@define_op("prim.define_size")
@attrs.frozen
class DefineSize(Primitive):
    """The integer x as int64. For all later nodes, it is also the open size named `size`.

    It is an error for x to be negative, or above `most`.
    """

    size: str
    most: Size | None = None

    @property
    def defines(self) -> tuple[str, ...]:
        return (self.size,)

    def infer(self, x: Tensor) -> Tensor:
        require(x.rank == 0 and x.dtype.kind in "iu", "x", x, "one integer")
        return Tensor((), INT64)

    def evaluate(self, x: Array) -> Array:
        (most,) = dims.static([2**63 - 1 if self.most is None else self.most])
        if not 0 <= int(x) <= most:
            expected = "0 or more" if self.most is None else f"0 to {most}"
            raise InputError(f"a size is {x}; expected {expected}")
        return np.asarray(x, INT64)


@define_op("prim.check")
@attrs.frozen
class Check(Primitive):
    """x itself. It is an error for `condition` to be false, with `complaint` as the reason."""

    complaint: str

    def infer(self, x: Tensor, condition: Tensor) -> Tensor:
        _require_like("condition", condition, _TRUTH)
        return x

    def evaluate(self, x: Array, condition: Array) -> Array:
        if not condition:
            raise InputError(self.complaint)
        return x


@define_op("prim.if")
@attrs.frozen
class If(Primitive):
    """Run `then` or `otherwise` on the operands, as `condition` says. The results have `shapes`.

    Where the branches differ, an axis there is one of the names in `varying`, and stands for the
    size that the branch gave.
    """

    then: Graph
    otherwise: Graph
    shapes: tuple[Shape, ...]
    varying: tuple[str, ...] = ()

    @property
    def defines(self) -> tuple[str, ...]:
        return self.varying

    def infer(self, condition: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
        _require_like("condition", condition, _TRUTH)
        for role, body in (("then", self.then), ("otherwise", self.otherwise)):
            _require_body(role, body, operands)
            require(len(body.outputs) == len(self.shapes), role, repr(body), "an output per shape")
            for index, (operand, inner) in enumerate(zip(operands, body.inputs, strict=True)):
                _require_like(f"operand {index}", operand, inner.type)
        _require_axes("varying", self.varying, self.shapes)
        results = []
        for shape, x, y in zip(self.shapes, self.then.outputs, self.otherwise.outputs, strict=True):
            results.append(Tensor(shape, x.type.element if x.qtype == y.qtype else x.dtype))
            for value in (x, y):
                _require_like(f"a branch's output {len(results) - 1}", value.type, results[-1])
        return tuple(results)


@define_op("prim.scan")
@attrs.frozen
class Scan(Primitive):
    """Run `body` `length` times, or while a condition holds.

    The operands, like the body's inputs, are the `carries`, then the `sequences` (each step gets
    one entry of their first axis), then any values that every step sees whole. The body returns
    the next carries, then its step's outputs. The results are the last carries, then those
    outputs stacked. With `reverse`, steps run from the last entry to the first.

    With `steps`, the first carry is a bool, and no step runs once it is false. `steps` names the
    number that did run, and `length` may be None. An axis of a carry whose size in the body is
    among the names in `growing` may change with each step. After the loop, that is its last size.
    """

    body: Graph
    length: Size | None
    carries: int
    sequences: int
    reverse: bool = False
    steps: str | None = None
    growing: tuple[str, ...] = ()

    @property
    def defines(self) -> tuple[str, ...]:
        return (self.steps, *self.growing) if self.steps else self.growing

    def infer(self, *operands: Tensor) -> tuple[Tensor, ...]:
        body = self.body
        _require_body("body", body, operands)
        counts = (self.carries, self.sequences, len(operands) - self.carries - self.sequences)
        usable = min(counts) >= 0 and len(body.outputs) >= self.carries
        require(usable, "body", repr(body), "an input for each operand, and an output per carry")
        if self.steps:
            require(
                self.carries and not self.reverse, "steps", self.steps, "a carry, going forward"
            )
            _require_like("operand 0", operands[0], _TRUTH)
        ends = self.length is not None or (self.steps and not self.sequences)
        require(ends, "length", None, "a size, unless the loop has `steps` and no sequences")
        for index, (operand, inner) in enumerate(zip(operands, body.inputs, strict=True)):
            stepped = self.carries <= index < self.carries + self.sequences
            shape = (self.length, *inner.shape) if stepped else inner.shape
            _require_like(f"operand {index}", operand, Tensor(shape, inner.dtype))
        last = list(operands[: self.carries])
        if self.growing:
            last = [Tensor(x.shape, y.element) for x, y in zip(body.inputs, last, strict=False)]
            _require_axes("growing", self.growing, tuple(x.shape for x in last))
        for index, value in enumerate(body.outputs[: self.carries]):
            _require_like(f"the next carry {index}", value.type, last[index], self.growing)
        count = Dim.named(self.steps) if self.steps else self.length
        changing = body.defined_sizes.union(self.growing)
        for x in body.outputs[self.carries :]:
            steady = all(changing.isdisjoint(dims.names(size)) for size in x.shape)
            require(steady, "a step's output", x.type, "one shape for every step")
            element = x.type.element if x.type.channel_axis is None else x.dtype
            last.append(Tensor((count, *x.shape), element))
        return tuple(last)


def _require_body(role: str, body: Graph, operands: tuple[Tensor, ...]) -> None:
    require(len(body.inputs) == len(operands), role, repr(body), "one input for each operand")
    require(not body.states, role, repr(body), "a graph without state")


def _require_axes(role: str, names: tuple[str, ...], shapes: tuple[Shape, ...]) -> None:
    axes = [size for shape in shapes for size in shape]
    require(all(Dim.named(name) in axes for name in names), role, names, "the names of axes")


def _require_like(role: str, got: Tensor, wanted: Tensor, free: tuple[str, ...] = ()) -> None:
    same_shape = got.rank == wanted.rank and all(
        dims.may_equal(size, other)
        for size, other in zip(got.shape, wanted.shape, strict=True)
        if not (isinstance(other, Dim) and other.name in free)
    )
    require(same_shape and got.dtype == wanted.dtype, role, got, str(wanted))

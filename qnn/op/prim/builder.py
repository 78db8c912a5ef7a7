"""Primitives as plain calls. A number or an array takes the dtype of the value beside it."""

from collections.abc import Callable, Sequence

from numpy.typing import ArrayLike, DTypeLike

from qnn import dtypes
from qnn.dtypes import INT32, DType
from qnn.errors import GraphError
from qnn.ir import Graph, Op, Operand, Size, Tensor, Value, const, dims, retype
from qnn.ir.node import as_value
from qnn.op import prim
from qnn.op.prim.anchor import Reduction
from qnn.op.prim.elementwise import RoundMode
from qnn.op.prim.scatter import Combination

#: Takes the carries, one entry of each sequence and the invariants. Returns the next carries
#: and the step's outputs.
ScanStep = Callable[
    [list[Value], list[Value], list[Value]], tuple[Sequence[Value], Sequence[Value]]
]


def _alike(*operands: Operand) -> list[Value]:
    for operand in operands:
        if isinstance(operand, Value):
            return [as_value(each, operand.dtype) for each in operands]
    raise GraphError("no operand is a value, so the dtype is unknown; use b.const(data, dtype)")


def _apply(op: Op, *operands: Operand) -> Value:
    return op(*_alike(*operands))


class PrimitiveBuilder:
    """Builds primitives. `+ - * / & | ^ << >>` on values build the rest."""

    def const(self, data: ArrayLike, dtype: DTypeLike) -> Value:
        return const(data, dtype)

    def raw(self, x: Value) -> Value:
        """The stored integers of a quantized value, without its QType."""
        return x if x.qtype is None else retype(x, None)

    def iota(self, length: Size, dtype: DTypeLike = INT32) -> Value:
        return prim.Iota(length, dtype)()

    def size(self, size: Size, dtype: DTypeLike) -> Value:
        """A size, open or not, as a scalar."""
        if isinstance(size, int):
            return const(size, dtype)
        return self.cast(self.reshape(prim.Sizes((size,))(), ()), dtype)

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        return self.raw(x) if x.dtype == dtypes.as_dtype(dtype) else prim.Cast(dtype)(x)

    def bitcast(self, x: Value, dtype: DTypeLike) -> Value:
        return prim.Bitcast(dtype)(x)

    def min(self, x: Operand, y: Operand) -> Value:
        return _apply(prim.Min(), x, y)

    def max(self, x: Operand, y: Operand) -> Value:
        return _apply(prim.Max(), x, y)

    def clamp(self, x: Value, low: Operand, high: Operand) -> Value:
        return self.min(self.max(x, low), high)

    def saturate(self, x: Value, dtype: DTypeLike) -> Value:
        """Convert integers to another integer dtype without wrapping."""
        (low, high), (least, most) = dtypes.int_range(dtype), dtypes.int_range(x.dtype)
        x = self.max(x, low) if low > least else x
        return self.cast(self.min(x, high) if high < most else x, dtype)

    def abs(self, x: Value) -> Value:
        return prim.Abs()(x)

    def sqrt(self, x: Value) -> Value:
        return prim.Sqrt()(x)

    def clz(self, x: Value) -> Value:
        return prim.Clz()(x)

    def round(self, x: Value, mode: RoundMode) -> Value:
        return prim.Round(mode)(x)

    def fma(self, x: Operand, y: Operand, z: Operand) -> Value:
        return _apply(prim.Fma(), x, y, z)

    def mulh_round(self, x: Operand, y: Operand) -> Value:
        return _apply(prim.MulhRound(), x, y)

    def shr_round(self, x: Operand, count: Operand) -> Value:
        return _apply(prim.ShrRound(), x, count)

    def eq(self, x: Operand, y: Operand) -> Value:
        return _apply(prim.Compare("eq"), x, y)

    def ne(self, x: Operand, y: Operand) -> Value:
        return _apply(prim.Compare("ne"), x, y)

    def lt(self, x: Operand, y: Operand) -> Value:
        return _apply(prim.Compare("lt"), x, y)

    def le(self, x: Operand, y: Operand) -> Value:
        return _apply(prim.Compare("le"), x, y)

    def gt(self, x: Operand, y: Operand) -> Value:
        return self.lt(y, x)

    def ge(self, x: Operand, y: Operand) -> Value:
        return self.le(y, x)

    def select(self, condition: Value, x: Operand, y: Operand) -> Value:
        return prim.Select()(condition, *_alike(x, y))

    def lut(self, index: Value, table: ArrayLike | Value) -> Value:
        return prim.Lut()(index, table if isinstance(table, Value) else const(table))

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        return x if tuple(shape) == x.shape else prim.Reshape(shape)(x)

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        return x if list(axes) == list(range(x.rank)) else prim.Transpose(axes)(x)

    def broadcast(self, x: Value, shape: Sequence[Size]) -> Value:
        return x if tuple(shape) == x.shape else prim.Broadcast(shape)(x)

    def slice(self, x: Value, axis: int, start: Size, size: Size, step: int = 1) -> Value:
        """`size` entries of one axis."""
        axis = dims.normalize_axis(axis, x.rank)
        starts: list[Size] = [0] * x.rank
        sizes, steps = list(x.shape), [1] * x.rank
        starts[axis], sizes[axis], steps[axis] = start, size, step
        return prim.Slice(starts, sizes, steps)(x)

    def pad(self, x: Value, widths: Sequence[Sequence[Size]], fill: Operand) -> Value:
        if len(widths) == x.rank and all(tuple(pair) == (0, 0) for pair in widths):
            return x
        return prim.Pad(widths)(x, as_value(fill, x.dtype))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return prim.Concat(axis)(*parts)

    def gather(self, x: Value, indices: Operand, axis: int) -> Value:
        return prim.Gather(axis)(x, as_value(indices, INT32))

    def scatter(
        self, x: Value, indices: Operand, updates: Value, axis: int, combine: Combination = "none"
    ) -> Value:
        return prim.Scatter(axis, combine)(x, as_value(indices, INT32), updates)

    def reduce(
        self, kind: Reduction, x: Value, axes: Sequence[int], dtype: DTypeLike | None = None
    ) -> Value:
        """Combine along `axes`, which stay with size 1. Widening by `dtype` costs nothing."""
        ordered = sorted({dims.normalize_axis(axis, x.rank) for axis in axes})
        return prim.Reduce(kind, ordered, x.dtype if dtype is None else dtype)(x)

    def reduce_window(
        self,
        kind: Reduction,
        x: Value,
        size: Sequence[int],
        strides: Sequence[int] = (1, 1),
        dilation: Sequence[int] = (1, 1),
        dtype: DTypeLike | None = None,
    ) -> Value:
        wide = x.dtype if dtype is None else dtype
        return prim.ReduceWindow(kind, wide, size, strides, dilation)(x)

    def conv(
        self,
        x: Value,
        w: Value,
        x_zero: Operand = 0,
        w_zero: Operand = 0,
        *,
        strides: Sequence[int] = (1, 1),
        padding: Sequence[Size] = (0, 0, 0, 0),
        dilation: Sequence[int] = (1, 1),
        groups: int = 1,
        dtype: DTypeLike | None = None,
    ) -> Value:
        op = prim.Conv(_accumulator(x, dtype), strides, padding, dilation, groups)
        return op(x, w, as_value(x_zero, x.dtype), as_value(w_zero, w.dtype))

    def matmul(
        self,
        x: Value,
        w: Value,
        x_zero: Operand = 0,
        w_zero: Operand = 0,
        *,
        dtype: DTypeLike | None = None,
    ) -> Value:
        op = prim.MatMul(_accumulator(x, dtype))
        return op(x, w, as_value(x_zero, x.dtype), as_value(w_zero, w.dtype))

    def scan(
        self,
        step: ScanStep,
        carries: Sequence[Value],
        sequences: Sequence[Value] = (),
        invariants: Sequence[Value] = (),
        *,
        length: Size | None = None,
        reverse: bool = False,
        conditional: bool = False,
    ) -> tuple[list[Value], list[Value]]:
        """Loop over the first axis of `sequences`. Return the last carries and stacked outputs.

        `step` may use constants freely; any other outside value must be among `invariants`.
        A `conditional` loop has no outputs, and ends early once its first carry is false.
        """
        inner = (
            [Value(value.type) for value in carries],
            [Value(Tensor(value.shape[1:], value.type.element)) for value in sequences],
            [Value(value.type) for value in invariants],
        )
        seen = [
            outer if outer.data is not None else stand_in
            for outer, stand_in in zip(invariants, inner[2], strict=True)
        ]
        following, outputs = step(list(inner[0]), list(inner[1]), seen)
        body = Graph([value for group in inner for value in group], [*following, *outputs])
        count = sequences[0].shape[0] if length is None else length
        steps = "unused steps" if conditional else None
        op = prim.Scan(body, count, len(carries), len(sequences), reverse, steps)
        results = list(op.apply(*carries, *sequences, *invariants))
        return results[: len(carries)], results[len(carries) :]


def _accumulator(x: Value, dtype: DTypeLike | None) -> DType:
    if dtype is not None:
        return dtypes.as_dtype(dtype)
    return x.dtype if x.dtype.kind == "f" else INT32

"""Elementwise primitives. Operands broadcast, integers wrap, and every input has a result."""

from typing import ClassVar, Literal

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import BOOL, FLOAT16, FLOAT32, INT16, INT32, Array, DType
from qnn.ir import Tensor, broadcast, define_op, dims
from qnn.op.prim.base import Primitive
from qnn.op.support.checks import require, require_arithmetic, require_dtype

_KINDS = {"b": "bool", "i": "signed integers", "u": "unsigned integers", "f": "floats"}


class Elementwise(Primitive):
    """A primitive whose every result element depends on one element of each operand."""

    __slots__ = ()
    kinds: ClassVar[str] = "iuf"

    def common(self, x: Tensor, *others: Tensor) -> Tensor:
        if x.dtype.kind not in self.kinds:
            require(False, "x", x, " or ".join(_KINDS[kind] for kind in self.kinds))
        if x.dtype == FLOAT16 and not isinstance(self, Select):
            require_arithmetic("x", x)
        for other in others:
            if other.dtype != x.dtype:
                require(False, "an operand", other, f"{x.dtype}, like the first")
        shape = broadcast(x.shape, *[other.shape for other in others])
        return x if shape == x.shape and x.qtype is None else Tensor(shape, x.dtype)


class Unary(Elementwise):
    __slots__ = ()

    def infer(self, x: Tensor) -> Tensor:
        return self.common(x)


class Binary(Elementwise):
    __slots__ = ()
    function: ClassVar[np.ufunc]

    def infer(self, x: Tensor, y: Tensor) -> Tensor:
        return self.common(x, y)

    def evaluate(self, x: Array, y: Array) -> Array:
        return np.asarray(self.function(x, y))


@define_op("prim.add")
@attrs.frozen
class Add(Binary):
    """x + y."""

    function = np.add


@define_op("prim.sub")
@attrs.frozen
class Sub(Binary):
    """x - y."""

    function = np.subtract


@define_op("prim.mul")
@attrs.frozen
class Mul(Binary):
    """x * y."""

    function = np.multiply


@define_op("prim.div")
@attrs.frozen
class Div(Binary):
    """x / y. Integers truncate toward zero, and give 0 where y is 0."""

    def evaluate(self, x: Array, y: Array) -> Array:
        if x.dtype.kind == "f":
            return np.asarray(x / y)
        floored, rest = np.divmod(x, y)
        return np.asarray(floored + ((rest != 0) & ((x < 0) != (y < 0))).astype(x.dtype))


@define_op("prim.min")
@attrs.frozen
class Min(Binary):
    """y if y < x, else x. So a NaN passes through x, and not through y."""

    def evaluate(self, x: Array, y: Array) -> Array:
        return np.where(y < x, y, x) if x.dtype.kind == "f" else np.asarray(np.minimum(x, y))


@define_op("prim.max")
@attrs.frozen
class Max(Binary):
    """y if y > x, else x. So a NaN passes through x, and not through y."""

    def evaluate(self, x: Array, y: Array) -> Array:
        return np.where(y > x, y, x) if x.dtype.kind == "f" else np.asarray(np.maximum(x, y))


@define_op("prim.and")
@attrs.frozen
class And(Binary):
    """Bitwise and."""

    kinds = "biu"
    function = np.bitwise_and


@define_op("prim.or")
@attrs.frozen
class Or(Binary):
    """Bitwise or."""

    kinds = "biu"
    function = np.bitwise_or


@define_op("prim.xor")
@attrs.frozen
class Xor(Binary):
    """Bitwise exclusive or."""

    kinds = "biu"
    function = np.bitwise_xor


@define_op("prim.shl")
@attrs.frozen
class Shl(Binary):
    """x << y. A count that is negative, or the width or more, shifts every bit out."""

    kinds = "iu"
    function = np.left_shift


@define_op("prim.shr")
@attrs.frozen
class Shr(Binary):
    """x >> y, flooring. A count that is negative, or the width or more, shifts every bit out."""

    kinds = "iu"
    function = np.right_shift


@define_op("prim.mulh_round")
@attrs.frozen
class MulhRound(Binary):
    """The fixed-point product (x*y + 2^(n-2)) >> (n-1) of n-bit words, n = 16 or 32, saturated."""

    def infer(self, x: Tensor, y: Tensor) -> Tensor:
        require_dtype("x", x, INT16, INT32)
        return self.common(x, y)

    def evaluate(self, x: Array, y: Array) -> Array:
        point = 8 * x.itemsize - 1
        product = (x.astype(np.int64) * y + (1 << (point - 1))) >> point
        return np.asarray(np.minimum(product, dtypes.qmax(x.dtype))).astype(x.dtype)


@define_op("prim.shr_round")
@attrs.frozen
class ShrRound(Binary):
    """x / 2^y, ties away from zero. The count is clamped to [0, width - 1]."""

    kinds = "i"

    def evaluate(self, x: Array, y: Array) -> Array:
        count = np.clip(y, 0, 8 * x.itemsize - 1)
        mask = ~(x.dtype.type(-1) << count)
        rounds_up = (x & mask) > (mask >> 1) + (x < 0).astype(x.dtype)
        return np.asarray((x >> count) + rounds_up.astype(x.dtype))


@define_op("prim.cmp")
@attrs.frozen
class Compare(Binary):
    """A comparison, giving bool. Only `ne` holds for a NaN."""

    kinds = "biuf"
    relation: Literal["eq", "ne", "lt", "le"]

    def infer(self, x: Tensor, y: Tensor) -> Tensor:
        known = self.relation in ("eq", "ne", "lt", "le")
        require(known, "relation", self.relation, "eq, ne, lt or le")
        return Tensor(self.common(x, y).shape, BOOL)

    def evaluate(self, x: Array, y: Array) -> Array:
        return np.asarray(getattr(x, f"__{self.relation}__")(y))


@define_op("prim.select")
@attrs.frozen
class Select(Elementwise):
    """x where the condition holds, else y."""

    kinds = "biuf"

    def infer(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        require_dtype("condition", condition, BOOL)
        return Tensor(broadcast(condition.shape, self.common(x, y).shape), x.dtype)

    def evaluate(self, condition: Array, x: Array, y: Array) -> Array:
        return np.where(condition, x, y)


@define_op("prim.cast")
@attrs.frozen
class Cast(Unary):
    """Convert. Integers wrap; floats truncate to integers and saturate, and NaN gives 0."""

    dtype: DType = attrs.field(converter=dtypes.as_dtype)

    def infer(self, x: Tensor) -> Tensor:
        if FLOAT16 in (ends := {x.dtype, self.dtype}):
            require(ends <= {FLOAT16, FLOAT32}, "x", x, "float32 to make float16, or the reverse")
        return Tensor(x.shape, self.dtype)

    def evaluate(self, x: Array) -> Array:
        if x.dtype.kind != "f" or self.dtype.kind not in "iu":
            return x.astype(self.dtype)
        low, high = dtypes.int_range(self.dtype)
        above = x >= float(high + 1)
        inside = np.where(above | np.isnan(x), 0, np.maximum(x, float(low))).astype(self.dtype)
        return np.where(above, self.dtype.type(high), inside)


@define_op("prim.bitcast")
@attrs.frozen
class Bitcast(Unary):
    """The same bits as another dtype of the same width."""

    dtype: DType = attrs.field(converter=dtypes.as_dtype)

    def infer(self, x: Tensor) -> Tensor:
        fits = x.dtype.itemsize == self.dtype.itemsize and BOOL not in (x.dtype, self.dtype)
        require(fits, "x", x, f"numbers as wide as {self.dtype}")
        return Tensor(x.shape, self.dtype)

    def evaluate(self, x: Array) -> Array:
        return x.view(self.dtype)


RoundMode = Literal["even", "away", "floor", "ceil", "trunc"]
_ROUND = {"even": np.rint, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc}


@define_op("prim.round")
@attrs.frozen
class Round(Unary):
    """Round a float to a whole float. `even` and `away` say where ties go."""

    kinds = "f"
    mode: RoundMode

    def infer(self, x: Tensor) -> Tensor:
        require(self.mode in (*_ROUND, "away"), "mode", self.mode, f"away, {', '.join(_ROUND)}")
        return self.common(x)

    def evaluate(self, x: Array) -> Array:
        if self.mode == "away":
            return dtypes.round_away_from_zero(x)
        return np.asarray(_ROUND[self.mode](x))


@define_op("prim.abs")
@attrs.frozen
class Abs(Unary):
    """|x|. The least integer wraps to itself."""

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.abs(x))


@define_op("prim.sqrt")
@attrs.frozen
class Sqrt(Unary):
    """The correctly rounded square root."""

    kinds = "f"

    def evaluate(self, x: Array) -> Array:
        return np.asarray(np.sqrt(x))


@define_op("prim.clz")
@attrs.frozen
class Clz(Unary):
    """The number of leading zero bits."""

    kinds = "iu"

    def evaluate(self, x: Array) -> Array:
        bits = x.view(f"u{x.itemsize}")
        count = np.full(x.shape, 8 * x.itemsize, x.dtype)
        for position in range(8 * x.itemsize):
            count -= (bits >> position) != 0
        return count


@define_op("prim.fma")
@attrs.frozen
class Fma(Elementwise):
    """x*y + z in float32, rounded once."""

    def infer(self, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
        require_dtype("x", x, FLOAT32)
        return self.common(x, y, z)

    def evaluate(self, x: Array, y: Array, z: Array) -> Array:
        product, addend = x.astype(np.float64) * y, z.astype(np.float64)
        total = np.asarray(product + addend)
        # Round the float64 sum to odd, so that narrowing it is not a second rounding.
        part = total - product
        error = (product - (total - part)) + (addend - part)
        inexact_and_even = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
        step = np.where((error > 0) == (total > 0), 1, -1) * inexact_and_even
        return np.asarray(total.view(np.int64) + step).view(np.float64).astype(np.float32)


@define_op("prim.lut")
@attrs.frozen
class Lut(Elementwise):
    """table[x], for a one-dimensional table. The index is clamped to the table."""

    def infer(self, x: Tensor, table: Tensor) -> Tensor:
        require(x.dtype.kind in "iu", "x", x, "integers")
        has_entries = table.rank == 1 and dims.may_be_at_most(1, table.shape[0])
        require(has_entries, "table", table, "a list of entries")
        return Tensor(x.shape, table.dtype)

    def evaluate(self, x: Array, table: Array) -> Array:
        last = min(len(table) - 1, dtypes.qmax(x.dtype))
        return np.asarray(table[np.clip(x, 0, last).astype(np.intp)])

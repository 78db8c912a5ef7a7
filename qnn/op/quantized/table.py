"""Functions of one 8- or 16-bit value, computed by looking them up."""

import math
from collections.abc import Callable

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import INT16, INT32, Array, DType
from qnn.ir import Op, QType, Tensor, Value, const, define_op
from qnn.op import nn
from qnn.op.builder import Builder, Declined, qtype_of
from qnn.op.lowering import lowering
from qnn.op.quantized.layers.linear import NARROW
from qnn.op.support import interpolation
from qnn.op.support.checks import own_qtype, per_tensor, require, require_qtype

#: An interpolated table samples int16 at every 128th value, and once more at 32768.
KNOTS = 513

_erf = np.vectorize(math.erf, otypes=[np.float64])

FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "abs": np.abs,
    "cos": np.cos,
    "elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "erf": _erf,
    "exp": np.exp,
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "log": lambda x: np.log(np.maximum(x, 0)),
    "rsqrt": lambda x: 1 / np.sqrt(np.maximum(x, 0)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sin": np.sin,
    "softplus": lambda x: np.logaddexp(x, 0),
    "sqrt": lambda x: np.sqrt(np.maximum(x, 0)),
    "swish": lambda x: x / (1 + np.exp(-x)),
    "tanh": np.tanh,
}
#: The float op that each function is.
FLOAT_OPS: dict[str, Op] = {
    "abs": nn.Abs(), "cos": nn.Cos(), "elu": nn.Elu(), "erf": nn.Erf(), "exp": nn.Exp(),
    "gelu": nn.Gelu(), "gelu_tanh": nn.Gelu(approximate=True), "hard_swish": nn.HardSwish(),
    "log": nn.Log(), "rsqrt": nn.Rsqrt(), "sigmoid": nn.Sigmoid(), "sin": nn.Sin(),
    "softplus": nn.Softplus(), "sqrt": nn.Sqrt(), "swish": nn.Silu(), "tanh": nn.Tanh(),
}  # fmt: skip


def every_integer(dtype: DType) -> Array:
    """All the values of an 8- or 16-bit dtype, in the order of a table's entries."""
    low, high = dtypes.int_range(dtype)
    return np.arange(low, high + 1).astype(dtype)


@define_op("qnn.lookup")
@attrs.frozen
class Lookup(Op):
    """The entry of `table` for each x, whose type is `domain`. The result has the table's type.

    The table has an entry for each integer of x, from the least up. For int16 it may instead
    have 513 int16 entries, between which the op interpolates as TFLite does.
    """

    domain: QType

    def infer(self, x: Tensor, table: Tensor) -> Tensor:
        require(per_tensor("x", x, *NARROW) == self.domain, "x", x, repr(self.domain))
        entries = 256**x.dtype.itemsize
        sparse = x.dtype == table.dtype == INT16 and table.shape == (KNOTS,)
        require(sparse or table.shape == (entries,), "table", table, f"{entries} entries")
        require(table.channel_axis is None, "table", table, "one scale and zero point")
        return Tensor(x.shape, table.element)

    def reference(self, x: Array, table: Array) -> Array:
        spacing = 128 if len(table) == KNOTS else 1
        knots = dtypes.qmin(self.domain.dtype) + spacing * np.arange(len(table))
        return np.asarray(np.interp(x, self.domain.to_real(knots), table))


@lowering(Lookup)
def index_from_least(b: Builder, op: Lookup, x: Value, table: Value) -> Value | Declined:
    if table.shape == (KNOTS,):
        if table.data is None:
            return b.decline("an interpolated table must be a constant")
        return b.cast(interpolation.look_up(b, b.cast(x, INT32), table.data), INT16)
    if x.dtype.kind == "i":
        x = b.bitcast(x, f"u{x.dtype.itemsize}") ^ -dtypes.qmin(x.dtype)
    return b.lut(x, b.raw(table))


@define_op("qnn.unary")
@attrs.frozen
class Unary(Op):
    """The value of type `out` nearest to a named function of x, which has 8 or 16 bits.

    `sqrt`, `rsqrt` and `log` take a negative x as zero.
    """

    free_output = True
    function: str
    out: QType

    def infer(self, x: Tensor) -> Tensor:
        require(self.function in FUNCTIONS, "function", repr(self.function), ", ".join(FUNCTIONS))
        return _result(x, self.out)

    def reference(self, x: Array) -> Array:
        with np.errstate(all="ignore"):
            return FUNCTIONS[self.function](x)

    def in_float(self) -> Op:
        return FLOAT_OPS[self.function]


def _result(x: Tensor, out: QType) -> Tensor:
    per_tensor("x", x, *NARROW)
    require_qtype("out", out)
    require(out.channels is None, "out", out, "one scale and zero point")
    return Tensor(x.shape, out)


@lowering(Unary)
def tabulate(b: Builder, op: Unary, x: Value) -> Value:
    reals = op.reference(qtype_of(x).to_real(every_integer(x.dtype)))
    return lookup(x, const(op.out.from_real(reals), op.out))


def lookup(x: Value, table: Value) -> Value:
    """Map each integer of an 8- or 16-bit x to its entry of `table`, the least to the first."""
    return Lookup(own_qtype(Lookup, x))(x, table)


def unary(x: Value, function: str, out: QType) -> Value:
    """Apply a function such as "exp", "rsqrt" or "gelu" to an 8- or 16-bit x, through a table."""
    return Unary(function, out)(x)

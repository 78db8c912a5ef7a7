"""The `b` that a lowering is handed: primitives, and the steps that quantized ops share."""

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qnn.dtypes import INT32, INT64
from qnn.errors import GraphError
from qnn.ir import QType, Value, retype
from qnn.op import rounding as rules
from qnn.op.prim.builder import PrimitiveBuilder
from qnn.op.rounding import Rounding
from qnn.target import find_target


@attrs.frozen
class Declined:
    """A rule's answer when it does not apply."""

    reason: str


def qtype_of(x: Value) -> QType:
    """The QType of a value that a type rule has already found to be quantized."""
    if x.qtype is None:
        raise GraphError(f"{x} has no QType")
    return x.qtype


@attrs.define(unsafe_hash=True)
class Builder(PrimitiveBuilder):
    """Builds the replacement of one node."""

    #: The target being compiled for, or None for the interpreter.
    target: str | None = None
    #: Whether native code is being made.
    is_native: bool = attrs.field(default=False, kw_only=True)

    def decline(self, reason: str) -> Declined:
        """Return this from a rule to let the next rule try."""
        return Declined(reason)

    def centered(self, x: Value, dtype: DTypeLike | None = None) -> Value:
        """x less its zero point: int32, or int64 where 32 bits could wrap."""
        zero = qtype_of(x).parameters(x.shape)[1]
        if dtype is None:
            fits = x.dtype.itemsize < 4 or (x.dtype == INT32 and not zero.any())
            dtype = INT32 if fits else INT64
        wide = self.cast(x, dtype)
        return wide - zero if zero.any() else wide

    def multiply(
        self, x: Value, ratio: ArrayLike, rounding: Rounding = Rounding.HALF_AWAY
    ) -> Value:
        """Round int32 or int64 `x` times `ratio`. The result is int64 unless int32 must fit."""
        return rules.multiply(x, ratio, 1.0, rounding)

    def rescale(
        self, x: Value, scale: ArrayLike, out: QType, rounding: Rounding = Rounding.HALF_AWAY
    ) -> Value:
        """Turn int32 or int64 `x`, which stands for `x * scale`, into a value of type `out`."""
        scales = out.scales(x.rank)
        if rounding is Rounding.FLOAT64_AWAY and out.dtype.itemsize < 4 and not self._has_doubles:
            steps = rules.float64_in_integers(x, scale, scales, 256**out.dtype.itemsize)
            if steps is not None:
                return self.narrow(steps, out)
        return self.narrow(rules.multiply(x, scale, scales, rounding), out)

    @property
    def _has_doubles(self) -> bool:
        """Whether the target surely computes float64 in hardware. "generic" may be any CPU."""
        return self.target not in (None, "generic") and not find_target(self.target or "").small

    def narrow(self, steps: Value, out: QType) -> Value:
        """Add the zero point of `out` to int32 or int64 `steps`, saturating."""
        if out.dtype.itemsize >= steps.dtype.itemsize:
            steps = self.cast(steps, INT64)
        zero = out.parameters(steps.shape)[1]
        low, high = out.range
        steps = self.clamp(steps, np.asarray(low - zero), np.asarray(high - zero))
        return retype(self.cast(steps + zero if zero.any() else steps, out.dtype), out)

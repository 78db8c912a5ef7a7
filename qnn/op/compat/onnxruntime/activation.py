"""Activations whose tables ONNX Runtime fills in float32."""

from typing import Literal

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, Array
from qnn.ir import Op, QType, Tensor, Value, const, define_op
from qnn.op import prim
from qnn.op.builder import Builder, qtype_of
from qnn.op.compat.onnxruntime.steps import nearest, scale_of
from qnn.op.lowering import lowering
from qnn.op.quantized.table import Unary, every_integer, lookup
from qnn.op.runtimes import ONNXRUNTIME
from qnn.op.support.checks import require


@attrs.frozen
class _Rational:
    """x * P(x^2) / Q(x^2), for x clamped to `limit`. The highest degree comes first."""

    limit: float
    numerator: tuple[float, ...]
    denominator: tuple[float, ...]

    def __call__(self, x: Array) -> Array:
        x = np.clip(x, -self.limit, self.limit)

        def horner(coefficients: tuple[float, ...]) -> Array:
            total = np.full_like(x, coefficients[0])
            for coefficient in coefficients[1:]:
                total = prim.Fma().evaluate(total, x * x, np.array(coefficient, FLOAT32))
            return total

        return np.asarray(horner(self.numerator) * x / horner(self.denominator))


#: The sigmoid less one half. These are Eigen's coefficients, which ONNX Runtime uses.
_SIGMOID = _Rational(
    18,
    (4.37031012579801e-11, 1.15627324459942e-07, 6.08574864600143e-05)
    + (8.51377133304701e-03, 2.48287947061529e-01),
    (6.10247389755681e-13, 5.76102136993427e-09, 6.29106785017040e-06)
    + (1.70198817374094e-03, 1.16817656904453e-01, 9.93151921023180e-01),
)
_TANH = _Rational(
    9,
    (-2.76076847742355e-16, 2.00018790482477e-13, -8.60467152213735e-11, 5.12229709037114e-08)
    + (1.48572235717979e-05, 6.37261928875436e-04, 4.89352455891786e-03),
    (1.19825839466702e-06, 1.18534705686654e-04, 2.26843463243900e-03, 4.89352518554385e-03),
)


@define_op("qnn.squash")
@attrs.frozen
class Squash(Op):
    """The sigmoid or tanh of an 8- or 16-bit x, by ONNX Runtime's float32 approximation."""

    arithmetic = ONNXRUNTIME
    free_output = True
    function: Literal["sigmoid", "tanh"]
    out: QType

    def infer(self, x: Tensor) -> Tensor:
        known = self.function in ("sigmoid", "tanh")
        require(known, "function", repr(self.function), "sigmoid or tanh")
        return Unary(self.function, self.out).infer(x)

    def reference(self, x: Array) -> Array:
        return Unary(self.function, self.out).reference(x)

    def in_float(self) -> Op:
        return Unary(self.function, self.out).in_float()


@lowering(Squash)
def tabulate_rational(b: Builder, op: Squash, x: Value) -> Value:
    qtype = qtype_of(x)
    with np.errstate(over="ignore"):
        reals = (every_integer(x.dtype).astype(FLOAT32) - qtype.zero_point) * scale_of(qtype)
    results = _TANH(reals) if op.function == "tanh" else np.clip(_SIGMOID(reals) + 0.5, 0, 1)
    return lookup(x, const(nearest(results, op.out), op.out))

"""What the float ops share."""

from typing import ClassVar

from qnn.dtypes import FLOAT32, FLOAT64, DType
from qnn.ir import Op, Tensor, broadcast
from qnn.op.support.checks import require_dtype

FLOATS = (FLOAT32, FLOAT64)


def require_like(x: Tensor, **others: Tensor | None) -> None:
    """Require x to be float, and each of the others that is given to have its dtype."""
    require_dtype("x", x, *FLOATS)
    for role, other in others.items():
        if other is not None:
            require_dtype(role, other, x.dtype)


class Unary(Op):
    """A function of each element of a float tensor."""

    __slots__ = ()
    dtypes: ClassVar[tuple[DType, ...]] = FLOATS

    def infer(self, x: Tensor) -> Tensor:
        require_dtype("x", x, *self.dtypes)
        return x


class Transcendental(Unary):
    """A function that is approximated, for float32 only."""

    __slots__ = ()
    dtypes = (FLOAT32,)


class Binary(Op):
    """A function of the elements of two float tensors, which broadcast."""

    __slots__ = ()

    def infer(self, x: Tensor, y: Tensor) -> Tensor:
        require_like(x, y=y)
        return Tensor(broadcast(x.shape, y.shape), x.dtype)


class Composite(Op):
    """An op whose lowering is made of moves and float layers, which quantization works on."""

    __slots__ = ()

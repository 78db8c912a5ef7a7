"""What type rules ask of their operands. Each failure names the operand and what it takes."""

from qnn.dtypes import FLOAT16, DType
from qnn.errors import GraphError
from qnn.ir import Op, QType, Tensor, Value


def require(condition: object, role: str, got: object, takes: str) -> None:
    if not condition:
        raise GraphError(f"{role} is {got}; takes {takes}")


def require_rank(role: str, operand: Tensor, rank: int, layout: str = "") -> None:
    require(operand.rank == rank, role, operand, f"rank {rank} {layout}".strip())


def require_dtype(role: str, operand: Tensor, *dtypes: DType) -> None:
    if operand.dtype not in dtypes:
        require(False, role, operand, " or ".join(dtype.name for dtype in dtypes))


def require_float(role: str, operand: Tensor) -> None:
    require(operand.dtype.kind == "f", role, operand, "a float tensor")


def require_qtype(role: str, given: object, *, narrow: bool = False) -> None:
    """Only if `narrow` may it have blocks, or less than 8 bits."""
    require(isinstance(given, QType), role, given, "a QType")
    plain = isinstance(given, QType) and given.bits >= 8 and given.block is None
    require(narrow or plain, role, given, "8 bits or more and no blocks; requantize afterwards")


def any_quantized(role: str, operand: Tensor) -> QType:
    """Return the operand's QType, which may have blocks."""
    if operand.qtype is None:
        raise GraphError(f"{role} is {operand}; takes a quantized tensor (one with a QType)")
    return operand.qtype


def quantized(role: str, operand: Tensor, *dtypes: DType) -> QType:
    """Return the operand's QType, whose dtype must be among `dtypes` if any are given."""
    qtype = any_quantized(role, operand)
    require(qtype.block is None, role, operand, "no blocks, unlike qnn.op.blocked_dense")
    if dtypes:
        require_dtype(role, operand, *dtypes)
    return qtype


def per_tensor(role: str, operand: Tensor, *dtypes: DType) -> QType:
    """Like `quantized`, for an operand that must have one scale and one zero point."""
    qtype = quantized(role, operand, *dtypes)
    require(qtype.channels is None, role, operand, "one scale and zero point for the whole tensor")
    return qtype


def own_qtype(op: type[Op], x: Value) -> QType:
    """The QType of x, as the default of an op's `out`."""
    if not isinstance(x, Value) or x.qtype is None:
        got = x.type if isinstance(x, Value) else f"a {type(x).__name__}"
        raise GraphError(f"{op.name}: x is {got}; takes a quantized tensor (one with a QType)")
    return x.qtype


def require_arithmetic(role: str, x: Tensor) -> None:
    require(x.dtype != FLOAT16, role, x, "float16 only once it is cast to float32")

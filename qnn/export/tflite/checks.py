"""What the operators' kernels ask of their tensors."""

from qnn.dtypes import FLOAT32, INT8, INT16, UINT8, DType
from qnn.errors import GraphError
from qnn.export.tflite.builtin import need
from qnn.ir import Op, Tensor, Value
from qnn.op.rounding import Rounding
from qnn.op.runtimes import TFLITE, arithmetic_of, covers

KERNEL_DTYPES = (FLOAT32, INT8, UINT8, INT16)
OTHER_ARITHMETIC = 'it does not follow the arithmetic of TFLite; quantize with arithmetic="tflite"'


def follows_tflite(op: Op, *roundings: Rounding) -> None:
    """Require a quantized op to round as its kernel does: twice, unless others are named."""
    rounding = getattr(op, "rounding", Rounding.TFLITE_DOUBLE)
    known = rounding in (roundings or [Rounding.TFLITE_DOUBLE])
    if op.name.startswith("qnn.") and not (known and covers(TFLITE, arithmetic_of(op))):
        raise GraphError(OTHER_ARITHMETIC)


def of_one_dtype(*tensors: Tensor | Value, dtypes: tuple[DType, ...] = KERNEL_DTYPES) -> None:
    """Floats, or integers with one scale each."""
    names = ", ".join(map(str, dtypes))
    need(tensors[0].dtype in dtypes, f"one of {names}")
    need(len({x.dtype for x in tensors}) == 1, "one dtype for its operands and its result")
    for x in tensors:
        need(x.dtype == FLOAT32 or (x.qtype and not x.qtype.channels), "tensors with one scale")
        need(x.dtype != INT16 or not (x.qtype and x.qtype.zero_point), "int16 with zero point 0")

"""Whose arithmetic an op follows. It is derived from the op's attrs, and is not stored itself."""

from qnn.errors import GraphError
from qnn.ir import Op
from qnn.op.rounding import Rounding

ONNXRUNTIME, TFLITE, TFLITE_MICRO = ARITHMETICS = ("onnxruntime", "tflite", "tflite-micro")

_BY_ROUNDING = {Rounding.FLOAT32_EVEN: ONNXRUNTIME, Rounding.TFLITE_DOUBLE: TFLITE}
_BY_KERNEL = {"litert": TFLITE, "tflite-micro": TFLITE_MICRO}


def arithmetic_of(op: Op) -> str | None:
    """The runtime whose integers an op gives, or None if the op's own attrs say all."""
    return op.arithmetic or _BY_ROUNDING.get(getattr(op, "rounding", Rounding.HALF_AWAY))


def of_kernel(kernel: str | None) -> str | None:
    return _BY_KERNEL.get(kernel or "")


def of_rescale(rounding: Rounding) -> str | None:
    """TFLite has two more rules, which it uses only for the sums of layers."""
    return TFLITE if rounding in (Rounding.TFLITE_INT16, Rounding.FLOAT64_AWAY) else None


def rounding_of(arithmetic: str) -> Rounding:
    return next(rule for rule, owner in _BY_ROUNDING.items() if covers(owner, arithmetic))


def covers(registered: str | None, arithmetic: str | None) -> bool:
    """Whether a rule registered for one arithmetic serves another. tflite-micro is a TFLite."""
    return registered in (None, arithmetic) or (registered, arithmetic) == (TFLITE, TFLITE_MICRO)


def check_arithmetic(caller: str, arithmetic: str | None) -> None:
    if arithmetic is not None and arithmetic not in ARITHMETICS:
        known = ", ".join(ARITHMETICS)
        raise GraphError(f"{caller}: arithmetic is {arithmetic!r}; expected one of {known}")

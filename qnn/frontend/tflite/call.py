"""What a converter is handed: one operator, with its operands already converted."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import attrs
import tflite

from qnn.dtypes import Array, DType
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.tflite.model import Operator, TensorInfo
from qnn.frontend.tflite.state import Variables
from qnn.ir import QType, Shape, Size, Tensor, Value
from qnn.op import window
from qnn.op.builder import Builder
from qnn.op.clipping import Clip
from qnn.transform.canonicalization import constant_value

#: The real range of each fused activation that clamps.
ACTIVATION_RANGES = {
    tflite.ActivationFunctionType.NONE: (-math.inf, math.inf),
    tflite.ActivationFunctionType.RELU: (0.0, math.inf),
    tflite.ActivationFunctionType.RELU_N1_TO_1: (-1.0, 1.0),
    tflite.ActivationFunctionType.RELU6: (0.0, 6.0),
}

b = Builder()


def dtype_of(tensor: TensorInfo) -> DType:
    if tensor.dtype is None:
        raise UnsupportedError(f"tensor {tensor.name!r} has the type {tensor.type_name}")
    return tensor.dtype


def type_of(tensor: TensorInfo, shape: Sequence[Size] | None = None) -> Tensor:
    """The tensor's declared type, or that type under another shape."""
    return Tensor(tensor.shape if shape is None else shape, tensor.qtype or dtype_of(tensor))


@attrs.frozen
class Call:
    """Errors raised while converting need not name the operator: the importer does."""

    operator: Operator
    #: Whose integers to reproduce: "litert" or "tflite-micro".
    reference: str
    value_of: Callable[[TensorInfo], Value]
    variables: Variables

    @property
    def name(self) -> str:
        return self.operator.name

    @property
    def micro(self) -> bool:
        return self.reference == "tflite-micro"

    def tensor(self, index: int) -> TensorInfo:
        """What the file declares of an input."""
        tensor = self.operator.inputs[index] if index < len(self.operator.inputs) else None
        if tensor is None:
            raise ModelError(f"input {index} is missing")
        return tensor

    def has_input(self, index: int) -> bool:
        return index < len(self.operator.inputs) and self.operator.inputs[index] is not None

    def input(self, index: int = 0) -> Value:
        return self.value_of(self.tensor(index))

    def optional(self, index: int) -> Value | None:
        return self.input(index) if self.has_input(index) else None

    def inputs(self) -> list[Value]:
        return [self.input(index) for index in range(len(self.operator.inputs))]

    def constant(self, index: int) -> Array:
        """The stored numbers of an input that must be known before the model runs."""
        data = constant_value(self.input(index))
        if data is None:
            self.unsupported(f"input {index} is computed at run time; expected a constant")
        return data

    def ints(self, index: int) -> tuple[int, ...]:
        """A constant input of integers, flattened."""
        data = self.constant(index)
        self.require(data.dtype.kind in "iu", f"input {index} is {data.dtype}; expected integers")
        return tuple(data.ravel().tolist())

    def output(self, index: int = 0) -> TensorInfo:
        """What the file declares of an output."""
        self.require(index < len(self.operator.outputs), f"output {index} is missing")
        return self.operator.outputs[index]

    def out_dtype(self, index: int = 0) -> DType:
        return dtype_of(self.output(index))

    def out_qtype(self, index: int = 0) -> QType:
        qtype = self.output(index).qtype
        if qtype is None:
            raise ModelError(f"output {index} is {self.output(index).type_name} without a scale")
        return qtype

    def option(self, name: str, default: Any = 0) -> Any:
        """A field of the options table, by the schema's name, as in `stride_w`."""
        return self.operator.options.get(name, default)

    def padding(
        self,
        image: Sequence[Size],
        size: Sequence[int],
        strides: Sequence[int],
        dilation: Sequence[int] = (1, 1),
    ) -> Shape:
        """Top, left, bottom and right, as the `padding` option asks."""
        self.require(len(image) == 2 and len(size) == 2, "expected operands of rank 4")
        geometry = (*size, *strides, *dilation)
        self.require(min(geometry) > 0, f"the window, strides and dilation are {geometry}")
        if self.option("padding") == tflite.Padding.VALID:
            return (0, 0, 0, 0)
        self.require(self.option("padding") == tflite.Padding.SAME, "the padding is unknown")
        return window.same_padding(image, size, strides, dilation)

    def activate(self, y: Value) -> Value:
        """Apply the `fused_activation_function` option."""
        code = self.option("fused_activation_function")
        if code not in ACTIVATION_RANGES:
            self.unsupported(f"the fused activation {code} is not a clamp")
        return clamp(y, *ACTIVATION_RANGES[code])

    def require(self, condition: object, problem: str) -> None:
        """Refuse a file that is not valid."""
        if not condition:
            raise ModelError(problem)

    def unsupported(self, what: str) -> NoReturn:
        """Refuse a valid file that qnn does not take."""
        raise UnsupportedError(what)


def clamp(x: Value, low: float, high: float) -> Value:
    """Hold any tensor between two real numbers, adding no node if it is so already."""
    if (low, high) == (-math.inf, math.inf):
        return x
    if x.qtype is None:
        x = b.max(x, low)
        return x if high == math.inf else b.min(x, high)
    clip = Clip(low, high)
    pairs = zip(clip.bounds(x.qtype, x.rank), Clip().bounds(x.qtype, x.rank), strict=True)
    return x if all((bound == limit).all() for bound, limit in pairs) else clip(x)

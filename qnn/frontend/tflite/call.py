"""What a converter is handed: one operator, with its operands already converted."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import attrs
import numpy as np

from qnn.dtypes import INT8, UINT8, Array, DType
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.common import operands
from qnn.frontend.common.data_sizes import DataSizes
from qnn.frontend.common.folding import Folder
from qnn.frontend.tflite.file import schema
from qnn.frontend.tflite.file.custom_options import option_names, read_option
from qnn.frontend.tflite.file.model import Operator, Subgraph, TensorInfo
from qnn.frontend.tflite.state import Variables
from qnn.ir import QType, Shape, Size, Tensor, Value, const, dims, retype
from qnn.op import nn
from qnn.op.builder import Builder, Declined
from qnn.op.quantized.clipping import Clip
from qnn.op.quantized.sigmoids import Kernel
from qnn.op.support import window
from qnn.transform.canonicalization import constant_value

#: The real range of each fused activation that clamps.
ACTIVATION_RANGES = {
    schema.ActivationFunctionType.NONE: (-math.inf, math.inf),
    schema.ActivationFunctionType.RELU: (0.0, math.inf),
    schema.ActivationFunctionType.RELU_N1_TO_1: (-1.0, 1.0),
    schema.ActivationFunctionType.RELU6: (0.0, 6.0),
}

_FLOAT16_MAX = 65504.0
_INERT_OPTIONS = (
    # These repeat what the tensors say.
    *("depth_multiplier", "diagonal_recurrent_tensors", "new_shape", "num", "num_splits"),
    *("values_count", "in_data_type", "out_data_type", "out_type", "output_type"),
    # These choose among the kernels for some types, whose converters read them.
    *("asymmetric_quantize_inputs", "pot_scale_int16", "quantized_bias_type"),
)

b = Builder()


def dtype_of(tensor: TensorInfo) -> DType:
    if tensor.dtype is None:
        raise UnsupportedError(f"tensor {tensor.name!r} has the type {tensor.type_name}")
    return tensor.dtype


def type_of(tensor: TensorInfo, shape: Sequence[Size] | None = None) -> Tensor:
    """The tensor's declared type, or that type under another shape."""
    return Tensor(tensor.shape if shape is None else shape, tensor.qtype or dtype_of(tensor))


@attrs.frozen
class TfliteOperator:
    """What a converter is handed. docs/extending.md lists the public members.

    Errors raised while converting need not name the operator: the importer does.
    """

    operator: Operator
    #: Whose integers to reproduce: "litert" or "tflite-micro".
    reference: str
    value_of: Callable[[TensorInfo], Value]
    variables: Variables
    subgraphs: Sequence[Subgraph]
    #: Converts a subgraph for these inputs, and returns its outputs.
    inline: Callable[[Subgraph, Sequence[Value]], list[Value]]
    #: Runs a subgraph, to give variables their first values.
    initialize: Callable[[Subgraph], None]
    data_sizes: DataSizes
    _heeded: set[str] = attrs.field(factory=set, init=False)
    _custom_names: set[str] = attrs.field(factory=set, init=False)

    @property
    def name(self) -> str:
        return self.operator.name

    @property
    def micro(self) -> bool:
        return self.reference == "tflite-micro"

    @property
    def kernel(self) -> Kernel:
        return "tflite-micro" if self.micro else "litert"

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

    def entries(self, index: int) -> list[operands.Entry]:
        """The integers of a short input. Those that are known only at run time are scalars."""
        return operands.entries_of(self.input(index), Folder().follow)

    def sizes(self, index: int) -> Shape:
        """An input of sizes. One that is known only at run time becomes an open size."""
        return operands.counts(self.data_sizes, self.entries(index))

    def state(self, index: int, shape: Shape) -> Value:
        """A variable input, in the shape that the operator needs. The first size is the batch."""
        tensor = self.tensor(index)
        self.require(tensor.is_variable, f"input {index} is not a variable tensor")
        size = math.prod(tensor.shape)
        each = math.prod(dims.static(shape[1:]))
        fits = size > 0 and each > 0 and size % each == 0
        self.require(fits, f"input {index} has the shape {tensor.shape}; expected {shape}")
        return b.reshape(self.variables.read(tensor.name, type_of(tensor, shape)), shape)

    def update(self, index: int, value: Value) -> None:
        """Give a variable input its value for the next call."""
        self.variables.write(self.tensor(index).name, value)

    def integer(self, index: int) -> int:
        """A constant input that holds one integer."""
        numbers = self.ints(index)
        self.require(len(numbers) == 1, f"input {index} has {len(numbers)} numbers; expected one")
        return numbers[0]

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

    def out_type(self, index: int = 0) -> Tensor:
        """The type that the file declares, whose shape is for the file's own input shapes."""
        return type_of(self.output(index))

    @property
    def custom_bytes(self) -> bytes:
        """A custom operator's options, as they are stored."""
        return self.operator.custom_options

    def custom_option(self, name: str, default: Any = None) -> Any:
        """An entry of a custom operator's FlexBuffer map. One without a default is required."""
        names = option_names(self.custom_bytes)
        # Names with an underscore are notes that TensorFlow's converter leaves for itself.
        self._custom_names.update(each for each in names if not each.startswith("_"))
        self._heeded.add(name)
        self.require(name in names or default is not None, f"the option {name} is missing")
        return read_option(self.custom_bytes, name) if name in names else default

    def option(self, name: str, default: Any = 0) -> Any:
        """A field of the options table, by the schema's name, as in `stride_w`."""
        self._heeded.add(name)
        return self.operator.options.get(name, default)

    def ignore(self, *options: str) -> None:
        """Pass over options that cannot change the result."""
        self._heeded.update(options)

    def refuse_unheeded(self) -> None:
        """Refuse an option that is set, if the converter has neither read nor passed over it."""
        for name in sorted(self._custom_names - self._heeded):
            self.unsupported(f"the option {name} is not supported")
        for name in self.operator.changed_options:
            if name not in self.operator.options:
                self.unsupported(f"the option {name} is in the table of another operator")
            if name not in self._heeded and name not in _INERT_OPTIONS:
                self.unsupported(f"the option {name} is not supported")

    def callee(self, option: str) -> Subgraph:
        """The subgraph that an option names."""
        index: int = self.option(option)
        self.require(0 < index < len(self.subgraphs), f"there is no subgraph {index} to call")
        return self.subgraphs[index]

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
        if self.option("padding") == schema.Padding.VALID:
            return (0, 0, 0, 0)
        self.require(self.option("padding") == schema.Padding.SAME, "the padding is unknown")
        return window.same_padding(image, size, strides, dilation)

    def activate(self, y: Value) -> Value:
        """Apply the `fused_activation_function` option."""
        code = self.option("fused_activation_function")
        if code not in ACTIVATION_RANGES:
            self.unsupported(f"the fused activation {code} is not a clamp")
        low, high = ACTIVATION_RANGES[code]
        if self.output().type_name == "FLOAT16":
            # The kernels' widest range is that of the finite numbers.
            low, high = max(low, -_FLOAT16_MAX), min(high, _FLOAT16_MAX)
        return clamp(y, low, high)

    def decline(self, reason: str) -> Declined:
        """Return this from a converter to let the next one try."""
        return Declined(reason)

    def require(self, condition: object, problem: str) -> None:
        """Refuse a file that is not valid."""
        if not condition:
            raise ModelError(problem)

    def unsupported(self, what: str) -> NoReturn:
        """Refuse a valid file that qnn does not take."""
        raise UnsupportedError(what)


def with_scale(x: Value) -> Value:
    """Integers, for a kernel that needs no scale and an op that does."""
    return x if x.qtype else retype(x, QType(x.dtype, 1.0))


def symmetric(w: Value) -> Value:
    """Weights, for a kernel that ignores their zero points."""
    if w.qtype is None or not np.any(w.qtype.zero_point):
        return w
    return retype(w, attrs.evolve(w.qtype, zero_point=0)).named(w.name)


def hybrid_weights(w: Value) -> Value:
    """The 8-bit weights of a float layer. Early converters declared their int8 as uint8."""
    if w.qtype is None or w.data is None or w.dtype != UINT8:
        return symmetric(w)
    return const(
        w.data.view(INT8), attrs.evolve(w.qtype, dtype=INT8, zero_point=0, bits=8), name=w.name
    )


def clamp(x: Value, low: float, high: float) -> Value:
    """Hold any tensor between two real numbers, adding no node if it is so already."""
    if (low, high) == (-math.inf, math.inf):
        return x
    if x.dtype.kind == "f":
        return (nn.Relu() if (low, high) == (0, math.inf) else nn.Clip(low, high))(x)
    if x.qtype is None:
        x = b.max(x, max(low, 0) if x.dtype.kind == "u" else low)
        return x if high == math.inf else b.min(x, high)
    clip = Clip(low, high)
    pairs = zip(clip.bounds(x.qtype, x.rank), Clip().bounds(x.qtype, x.rank), strict=True)
    return x if all((bound == limit).all() for bound, limit in pairs) else clip(x)

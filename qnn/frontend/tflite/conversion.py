"""Walks a subgraph, handing each operator to its converter."""

import itertools
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from qnn.dtypes import INT64
from qnn.errors import GraphError, InputError, ModelError, UnsupportedError
from qnn.frontend.answers import first_answer
from qnn.frontend.common.data_sizes import DataSizes
from qnn.frontend.tflite.call import TfliteOperator, b, dtype_of, type_of
from qnn.frontend.tflite.file.constants import PACKED_BITS
from qnn.frontend.tflite.file.model import Operator, Subgraph, TensorInfo
from qnn.frontend.tflite.registry import CONVERTERS
from qnn.frontend.tflite.state import Variables
from qnn.ir import Graph, Shape, Value, const, retype
from qnn.op import nn, prim
from qnn.op.quantized.quantization import Dequantize
from qnn.resources import limits

_MOVING = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE")
#: The operators that may read a complex tensor, which is held as int64.
_TAKE_COMPLEX = ("REAL", "IMAG", "COMPLEX_ABS", "SHAPE", *_MOVING)


@attrs.define
class Conversion:
    subgraphs: Sequence[Subgraph]
    reference: str
    values: dict[TensorInfo, Value] = attrs.field(factory=dict, init=False)
    variables: Variables = attrs.field(factory=Variables, init=False)
    #: How many subgraphs this one is within.
    depth: int = attrs.field(default=0, kw_only=True)
    #: Numbers the operators of every subgraph, since calls that nest can multiply them.
    count: Iterator[int] = attrs.field(factory=lambda: itertools.count(1), kw_only=True)
    sizes: DataSizes = attrs.field(factory=DataSizes, kw_only=True)

    def graph(self, shapes: Sequence[Shape]) -> Graph:
        """Convert the first subgraph, for inputs of these shapes."""
        main = self.subgraphs[0]
        _refuse_complex(main.outputs)
        for tensor in (*main.inputs, *main.outputs):
            if tensor.type_name in PACKED_BITS and tensor.data is None:
                raise UnsupportedError(f"tensor {tensor.name!r} has the type {tensor.type_name}")
        for tensor, shape in zip(main.inputs, shapes, strict=True):
            if tensor in self.values:
                raise ModelError(f"tensor {tensor.name!r} is among the inputs twice")
            self.values[tensor] = Value(type_of(tensor, shape), tensor.name)
        inputs = [self.values[tensor] for tensor in main.inputs]
        for operator in main.operators:
            self.add(operator)
        try:
            outputs, states = list(map(self.value_of, main.outputs)), self.variables.states()
            return Graph(inputs, outputs, states, definitions=self.sizes.definitions)
        except GraphError as error:
            raise ModelError(str(error)) from None

    def value_of(self, tensor: TensorInfo) -> Value:
        if tensor not in self.values:
            type_ = type_of(tensor)
            if tensor.is_variable:
                return prim.Reshape(tensor.shape)(self.variables.read(tensor.name, type_))
            if tensor.data is None and 0 not in tensor.shape:
                raise ModelError(f"tensor {tensor.name!r} is read before anything computes it")
            data = np.zeros(tensor.shape, type_.dtype) if tensor.data is None else tensor.data
            value = const(data, type_.element, name=tensor.name)
            # Every operator takes weights in blocks as their real numbers.
            self.values[tensor] = (
                Dequantize()(value) if value.qtype and value.qtype.block else value
            )
        return self.values[tensor]

    def add(self, operator: Operator) -> None:
        limits.check("nodes", next(self.count), "the model")
        try:
            if operator.name not in _TAKE_COMPLEX:
                _refuse_complex(operator.inputs)
            scope = (self.value_of, self.variables, self.subgraphs, self.inline, self.initialize)
            results = self.convert(TfliteOperator(operator, self.reference, *scope, self.sizes))
            # A resource is only a name for a variable.
            outputs = [tensor for tensor in operator.outputs if tensor.type_name != "RESOURCE"]
            if len(results) != len(outputs):
                raise ModelError(f"has {len(outputs)} outputs; expected {len(results)}")
            for tensor, value in zip(outputs, results, strict=True):
                self.define(tensor, value, exact=operator.name in (*_MOVING, "DENSIFY"))
        except UnsupportedError as error:
            raise UnsupportedError(f"{operator.label}: {error}") from None
        except (GraphError, InputError, ModelError) as error:
            raise ModelError(f"{operator.label}: {error}") from None

    def convert(self, call: TfliteOperator) -> tuple[Value, ...]:
        # Each has a call of its own, since what one that declines has read is not heeded.
        attempts = ((function, attrs.evolve(call)) for function in CONVERTERS.find(call.name))
        call, results = first_answer(attempts, Value)
        call.refuse_unheeded()
        return tuple(results)

    def inline(self, subgraph: Subgraph, operands: Sequence[Value]) -> list[Value]:
        inner = self._enter(subgraph, operands)
        if inner.variables.are_used:
            raise UnsupportedError("its subgraph uses variables")
        _refuse_complex(subgraph.outputs)
        return list(map(inner.value_of, subgraph.outputs))

    def initialize(self, subgraph: Subgraph) -> None:
        self.variables.start_from(self._enter(subgraph, []).variables)

    def _enter(self, subgraph: Subgraph, operands: Sequence[Value]) -> "Conversion":
        limits.check("nesting", self.depth + 1, "the model")
        if len(operands) != len(subgraph.inputs):
            raise ModelError(f"its subgraph has {len(subgraph.inputs)} inputs; got {len(operands)}")
        inner = Conversion(
            self.subgraphs, self.reference, depth=self.depth + 1, count=self.count, sizes=self.sizes
        )
        for tensor, value in zip(subgraph.inputs, operands, strict=True):
            if value.dtype != dtype_of(tensor):
                raise ModelError(f"gives {value.dtype} to {tensor.name!r}, a {tensor.type_name}")
            same = value.qtype == tensor.qtype
            inner.values[tensor] = value if same else retype(value, tensor.qtype)
        for operator in subgraph.operators:
            inner.add(operator)
        return inner

    def define(self, tensor: TensorInfo, value: Value, exact: bool) -> None:
        """Give a tensor its value. Unless that is `exact`, a narrow type has to round it."""
        if tensor in self.values or tensor.data is not None:
            raise ModelError(f"writes tensor {tensor.name!r}, which has a value already")
        held = INT64 if tensor.type_name == "COMPLEX64" else dtype_of(tensor)
        if value.dtype != held:
            raise ModelError(f"gives {value.dtype}, but the file declares {tensor.type_name}")
        value = value if exact else _narrowed(value, tensor.type_name)
        # Kernels that only move integers ignore their scales, so the file has the last word.
        if value.qtype != tensor.qtype:
            value = retype(value, tensor.qtype)
        self.values[tensor] = value.named(tensor.name)


def _narrowed(value: Value, type_name: str) -> Value:
    """The nearest numbers that a type has, if it is held in a wider one."""
    if type_name in ("FLOAT16", "BFLOAT16"):
        return nn.Narrow("float16" if type_name == "FLOAT16" else "bfloat16")(value)
    if bits := PACKED_BITS.get(type_name):
        least = 0 if value.dtype.kind == "u" else -(2 ** (bits - 1))
        return b.clamp(b.raw(value), least, least + 2**bits - 1)
    return value


def _refuse_complex(tensors: Sequence[TensorInfo | None]) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.type_name == "COMPLEX64":
            raise UnsupportedError(f"tensor {tensor.name!r} is complex")

"""Walks a subgraph, handing each operator to its converter."""

from collections.abc import Sequence

import attrs
import numpy as np

from qnn.errors import GraphError, InputError, ModelError, UnsupportedError
from qnn.frontend.tflite.call import Call, dtype_of, type_of
from qnn.frontend.tflite.constants import WIDENED
from qnn.frontend.tflite.model import Operator, Subgraph, TensorInfo
from qnn.frontend.tflite.registry import CONVERTERS
from qnn.frontend.tflite.state import Variables
from qnn.ir import Graph, Shape, Value, const, retype
from qnn.ir.rewrite import as_tuple
from qnn.op import prim


@attrs.define
class Conversion:
    subgraphs: Sequence[Subgraph]
    reference: str
    values: dict[TensorInfo, Value] = attrs.field(factory=dict, init=False)
    variables: Variables = attrs.field(factory=Variables, init=False)

    def graph(self, shapes: Sequence[Shape]) -> Graph:
        """Convert the first subgraph, for inputs of these shapes."""
        main = self.subgraphs[0]
        for tensor, shape in zip(main.inputs, shapes, strict=True):
            if tensor in self.values:
                raise ModelError(f"tensor {tensor.name!r} is among the inputs twice")
            self.values[tensor] = Value(type_of(tensor, shape), tensor.name)
        inputs = [self.values[tensor] for tensor in main.inputs]
        for operator in main.operators:
            self.add(operator)
        try:
            return Graph(inputs, list(map(self.value_of, main.outputs)), self.variables.states())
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
            self.values[tensor] = const(data, type_.element, name=tensor.name)
        return self.values[tensor]

    def add(self, operator: Operator) -> None:
        try:
            call = Call(operator, self.reference, self.value_of, self.variables, self.initialize)
            results = self.convert(call)
            # A resource is only a name for a variable.
            outputs = [tensor for tensor in operator.outputs if tensor.type_name != "RESOURCE"]
            if len(results) != len(outputs):
                raise ModelError(f"has {len(outputs)} outputs; expected {len(results)}")
            for tensor, value in zip(outputs, results, strict=True):
                self.define(tensor, value)
        except UnsupportedError as error:
            raise UnsupportedError(f"{operator.label}: {error}") from None
        except (GraphError, InputError, ModelError) as error:
            raise ModelError(f"{operator.label}: {error}") from None

    def convert(self, call: Call) -> tuple[Value, ...]:
        return as_tuple(CONVERTERS[call.name](call))

    def initialize(self, index: int) -> None:
        if not 0 < index < len(self.subgraphs) or self.subgraphs[index].inputs:
            raise ModelError(f"there is no subgraph {index} without inputs")
        # It sees no other subgraph, so calls cannot nest.
        inner = Conversion([self.subgraphs[index]], self.reference)
        for operator in self.subgraphs[index].operators:
            inner.add(operator)
        self.variables.start_from(inner.variables)

    def define(self, tensor: TensorInfo, value: Value) -> None:
        if tensor in self.values or tensor.data is not None:
            raise ModelError(f"writes tensor {tensor.name!r}, which has a value already")
        widened = value.data is not None and tensor.type_name in WIDENED
        if value.dtype != (WIDENED[tensor.type_name] if widened else dtype_of(tensor)):
            raise ModelError(f"gives {value.dtype}, but the file declares {tensor.type_name}")
        # Kernels that only move integers ignore their scales, so the file has the last word.
        if value.qtype != tensor.qtype:
            value = retype(value, tensor.qtype)
        self.values[tensor] = value.named(tensor.name)

"""Gives another batch size to a file that was written for a batch of one.

Such a file may spell the 1 out in its reshapes, or lean on it in other ways. So the batch is
followed from tensor to tensor, by comparing each shape with what it is for one sample. An operator
that could mix samples, or drop some, is refused.
"""

import math
from collections.abc import Mapping

import attrs

from qnn.errors import UnsupportedError
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.conversion import Conversion
from qnn.frontend.tflite.file.model import TensorInfo
from qnn.ir import Value, dims

_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
#: These keep a sample's rows together, however many they make of them.
_REGROUPING = (*_RESHAPES, "FULLY_CONNECTED", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
#: Indices computed for each sample would all point into the first.
_INDEXING = ("GATHER", "GATHER_ND", "SCATTER_ND", "EMBEDDING_LOOKUP", "DYNAMIC_UPDATE_SLICE")
_ANY_AXIS = (
    *_RESHAPES,
    *("ADD", "SUB", "MUL", "DIV", "MINIMUM", "MAXIMUM", "SQUARED_DIFFERENCE", "RSQRT", "SQRT"),
    *("LOGISTIC", "TANH", "RELU", "RELU6", "GELU", "HARD_SWISH", "LEAKY_RELU", "CAST"),
    *("QUANTIZE", "DEQUANTIZE", "TRANSPOSE", "CONCATENATION", "PACK", "UNPACK", "SPLIT"),
    *("SPLIT_V", "SLICE", "STRIDED_SLICE", "MEAN", "SUM"),
)
#: How many of its last axes an operator mixes. One that is not listed may mix all but the first.
_MIXED_AXES = dict.fromkeys(_ANY_AXIS, 0) | {"FULLY_CONNECTED": 1, "SOFTMAX": 1, "BATCH_MATMUL": 2}
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "BATCH_TO_SPACE_ND")


@attrs.define
class BatchedConversion(Conversion):
    #: Each tensor's value in a conversion for one sample.
    single: Mapping[TensorInfo, Value]
    batch: int

    def convert(self, call: TfliteOperator) -> tuple[Value, ...]:
        operands = [t for t in call.operator.inputs if t is not None and self._axes_of(t)]
        if not operands or call.name == "SHAPE":
            return super().convert(call)
        self._check_operands(call, operands)
        if call.name in _RESHAPES:
            results: tuple[Value, ...] = (self._reshape(call),)
        else:
            results = super().convert(call)
        rows = {self.single[t].shape[self._axes_of(t)[0]] for t in operands}
        for tensor, value in zip(call.operator.outputs, results, strict=False):
            axes = self._axes(tensor, value)
            if len(axes) != 1:
                raise UnsupportedError("its result does not hold one entry for each sample")
            before = self.single[tensor].shape[axes[0]]
            kept = call.name in _REGROUPING or rows == {before}
            if not kept or value.shape[axes[0]] != before * self.batch:
                raise UnsupportedError("it works along the batch axis")
        return results

    def _axes(self, tensor: TensorInfo, value: Value) -> list[int]:
        """The axes whose size changed with the batch."""
        before = self.single[tensor].shape
        if len(before) != value.rank:
            return []
        return [axis for axis, size in enumerate(value.shape) if size != before[axis]]

    def _axes_of(self, tensor: TensorInfo) -> list[int]:
        return self._axes(tensor, self.values[tensor]) if tensor in self.values else []

    def _check_operands(self, call: TfliteOperator, operands: list[TensorInfo]) -> None:
        if call.operator.callees and call.name != "STABLEHLO_REDUCE_WINDOW":
            raise UnsupportedError("the batch is not followed into subgraphs")
        if call.name in _INDEXING and len(operands) > 1:
            raise UnsupportedError("both its data and its indices hold the batch")
        for tensor in operands:
            shape, axis = self.single[tensor].shape, self._axes_of(tensor)[0]
            if call.name in _MIXED_AXES:
                apart = axis < len(shape) - _MIXED_AXES[call.name]
            elif call.name == "STABLEHLO_REDUCE_WINDOW":
                apart = call.option("window_dimensions")[axis : axis + 1] == (1,)
            elif call.name in _CONVOLUTIONS:
                apart = axis == 0
            else:
                apart = axis == call.option("time_major") and shape[axis] == 1
            if not apart:
                raise UnsupportedError(f"it would mix the samples in {tensor.name!r}")

    def _reshape(self, call: TfliteOperator) -> Value:
        """Put the batch on the first axis that has as many elements before it as it has now."""
        source = self.single[call.tensor(0)]
        outer = dims.product(source.shape[: (self._axes_of(call.tensor(0)) or [0])[0]])
        shape = list(dims.static(self.single[call.output()].shape))
        for axis in range(len(shape)):
            if math.prod(shape[:axis]) == outer:
                shape[axis] *= self.batch
                return b.reshape(call.input(), shape)
        raise UnsupportedError("its shape has no axis for the batch")

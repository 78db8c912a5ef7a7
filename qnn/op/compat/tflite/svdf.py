"""The quantized SVDF layer: a dense layer, then a filter over its last few outputs."""

import attrs
import numpy as np

from qnn.dtypes import INT8, INT16, INT32, Array
from qnn.ir import Op, QType, Size, Tensor, Value, define_op, dims
from qnn.op.builder import Builder, qtype_of
from qnn.op.lowering import lowering
from qnn.op.quantized.layers.linear import Dense
from qnn.op.quantized.quantization import check_output
from qnn.op.rounding import Rounding
from qnn.op.runtimes import TFLITE
from qnn.op.support.checks import per_tensor, require, require_dtype, require_rank


def svdf_units(x: Tensor, features: Tensor, times: Tensor, memory: Tensor, rank: int) -> Size:
    """Check the shapes of an SVDF layer of any type, and return the number of its outputs."""
    require_rank("x", x, 2, "(batch, inputs)")
    require_rank("features", features, 2, "(filters, inputs)")
    require_rank("times", times, 2, "(filters, steps)")
    filters = features.shape[0]
    require(rank > 0 and filters % rank == 0, "rank", rank, f"a divisor of the {filters} filters")
    require(times.shape[0] == filters and times.shape[1] != 0, "times", times, f"{filters} rows")
    require(dims.may_equal(x.shape[1], features.shape[1]), "x", x, f"{features.shape[1]} inputs")
    wanted = (x.shape[0], *times.shape)
    fits = dims.may_match(memory.shape, wanted)
    require(fits, "memory", memory, f"the shape {wanted}")
    return filters // rank


def remember(b: Builder, memory: Value, latest: Value) -> Value:
    """Drop each filter's oldest entry, and append its latest."""
    column = b.reshape(latest, (*latest.shape, 1))
    steps = memory.shape[2]
    return column if steps == 1 else b.concat([b.slice(memory, 2, 1, steps - 1), column], 2)


@define_op("qnn.svdf")
@attrs.frozen
class Svdf(Op):
    """One step of a low-rank filter over time. The results are the output and the next memory.

    int8 x (batch, inputs) goes through int8 `features` (filters, inputs) and joins the end of
    `memory` (batch, filters, steps). That is weighted by `times` (filters, steps), and each `rank`
    filters sum to one output. `memory` and `times` have 8 or 16 bits, and the int32 `bias` has
    the product of their scales. Each operand has one scale.
    """

    arithmetic = TFLITE
    rank: int
    out: QType
    rounding: Rounding = Rounding.HALF_AWAY

    def infer(
        self, x: Tensor, features: Tensor, times: Tensor, memory: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        units = svdf_units(x, features, times, memory, self.rank)
        per_tensor("x", x, INT8)
        per_tensor("features", features, INT8)
        per_tensor("times", times, INT8, INT16)
        per_tensor("memory", memory, INT8, INT16)
        check_output(self.out, self.rounding)
        if bias is not None:
            require_dtype("bias", bias, INT32)
            require(bias.shape == (units,), "bias", bias, f"the shape ({units},)")
        return Tensor((x.shape[0], units), self.out), memory

    def reference(
        self, x: Array, features: Array, times: Array, memory: Array, bias: Array | float = 0.0
    ) -> tuple[Array, ...]:
        memory = np.concatenate([memory[:, :, 1:], (x @ features.T)[:, :, None]], 2)
        weighted = (memory * times).reshape(len(x), len(times) // self.rank, -1)
        return weighted.sum(2) + bias, memory


@lowering(Svdf)
def shift_and_weigh(
    b: Builder,
    op: Svdf,
    x: Value,
    features: Value,
    times: Value,
    memory: Value,
    bias: Value | None = None,
) -> list[Value]:
    def rescale(total: Value, first: Value, second: Value, out: QType) -> Value:
        return b.rescale(total, qtype_of(first).scale * qtype_of(second).scale, out, op.rounding)

    latest = rescale(b.raw(Dense()(x, features)), x, features, qtype_of(memory))
    memory = remember(b, memory, latest)
    shape = (x.shape[0], times.shape[0] // op.rank)
    products = b.reshape(b.centered(memory) * b.centered(times), (*shape, op.rank * times.shape[1]))
    total = b.reshape(b.reduce("sum", products, [2]), shape)
    total = total if bias is None else total + b.raw(bias)
    return [rescale(total, memory, times, op.out), memory]

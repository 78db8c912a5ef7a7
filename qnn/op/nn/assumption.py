"""A condition on open sizes that a graph relies on."""

import attrs

from qnn.dtypes import Array
from qnn.errors import GraphError
from qnn.ir import Op, Size, Tensor, Value, define_op, dims
from qnn.op.builder import Builder
from qnn.op.lowering import lowering


@define_op("nn.assume")
@attrs.frozen
class Assume(Op):
    """x itself. Sizes that make `condition` 0 are refused, with `complaint` as the reason."""

    shares_parameters = True
    condition: Size
    complaint: str

    def infer(self, x: Tensor) -> Tensor:
        if not dims.may_be_at_most(1, dims.maximum(self.condition, -self.condition)):
            raise GraphError(self.complaint)
        return x

    def reference(self, x: Array) -> Array:
        return x


@lowering(Assume)
def pass_on(b: Builder, op: Assume, x: Value) -> Value:
    return x

"""WHERE and UNIQUE, whose data decides how many results they have."""

from qnn.frontend.common import selection
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value
from qnn.op.support.checks import require_rank


@converter("WHERE")
def where(call: TfliteOperator) -> Value:
    return selection.true_coordinates(call.data_sizes, call.input())


@converter("UNIQUE")
def unique(call: TfliteOperator) -> list[Value]:
    require_rank("the input", call.input().type, 1)
    call.ignore("idx_out_type")
    values, _, inverse, _ = selection.unique(call.data_sizes, call.input(), 0, ordered=False)
    return [values, b.cast(inverse, call.out_dtype(1))]

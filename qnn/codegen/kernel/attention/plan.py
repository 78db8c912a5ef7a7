"""Which tasks the attention kernel takes, and with which tiles."""

from collections.abc import Iterator

import attrs

from qnn.codegen.emit.frame import Frame
from qnn.codegen.kernel.attention.blocks import Operands, emit_attention
from qnn.codegen.kernel.attention.products import Tiles
from qnn.codegen.passes.attention import Attend
from qnn.codegen.plan.call import Call, Candidate, Copies, KernelPlan
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import View, ceil_div
from qnn.codegen.target import Isa
from qnn.ir import Dim, dims
from qnn.ir.dims import Condition
from qnn.op import nn

#: Up to this many rows read the keys and values where they lie. More repay packing them.
_FEW_ROWS = 4
_MOST_ROWS = 12
_MOST_VECTORS = 8


@attrs.frozen
class Attention(KernelPlan):
    """The views are as `Operands` describes them."""

    takes_open_sizes = True

    layer: nn.Attention
    tiles: Tiles
    output: View
    queries: View
    keys: View
    values: View
    masks: tuple[View, ...]

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        if not isinstance(task.op, Attend):
            return
        copies, (output,) = Copies(), task.results
        q, k, v = (x if x.has_dense_rows else copies.dense(x) for x in task.operands[:3])
        group = 1 if q.shape[:-2] == k.shape[:-2] else q.shape[-3] // k.shape[-3]
        assert isinstance(group, int)

        def grouped(x: View) -> View:
            *outer, step, across = x.strides
            head = outer.pop() if outer else 0
            strides = (*outer, head * group, step, head, across)
            shape = (*k.shape[:-2], x.shape[-2], group, x.shape[-1])
            return x.restride(shape, strides[-len(shape) :])

        masks = tuple(
            grouped(x.broadcast((*q.shape[:-1], 1 if x.dtype.kind in "iu" else k.shape[-2])))
            for x in task.operands[3:]
        )
        length = q.shape[-2]
        operations = 2 * dims.product(q.shape[:-1]) * k.shape[-2] * (k.shape[-1] + v.shape[-1])
        cycles = typical(operations) / (4 * task.isa.lanes)

        def call(rows: dims.Size, *when: Condition) -> Call:
            views = grouped(output), grouped(q), k, v, masks
            plan = cls(task.op.layer, _tiles(task.isa, rows), *views)  # type: ignore[union-attr]
            return Call.of(plan, operations, cycles, when)

        calls = [call(length * group)]
        if isinstance(length, Dim) and group <= _FEW_ROWS:
            many, one = Condition(2, "<=", length), Condition(length, "<=", 1)
            calls = [call(length * group, many), call(group, one)]
        yield Candidate(cycles, lambda: calls, copies)

    @property
    def algorithm(self) -> str:
        return f"attention {self.keys.dtype} {self.tiles.rows} rows"

    def emit(self, frame: Frame) -> None:
        operands = Operands(self.output, self.queries, self.keys, self.values, self.masks)
        emit_attention(frame, self.layer, self.tiles, operands)


def _tiles(isa: Isa, rows: dims.Size) -> Tiles:
    registers = isa.target.registers
    if isinstance(rows, int) and rows <= _FEW_ROWS:
        wide = max(min((registers - 1) // rows - 1, _MOST_VECTORS), 1)
        return Tiles(rows, max(16 // isa.lanes, 2), wide, packs=False)
    vectors = 4 if registers >= 32 and isa.lanes <= 4 else 2
    most = max(min((registers - 2) // vectors - 1, _MOST_ROWS), 1)
    even = ceil_div(rows, ceil_div(rows, most)) if isinstance(rows, int) else most
    return Tiles(even, vectors, vectors, packs=True)

"""Opens the ops that are made of moves and float layers, so that quantization sees those."""

from qnn.ir import Value
from qnn.ir.graph import nodes_behind
from qnn.ir.node import next_serial
from qnn.op.nn.base import Composite
from qnn.op.nn.layers.linear import Conv2d, Conv2dTranspose, Dense
from qnn.rewrite import match
from qnn.rewrite.driver import Pass, Rewriter
from qnn.rewrite.lowering import Lowerer
from qnn.rewrite.outcome import Answer

OPEN_COMPOSITES = Pass("open_composites")


@OPEN_COMPOSITES.rule(match(Composite, "*operands"))
def open_composite(b: Rewriter, op: Composite, operands: tuple[Value, ...]) -> Answer:
    mark = next_serial()
    results = Lowerer(lambda node: not isinstance(node.op, Composite)).expand(b.node, operands)
    for node in nodes_behind(results, mark):
        if b.node.name and isinstance(node.op, Conv2d | Conv2dTranspose | Dense):
            node.outputs[0].name = f"{b.node.name}/{node.op.name.partition('.')[2]}"
    return results

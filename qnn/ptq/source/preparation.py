"""What is done to a float graph before it is profiled or quantized. Its meaning stays the same."""

from qnn.errors import InputError
from qnn.ir import Graph, Op, Value
from qnn.ir.graph import all_nodes, bodies, require_graph
from qnn.op import prim
from qnn.ptq.source.hybrids import DEQUANTIZE_WEIGHTS
from qnn.ptq.source.naming import REARRANGING, name_bodies, name_tensors
from qnn.rewrite import match, where
from qnn.rewrite.driver import Pass, Rewriter
from qnn.rewrite.outcome import Answer
from qnn.rewrite.pipeline import run
from qnn.transform.attention import OPEN_ATTENTION
from qnn.transform.canonicalization import constant_value
from qnn.transform.composites import OPEN_COMPOSITES
from qnn.transform.layer_folding import FOLD_LAYERS
from qnn.transform.simplification import shared_const

FOLD_CONSTANTS = Pass("fold_constants")
_PIPELINE = (
    OPEN_ATTENTION,
    OPEN_COMPOSITES,
    FOLD_CONSTANTS,
    FOLD_LAYERS,
    Pass("prepare", is_open=True),
)


def prepare(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """Fold constants and batch norms, and name every tensor as `name_tensors` does."""
    require_graph("graph", graph)
    graph = run([DEQUANTIZE_WEIGHTS], graph, lossy=True)
    is_float = any(node.op.name.startswith("nn.") for node in all_nodes(graph))
    if not is_float and any(value.qtype for value in graph.values()):
        raise InputError("the model is quantized already: it has no float op")
    graph, invented = name_tensors(run(_PIPELINE, graph, lossy=True))
    return name_bodies(graph, set()), invented


def _is_known(value: Value) -> bool:
    return value.node is not None and all(x.data is not None for x in value.node.inputs)


@FOLD_CONSTANTS.rule(where(match(Op, "*operands", name="result"), _is_known))
def compute_constant(b: Rewriter, op: Op, operands: tuple[Value, ...], result: Value) -> Answer:
    """Compute what depends on constants alone. Rearranged weights keep their name."""
    if len(b.node.outputs) > 1 or bodies(op) or op.defines or b.node.outputs[0] in b.results:
        return b.decline("it is a loop, has several results, defines a size or is an output")
    if (data := constant_value(result)) is None:
        return b.decline("it depends on an open size")
    name = b.node.name or _inherited_name(op, operands)
    return Value(result.type, name, data=shared_const(data).data)


def _inherited_name(op: Op, operands: tuple[Value, ...]) -> str:
    name = operands[0].name if operands else ""
    if name and isinstance(op, prim.Slice):
        return f"{name}[{op.starts[0]}:{op.starts[0] + op.sizes[0]}]"
    return name if isinstance(op, REARRANGING) else ""

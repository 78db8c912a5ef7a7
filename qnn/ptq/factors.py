"""`qnn.ptq.scaling_factors`."""

from qnn.ir import Graph, QType
from qnn.op import prim
from qnn.op.quantization import Dequantize, Quantize
from qnn.ptq.preparation import require_graph


def scaling_factors(graph: Graph) -> dict[str, QType]:
    """The type of each quantized weight, bias and activation, by the name of its source tensor.

    A float tensor that is quantized or was dequantized, as an input or output is, has the type of
    its integers. The components of an op are named "<the op's tensor>/<role>".
    """
    require_graph("graph", graph)
    factors: dict[str, QType] = {}
    for node in graph.nodes:
        if isinstance(node.op, prim.Scan):
            factors |= scaling_factors(node.op.body)
        elif isinstance(node.op, Quantize):
            factors[node.inputs[0].name] = node.op.out
        elif isinstance(node.op, Dequantize) and (qtype := node.inputs[0].qtype):
            factors[node.name] = qtype
    factors |= {value.name: value.qtype for value in graph.values() if value.qtype}
    factors.pop("", None)
    return factors

"""`qnn.ptq.scaling_factors`."""

from qnn.ir import Graph, QType
from qnn.ir.graph import all_nodes, require_graph
from qnn.op.quantized.quantization import Dequantize, Quantize


def scaling_factors(graph: Graph) -> dict[str, QType]:
    """The type of each quantized weight, bias and activation, by the name of its source tensor.

    A float tensor that is quantized or was dequantized, as an input or output is, has the type of
    its integers. The components of an op are named "<the op's tensor>/<role>". Where layers
    share a weight but not its type, the second type is under "<name>#2".
    """
    require_graph("graph", graph)
    factors: dict[str, QType] = {}
    weights: dict[str, list[QType]] = {}
    for node in all_nodes(graph):
        if isinstance(node.op, Quantize):
            factors.setdefault(node.inputs[0].name, node.op.out)
        elif isinstance(node.op, Dequantize) and (qtype := node.inputs[0].qtype):
            factors.setdefault(node.name, qtype)
        for value in (*node.inputs, *node.outputs):
            if value.qtype and value.data is None:
                factors[value.name] = value.qtype
            elif value.qtype and value.qtype not in weights.setdefault(value.name, []):
                weights[value.name].append(value.qtype)
    for name, qtypes in weights.items():
        for count, qtype in enumerate(qtypes if name else [], 1):
            factors[name if count == 1 else f"{name}#{count}"] = qtype
    factors |= {
        value.name: value.qtype for value in (*graph.sources, *graph.outputs) if value.qtype
    }
    factors.pop("", None)
    return factors

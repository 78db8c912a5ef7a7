"""`qnn.ptq.scaling_factors`."""

from collections.abc import Collection

from qnn.dtypes import FLOAT32, INT32
from qnn.ir import Graph, QType
from qnn.ir.graph import all_nodes, require_graph
from qnn.op.quantized.quantization import Dequantize, Quantize
from qnn.ptq.profiler.profiles import Profile
from qnn.ptq.quantizer.parts import Parts
from qnn.ptq.quantizer.placement import place
from qnn.ptq.quantizer.ranges.activations import ActivationTypes
from qnn.ptq.quantizer.settings import Settings
from qnn.ptq.source.naming import EQUALIZED, is_activation


def scaling_factors(graph: Graph) -> dict[str, QType]:
    """The type of each quantized weight, bias and activation, by the name of its source tensor.

    A float tensor that is quantized or was dequantized, as an input or output is, has the type of
    its integers. One that was spared rounding has the type that its range calls for.
    The components of an op are named "<the op's tensor>/<role>". Where layers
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
    factors |= {
        name.removesuffix(EQUALIZED): t for name, t in factors.items() if name.endswith(EQUALIZED)
    }
    factors |= graph.notes.unrounded
    return {name: t for name, t in factors.items() if name and not name.endswith(EQUALIZED)}


def with_source_names(
    quantized: Graph,
    rescaled: Collection[str],
    prepared: Graph,
    profile: Profile,
    settings: Settings,
) -> Graph:
    """Mark the tensors that hold rescaled channels, and note a type for those spared rounding."""
    for node in quantized.nodes:
        for value in node.outputs:
            value.name += EQUALIZED * (value.name in rescaled)
    parts, found = Parts(prepared, profile, settings), scaling_factors(quantized)
    placed = place(parts, settings, spare=False)
    types, unrounded = ActivationTypes(parts, placed, settings), {}
    for value in (x for node in placed for x in (*node.inputs, *node.outputs)):
        if not value.name or not is_activation(value) or value.name in unrounded:
            continue
        is_read = value in parts.graph.results or any(x in placed for x in parts.users[value])
        if value.name not in found or (is_read and found[value.name].dtype == INT32):
            unrounded[value.name] = types.of(value)
    taken = {"", *found}
    for node in placed:
        for value in node.inputs if settings.role(node.op) == "cheap" else ():
            if value.data is not None and value.dtype == FLOAT32 and value.name not in taken:
                ends = value.data.min(initial=0), value.data.max(initial=0)
                unrounded[value.name] = settings.schema.activation(*ends)
    return quantized.noting(unrounded=unrounded)

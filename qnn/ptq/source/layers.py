"""The ops that multiply by weights, and the names under which a profile knows them."""

import zlib
from collections.abc import Collection

import numpy as np

from qnn.dtypes import FLOAT32
from qnn.ir import Graph, Node
from qnn.ir.graph import all_nodes
from qnn.op import nn, prim
from qnn.op.nn.layers.linear import Convolution
from qnn.op.nn.layers.recurrent import Recurrent
from qnn.ptq.source.naming import all_keys, is_activation


def is_layer(node: Node) -> bool:
    products = nn.Conv2d | nn.Conv2dTranspose | nn.Dense | nn.MatMul
    return isinstance(node.op, products) and is_activation(node.outputs[0])


def is_embedding(node: Node) -> bool:
    """Whether the node picks rows of a constant float table."""
    if not isinstance(node.op, prim.Gather) or not is_activation(node.outputs[0]):
        return False
    table = node.inputs[0]
    return table.data is not None and table.rank == 2 and node.op.axis % 2 == 0


def is_grouped(node: Node) -> bool:
    return is_layer(node) and isinstance(node.op, Convolution) and node.op.groups > 1


def checksums(graph: Graph) -> dict[str, int]:
    """Of the weights of each layer of a prepared graph, by its key."""
    keys = all_keys(graph)
    found: dict[str, int] = {}
    for node in all_nodes(graph):
        if node.outputs[0] in keys and (is_layer(node) or isinstance(node.op, Recurrent)):
            # A recurrent layer's later operands are states, whose shapes follow the batch.
            for value in node.inputs[1:4]:
                if value.data is not None:
                    key = keys[node.outputs[0]]
                    data = np.ascontiguousarray(value.data, "<f4")
                    found[key] = zlib.crc32(data.data, found.get(key, 0))
    return found


def with_half_weights(graph: Graph) -> set[str]:
    """The keys of the layers whose weights float16 or bfloat16 holds exactly."""
    keys, found = all_keys(graph), set()
    for node in all_nodes(graph):
        w = node.inputs[1].data if node.outputs[0] in keys and len(node.inputs) > 1 else None
        # Float16 has 13 bits of mantissa fewer than float32, and bfloat16 16.
        if w is not None and w.dtype == FLOAT32 and not (w.view(np.uint32) % 2**13).any():
            found.add(keys[node.outputs[0]])
    return found


def input_key(key: str, layers: Collection[str]) -> str | None:
    """What a profile calls the input of a layer, given its key or that of its product."""
    layer = key if key in layers else key.rpartition("/")[0]
    return f"{layer}/input" if layer in layers else None

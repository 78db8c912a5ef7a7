"""Float recurrent layers. One that ONNX's operators do not cover is written as its loop."""

import numpy as np

from qnn.export.onnx.emission import Answer, emits
from qnn.export.onnx.writer import FileTensor, Writer, plain
from qnn.ir import Node, Op, Value
from qnn.op import nn
from qnn.op.nn.layers.recurrent import Recurrent

#: The operator, and for each of its gates in turn, which of the op's gates that is.
_LAYERS: dict[type[Op], tuple[str, list[int]]] = {
    nn.Rnn: ("RNN", [0]),
    nn.Gru: ("GRU", [0, 1, 2]),
    nn.Lstm: ("LSTM", [0, 3, 1, 2]),
}
_ACTIVATIONS = {("sigmoid",): "Sigmoid", ("tanh",): "Tanh", ("relu",): "Relu"}


def _is_standard(op: Recurrent) -> bool:
    if isinstance(op, nn.Lstm) and (op.coupled or op.cell_clip is not None):
        return False
    known = set(op.extras) <= {"reset_bias", "peephole"} and op.clip is None
    return known and all(activation in _ACTIVATIONS for activation in op.activations)


@emits(*_LAYERS)
def recurrent(w: Writer, op: Recurrent, node: Node) -> Answer:
    x, weights, *rest = node.inputs
    given: dict[str, Value] = {"w": weights, **op.by_name(rest)}
    states = [given.pop(role) for role in op.states]
    arrays = {role: value.data for role, value in given.items() if value.data is not None}
    if not _is_standard(op) or len(arrays) < len(given):
        return None
    op_type, gates = _LAYERS[type(op)]
    units, front = arrays["r"].shape[1], w.add.sizes([0])

    def by_gate(role: str, picked: list[int] = gates) -> np.ndarray:
        array = arrays[role]
        split = array.reshape(op.gates, units, *array.shape[1:])
        return split[picked].reshape(1, -1, *array.shape[1:])

    second_bias = np.zeros_like(by_gate("bias"))
    second_bias[0, -units:] = arrays.get("reset_bias", 0)
    inputs = [
        w.get(x),
        w.add.constant(by_gate("w"), name=weights.name),
        w.add.constant(by_gate("r"), name=given["r"].name),
        w.add.constant(np.hstack([by_gate("bias"), second_bias]), name=given["bias"].name),
        "",
        *(w.add("Unsqueeze", w.get(state), front) for state in states),
        *([w.add.constant(by_gate("peephole", gates[:3]))] if "peephole" in arrays else []),
    ]
    outputs = w.add.results(
        op_type,
        inputs,
        [""] * len(node.outputs),
        hidden_size=units,
        direction="reverse" if op.reverse else "forward",
        activations=[_ACTIVATIONS[activation] for activation in op.activations],
        linear_before_reset=1 if "reset_bias" in arrays else None,
    )
    directions = [w.add.sizes([1]), *[front] * len(states)]
    return [
        FileTensor(w.add("Squeeze", name, axis, name=result.name), plain(result.rank))
        for name, axis, result in zip(outputs, directions, node.outputs, strict=True)
    ]

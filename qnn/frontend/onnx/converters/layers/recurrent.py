"""RNN, GRU and LSTM. Each direction becomes one `nn.` node."""

from collections.abc import Sequence

import numpy as np

from qnn.dtypes import FLOAT32, INT32
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.quantized.parameters import Parameters, typed
from qnn.frontend.onnx.layout import Permuted, b, folded, reshaped, stacked
from qnn.frontend.onnx.registry import converter
from qnn.ir import Shape, Size, Value, const, dims
from qnn.op import nn
from qnn.op.compat.onnxruntime.recurrent import DynamicLstm
from qnn.op.nn.layers.recurrent import SIGMOID, Activation, Recurrent

#: The name of each activation's op, and the defaults of its alpha and beta.
_ACTIVATIONS: dict[str, Activation] = {
    "elu": ("elu", 1.0),
    "hardsigmoid": ("hard_sigmoid", 0.2, 0.5),
    "leakyrelu": ("leaky_relu", 0.01),
    **{name: (name,) for name in ("relu", "sigmoid", "softplus", "softsign", "tanh")},
}
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
#: Where the file has each of the op's gates.
_GATES = {"RNN": [0], "GRU": [0, 1, 2], "LSTM": [0, 2, 3, 1]}


def _layer(call: OnnxNode) -> str:
    return call.op_type.removeprefix("DynamicQuantize")


def _activations(call: OnnxNode, directions: int) -> list[tuple[Activation, ...]]:
    defaults = _DEFAULTS[_layer(call)]
    names, count = call.texts("activations", ()) or defaults * directions, len(defaults)
    if len(names) < count * directions:
        raise ModelError(f"activations is {list(names)}; expected {count} for each direction")
    given = [iter(call.numbers(f"activation_{each}", ())) for each in ("alpha", "beta")]
    found = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name} is not supported")
        op, *parameters = _ACTIVATIONS[name.lower()]
        found.append((op, *map(next, given, parameters)))
    return [tuple(found[at * count : (at + 1) * count]) for at in range(directions)]


def _operand(call: OnnxNode, index: int, shape: Shape, order: Sequence[int] = ()) -> Value:
    """An input of this shape, or zeros in place of an optional one."""
    if index > 2 and not call.has(index):
        if index in (5, 6):
            return b.broadcast(const(0, FLOAT32), shape)
        return const(np.zeros(dims.static(shape), FLOAT32))
    value = call.laid(index).arranged(order) if order else call.value(index)
    if not dims.may_match(value.shape, shape):
        raise ModelError(f"input {index} has the shape {value.shape}; expected {shape}")
    return value


def _entry(stack: Value, index: int) -> Value:
    one = stack if stack.shape[0] == 1 else folded(b.slice(stack, 0, index, 1))
    return reshaped(one, stack.shape[1:])


def _blocks(rows: Value, order: Sequence[int], units: int) -> Value:
    """The blocks of `units` rows, in another order."""
    indices = np.add.outer(np.multiply(order, units), np.arange(units)).ravel()
    if np.array_equal(indices, np.arange(*dims.static(rows.shape[:1]))):
        return rows
    return folded(b.gather(rows, indices, 0))


def _lengths(call: OnnxNode, steps: Size, batch: Size) -> Value:
    """Passing the lengths through a gather refuses those that are out of range."""
    return b.gather(b.iota(steps + 1, INT32), _operand(call, 4, (batch,)), 0)


def _typed(call: OnnxNode, index: int, weights: Value, direction: int) -> Value:
    """Integer weights under the scale at `index` and the zero point after it."""
    given = Parameters.read(call, index, weights.dtype)
    directions, (rows,) = call.laid(1).shape[0], dims.static(weights.shape[:1])

    def of_direction(entries: Value) -> Value:
        if entries.shape not in ((directions,), (directions, rows)):
            raise ModelError(f"parameters of the shape {entries.shape} do not fit the weights")
        own = _entry(entries, direction)
        return _blocks(own, _GATES["LSTM"], rows // 4) if own.rank else own

    qtype = given.map(of_direction).qtype(0)
    if qtype is None:
        raise UnsupportedError("the weights' scales must be positive constants")
    return typed(weights, qtype)


def _direction(
    call: OnnxNode, x: Value, directions: int, index: int, reverse: bool
) -> tuple[Value, ...]:
    """The hidden state at every step, and the last states, of one direction."""
    quantized = call.op_type != _layer(call)
    matrices = (0, 2, 1) if quantized else (0, 1, 2)
    (units,) = dims.static(call.laid(2).shape[matrices[2] :][:1] or (0,))
    if call.integer("hidden_size", units) != units or units == 0:
        raise ModelError(f"hidden_size does not fit weights of the shape {call.laid(2).shape}")
    steps, batch, width = x.shape
    gates, activations = _GATES[_layer(call)], _activations(call, directions)[index]
    rows = len(gates) * units
    r = _entry(_operand(call, 2, (directions, rows, units), matrices), index)
    w = _entry(_operand(call, 1, (directions, rows, width), matrices), index)
    biases = _entry(_operand(call, 3, (directions, 2 * rows)), index)
    bias, recurrent_bias = (folded(b.slice(biases, 0, start, rows)) for start in (0, rows))
    order = (1, 0, 2) if call.flag("layout") else (0, 1, 2)
    states = [
        _entry(_operand(call, at, (directions, batch, units), order), index)
        for at in ((5, 6) if _layer(call) == "LSTM" else (5,))
    ]
    extras = {"lengths": _lengths(call, steps, batch)} if call.has(4) else {}
    if _layer(call) == "GRU" and call.flag("linear_before_reset"):
        extras["reset_bias"] = _blocks(recurrent_bias, [2], units)
        recurrent_bias = folded(b.pad(_blocks(recurrent_bias, [0, 1], units), [(0, units)], 0))
    parameters = [w, r, folded(bias + recurrent_bias)]
    if _layer(call) == "LSTM" and call.has(7):
        peephole = _entry(_operand(call, 7, (directions, 3 * units)), index)
        parameters.append(folded(b.pad(peephole, [(0, units)], 0)))
    coupled = _layer(call) == "LSTM" and call.flag("input_forget")
    if coupled:
        if activations[0] != SIGMOID or quantized:
            raise UnsupportedError("input_forget is supported only with float sigmoid gates")
        # The file's forget gate is 1 - sigmoid(input), which is sigmoid(-input).
        gates, signs = [0, 3, 1], np.repeat([-1, 1, 1, 1], units)
        parameters = [folded(p * signs.reshape(-1, *[1] * (p.rank - 1))) for p in parameters]
    w, r, bias, *peepholes = (_blocks(each, gates, units) for each in parameters)
    extras.update(zip(["peephole"], peepholes, strict=False))
    kind: type[Recurrent] = {"RNN": nn.Rnn, "GRU": nn.Gru, "LSTM": nn.Lstm}[_layer(call)]
    if quantized:
        kind, (w, r) = DynamicLstm, (_typed(call, at, m, index) for at, m in ((8, w), (10, r)))
    op = kind(
        activations=activations,
        reverse=reverse,
        clip=call.number("clip") if "clip" in call.attributes else None,
        extras=tuple(extras),
        **({"coupled": True} if coupled else {}),
    )
    outputs, *last = op.apply(x, w, r, bias, *states, *extras.values())
    if "lengths" in extras:
        # An empty sequence ends with zeros, not with its initial state.
        started = b.gt(b.reshape(extras["lengths"], (batch, 1)), 0)
        last = [b.select(started, state, 0) for state in last]
    return outputs, *last


@converter("RNN", "GRU", "LSTM", "com.microsoft.DynamicQuantizeLSTM", ignores=("output_sequence",))
def recurrent(call: OnnxNode) -> list[Permuted]:
    batch_first = call.flag("layout")
    x = call.laid(0).arranged((1, 0, 2) if batch_first else (0, 1, 2))
    direction = call.choice("direction", "forward", "reverse", "bidirectional")
    reverses = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    runs = [_direction(call, x, len(reverses), at, back) for at, back in enumerate(reverses)]
    outputs, *states = zip(*runs, strict=True)
    # Exporters go on to join the directions along the last axis, which is free in this order.
    return [
        Permuted(stacked(outputs, 2), (1, 0, 2, 3) if batch_first else (0, 2, 1, 3)),
        *(Permuted(stacked(each, 0), (1, 0, 2) if batch_first else (0, 1, 2)) for each in states),
    ]

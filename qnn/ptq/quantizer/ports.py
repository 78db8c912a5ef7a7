"""Gives a quantized graph integer inputs, outputs and state in the place of float ones."""

import attrs

from qnn import dtypes
from qnn.dtypes import FLOAT32, INT8, UINT8, DType
from qnn.ir import Graph, Node, QType, State, Tensor, Value
from qnn.ir.rewrite import replay
from qnn.op.builder import qtype_of
from qnn.op.forms import are_activations, stored
from qnn.op.quantized.quantization import Quantize, Requantize, dequantize
from qnn.op.runtimes import rounding_of
from qnn.ptq.profiler.histogram import Histogram
from qnn.ptq.profiler.profiles import Profile
from qnn.ptq.quantizer.settings import Settings
from qnn.ptq.source.naming import tensor_keys

PORTS = {"float": FLOAT32, "int8": INT8, "uint8": UINT8}


def with_integer_ports(
    graph: Graph, source: Graph, profile: Profile, settings: Settings, dtype: DType
) -> Graph:
    """`graph` was quantized from `source`. A port keeps the scale of the integers behind it."""
    keys, users = tensor_keys(source), graph.users()
    schema, rounding = attrs.evolve(settings.schema, dtype=INT8), rounding_of(settings.arithmetic)

    def port_type(old: Value, at_hand: list[QType]) -> QType:
        found = next((t for t in at_hand if t.dtype.itemsize == 1 and not t.channels), None)
        if found is None:
            seen = profile.histogram(keys[old]) if old.data is None else Histogram.of(old.data)
            found = schema.activation(seen.low, seen.high)
        zero = found.zero_point - dtypes.qmin(found.dtype) + dtypes.qmin(dtype)
        return QType(dtype, found.scale, zero)

    def integers(x: Value, qtype: QType) -> Value:
        if (behind := stored(x)) is None:
            return Quantize(qtype, rounding)(x)
        return behind if behind.qtype == qtype else Requantize(qtype, rounding)(behind)

    memo: dict[Value, Value] = {}

    def declare(x: Value, qtype: QType) -> Value:
        port = Value(Tensor(x.shape, qtype), x.name)
        memo[x] = dequantize(port)
        return port

    def rule(node: Node, operands: tuple[Value, ...]) -> Value | None:
        reads_port = node.inputs and node.inputs[0] in graph.sources and stored(operands[0])
        return (
            integers(operands[0], node.op.out)
            if reads_port and isinstance(node.op, Quantize)
            else None
        )

    inputs = list(graph.inputs)
    for at, (x, old) in enumerate(zip(graph.inputs, source.inputs, strict=True)):
        if x.dtype == FLOAT32 != dtype:
            wanted = [node.op.out for node in users[x] if isinstance(node.op, Quantize)]
            inputs[at] = declare(x, port_type(old, wanted))
    kept = {
        state: declare(state.value, qtype_of(update))
        for state in graph.states
        if settings.integers_only and (update := stored(state.update)) and are_activations(update)
    }
    replay(graph.nodes, memo, rule)
    outputs = []
    for y, old in zip(graph.outputs, source.outputs, strict=True):
        new = memo.get(y, y)
        if y.dtype == FLOAT32 != dtype:
            behind = stored(new)
            new = integers(new, port_type(old, [qtype_of(behind)] if behind else []))
        outputs.append(new.named(y.name))
    states = []
    for state in graph.states:
        update = memo.get(state.update, state.update)
        if state in kept:
            qtype = qtype_of(kept[state])
            state = State(kept[state], integers(update, qtype), qtype.from_real(state.initial))
        else:
            state = State(state.value, update, state.initial)
        states.append(state)
    ported = Graph(inputs, outputs, states, definitions=list(memo.values()))
    return ported.noting(unrounded=graph.notes.unrounded)

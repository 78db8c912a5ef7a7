"""The LSTM, in float, hybrid and integer forms, and the plain RNN in float."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, INT8
from qnn.frontend.tflite.call import ACTIVATION_RANGES, TfliteOperator, b, hybrid_weights
from qnn.frontend.tflite.file import schema
from qnn.frontend.tflite.registry import converter
from qnn.ir import Op, QType, Value, const, dims
from qnn.op import nn
from qnn.op.builder import qtype_of
from qnn.op.compat.tflite.hybrid import HybridLstm
from qnn.op.nn.layers.recurrent import SIGMOID, TANH, Activation
from qnn.op.quantized.layers.lstm import Lstm
from qnn.op.quantized.quantization import Dequantize
from qnn.op.support.checks import require_rank

#: Where each operand's parts are among the inputs, for the gates input, forget, candidate, output.
_BY_GATE = {
    "w": (1, 2, 3, 4),
    "r": (5, 6, 7, 8),
    "bias": (12, 13, 14, 15),
    "peephole": (9, 10, 10, 11),  # The candidate has none, and its rows go unused.
    "norm_scale": (20, 21, 22, 23),
}
_WHOLE = {"projection": 16, "projection_bias": 17}
_HIDDEN, _CELL = 18, 19


def _stacked(call: TfliteOperator, role: str, indices: Sequence[int]) -> Value:
    """The gates' tensors as one constant, with each gate's scale on its rows."""
    parts, arrays = [call.input(i) for i in indices], [call.constant(i) for i in indices]
    alike = len({(part.shape, part.dtype, part.qtype is None) for part in parts}) == 1
    call.require(alike and parts[0].rank in (1, 2), f"the gates' {role} differ in shape or type")
    if role == "r" and parts[0].rank == 1:
        arrays = [np.diag(array) for array in arrays]
    data, name = np.concatenate(arrays), f"{call.output().name}/{role}"
    if role == "bias" or parts[0].qtype is None:
        return const(data, name=name)
    call.require(all(p.type.channel_axis in (None, 0) for p in parts), f"{role} has column scales")
    scales = [np.broadcast_to(qtype_of(part).scale, len(arrays[0])) for part in parts]
    return const(data, QType(data.dtype, np.concatenate(scales), 0, 0), name=name)


def _weights(call: TfliteOperator, coupled: bool) -> dict[str, Value]:
    """The constant operands by name: w, r, bias, and then the extras."""
    given = {
        role: _stacked(call, role, indices[coupled:])
        for role, indices in _BY_GATE.items()
        if role in ("w", "r", "bias") or call.has_input(indices[1])
    }
    given |= {role: call.input(index) for role, index in _WHOLE.items() if call.has_input(index)}
    call.require(
        "projection" in given or "projection_bias" not in given, "a bias has no projection"
    )
    return given


def _activation(call: TfliteOperator) -> Activation:
    code = call.option("fused_activation_function")
    if code == schema.ActivationFunctionType.TANH:
        return TANH
    if code not in ACTIVATION_RANGES:
        call.unsupported(f"the activation {code} is neither tanh nor a clamp")
    return ("clip", *ACTIVATION_RANGES[code])


def _clip(call: TfliteOperator, option: str) -> float | None:
    limit: float = call.option(option)
    call.require(limit >= 0, f"{option} is {limit}")
    return limit if 0 < limit < math.inf else None


def _intermediate(call: TfliteOperator, index: int) -> QType:
    tensors = call.operator.intermediates
    qtype = tensors[index].qtype if index < len(tensors) else None
    call.require(qtype is not None and not qtype.channels, f"intermediate {index} needs one scale")
    assert qtype is not None
    return qtype


def _peephole_as_litert_reads(peephole: Value, gates: int, outputs: int) -> Value:
    """LiteRT's integer kernel applies only as many weights of each gate as there are outputs."""
    if peephole.data is None or peephole.rank != 1:
        return peephole
    used = np.tile(np.arange(len(peephole.data) // gates) < outputs, gates)
    return const(peephole.data * used, peephole.type.element, name=peephole.name)


def _sequence(call: TfliteOperator) -> Value:
    """The input as (time, batch, features)."""
    x, single = call.input(), "SEQUENCE" not in call.name
    require_rank("the input", x.type, 2 if single else 3)
    if single:
        return b.reshape(x, (1, *x.shape))
    return x if call.option("time_major") else b.transpose(x, (1, 0, 2))


def _like_input(call: TfliteOperator, y: Value) -> Value:
    """Undo `_sequence` for the result."""
    if "SEQUENCE" not in call.name:
        return b.reshape(y, y.shape[1:])
    if call.option("time_major"):
        return y
    return b.transpose(
        y.named(f"{call.output().name}/{call.name.rpartition('_')[2].lower()}"), (1, 0, 2)
    )


@converter("UNIDIRECTIONAL_SEQUENCE_LSTM", "LSTM")
def lstm(call: TfliteOperator) -> Value:
    if call.name == "LSTM" and (call.option("kernel_type") or len(call.operator.intermediates) > 5):
        call.unsupported("the basic kernel, and the one with 8-bit gates, are not supported")
    x, coupled = _sequence(call), not call.has_input(1)
    given = _weights(call, coupled)
    require_rank("r", given["r"].type, 2)
    rows, outputs = dims.static(given["r"].shape)
    units = rows // (4 - coupled)
    states = [call.state(_HIDDEN, (x.shape[1], outputs)), call.state(_CELL, (x.shape[1], units))]
    form = nn.Lstm(
        extras=tuple(given)[3:],
        coupled=coupled,
        cell_clip=_clip(call, "cell_clip"),
        projection_clip=_clip(call, "proj_clip"),
    )
    op = _float_op(call, form, given) if x.dtype == FLOAT32 else _integer_op(call, form, given)
    w, r, bias, *extras = given.values()
    y, hidden, cell = op.apply(x, w, r, bias, *states, *extras)
    call.update(_HIDDEN, hidden)
    call.update(_CELL, cell)
    return _like_input(call, y)


def _float_op(call: TfliteOperator, form: nn.Lstm, given: dict[str, Value]) -> Op:
    """The op for float data. Hybrid weights in `given` are adapted to it."""
    op = attrs.evolve(form, activations=(SIGMOID, _activation(call), _activation(call)))
    if given["w"].qtype is None:
        return op
    given.update({role: hybrid_weights(value) for role, value in given.items()})
    if "peephole" in given:
        given["peephole"] = Dequantize()(given["peephole"])
    asymmetric = bool(call.option("asymmetric_quantize_inputs"))
    return HybridLstm(**attrs.asdict(op, recurse=False), asymmetric=asymmetric)


def _integer_op(call: TfliteOperator, form: nn.Lstm, given: dict[str, Value]) -> Op:
    """The op for integer data. The weights in `given` are adapted to it."""
    # The integer kernels apply tanh, whatever the option says.
    call.ignore("fused_activation_function")
    gates = range(form.coupled, 4) if "norm_scale" in given else ()
    if "peephole" in given:
        (outputs,) = dims.static(given["r"].shape[1:])
        given["peephole"] = _peephole_as_litert_reads(given["peephole"], form.gates, outputs)
    # tflite-micro has only the plain form, and LiteRT only int8 with a cell of 2^-15 or coarser.
    plain = not (form.coupled or form.extras)
    cell = call.tensor(_CELL).qtype
    too_fine = cell is not None and np.max(cell.scale) < 2**-15.5
    micro = plain and (call.micro or call.input().dtype != INT8 or too_fine)
    return Lstm(
        extras=form.extras,
        coupled=form.coupled,
        cell_clip=form.cell_clip,
        projection_clip=form.projection_clip,
        gate_scales=[_intermediate(call, gate).scale for gate in gates],
        unprojected=None if micro else _intermediate(call, 4),
        kernel="tflite-micro" if micro else "litert",
    )


@converter("UNIDIRECTIONAL_SEQUENCE_RNN", "RNN")
def rnn(call: TfliteOperator) -> Value:
    x, (w, r, bias) = _sequence(call), map(call.input, (1, 2, 3))
    if w.dtype != FLOAT32:
        call.unsupported(f"the weights are {w.dtype}; expected float32")
    require_rank("r", r.type, 2)
    op = nn.Rnn(activations=(_activation(call),))
    y, hidden = op.apply(x, w, r, bias, call.state(4, (x.shape[1], r.shape[1])))
    call.update(4, hidden)
    return _like_input(call, y)

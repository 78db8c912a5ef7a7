"""`qnn.ptq.quantize`."""

import math
import numbers
from collections.abc import Iterable

from qnn.errors import InputError
from qnn.ir import Graph
from qnn.op import nn
from qnn.op.runtimes import TFLITE
from qnn.ptq.batches import Batch
from qnn.ptq.profiler.profiles import Profile
from qnn.ptq.quantizer.calibration import CALIBRATIONS
from qnn.ptq.quantizer.conversion import Converter
from qnn.ptq.quantizer.ports import PORTS, with_integer_ports
from qnn.ptq.quantizer.schema import PRECISIONS, SCHEMAS, Schema
from qnn.ptq.quantizer.search import FALLBACKS, within_bound
from qnn.ptq.quantizer.settings import ARITHMETICS, Settings, choice, selected
from qnn.ptq.source.layers import checksums
from qnn.ptq.source.naming import as_kinds, as_names, kind_of, tensor_keys
from qnn.ptq.source.preparation import prepare


def quantize(
    graph: Graph,
    profile: Profile,
    *,
    schema: str = "asymmetric",
    precision: str = "int8",
    calibration: str = "mse",
    per_channel: bool = True,
    bias_correction: bool = True,
    keep_float: Iterable[str] | None = (),
    keep_int16: Iterable[str] | None = (),
    lower: Iterable[str] | None = (),
    max_error: float | None = None,
    batches: Iterable[Batch] | None = None,
    fallback: str = "float",
    io: str = "float",
    arithmetic: str = "onnxruntime",
) -> Graph:
    """Return a graph that computes on integers. Its float inputs and outputs take the dtype `io`.

    `arithmetic` says whose ops and rounding it is made of; a `.tflite` file needs "tflite".
    `keep_float` and `keep_int16` list op kinds and node names. The kinds in `lower` are quantized
    component by component. Given `max_error` and `batches`, the most sensitive layers move to the
    `fallback`, "float" or "int16", until each output's relative RMS error on them is within it.
    """
    prepared, invented = prepare(graph)
    if not isinstance(profile, Profile):
        raise InputError(f"profile is a {type(profile).__name__}; expected a qnn.ptq.Profile")
    keep_float = as_names("keep_float", keep_float)
    ports = PORTS[choice("io", io, PORTS)]
    for_tflite = choice("arithmetic", arithmetic, ARITHMETICS) == TFLITE
    if for_tflite and schema == "symmetric_with_uint8":
        raise InputError(f"schema is {schema!r}, but TFLite's layers take no uint8 beside int8")
    settings = Settings(
        arithmetic=arithmetic,
        schema=Schema(
            choice("schema", schema, SCHEMAS),
            PRECISIONS[choice("precision", precision, PRECISIONS)],
            byte_weights=for_tflite,
        ),
        calibration=choice("calibration", calibration, CALIBRATIONS),
        per_channel=bool(per_channel),
        bias_correction=bool(bias_correction),
        lower=as_kinds("lower", lower, graph)
        | (_without_operator(prepared, profile) if for_tflite else set()),
        float_kinds={name.lower() for name in keep_float},
        in_float=selected("keep_float", keep_float, graph, prepared, invented),
        in_int16=selected("keep_int16", keep_int16, graph, prepared, invented),
    )
    choice("fallback", fallback, FALLBACKS)
    # A profile may leave out what bodies hold, which then stays in float.
    outer = {*tensor_keys(prepared).values(), *profile.checksums}
    profile.require_weights({key: crc for key, crc in checksums(prepared).items() if key in outer})
    for key in tensor_keys(prepared).values():
        profile.histogram(key)
    if max_error is None and batches is None:
        result = Converter(prepared, profile, settings).convert()
    elif max_error is None or batches is None:
        raise InputError("max_error and batches go together: the error is measured on the batches")
    elif not isinstance(max_error, numbers.Real) or not 0 < max_error < math.inf:
        raise InputError(f"max_error is {max_error!r}; expected a positive number, such as 0.05")
    else:
        result = within_bound(prepared, profile, settings, float(max_error), batches, fallback)
    if io == "float" and not (for_tflite and result.states):
        return result
    return with_integer_ports(result, prepared, profile, settings, ports)


def _without_operator(prepared: Graph, profile: Profile) -> set[str]:
    """The kinds of norm, which TFLite has only in parts, if the profile holds those."""
    keys = tensor_keys(prepared)
    norms = [node for node in prepared.nodes if isinstance(node.op, nn.BatchNorm | nn.LayerNorm)]
    split = {key.rpartition("/")[0] for key in profile.tensors}
    return {kind_of(node.op) for node in norms if keys.get(node.outputs[0]) in split}

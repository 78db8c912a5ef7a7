"""`qnn.ptq.quantize`."""

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs

from qnn.dtypes import INT8
from qnn.errors import InputError
from qnn.ir import Graph
from qnn.ir.graph import all_nodes
from qnn.op import nn
from qnn.op.runtimes import TFLITE
from qnn.ptq import doubts, hessians
from qnn.ptq.batches import Batch, CallInputs, calls
from qnn.ptq.profiler.profiles import Profile
from qnn.ptq.quantizer import unrounded
from qnn.ptq.quantizer.conversion import Converter
from qnn.ptq.quantizer.factors import with_source_names
from qnn.ptq.quantizer.fallback import raising, search
from qnn.ptq.quantizer.matching import matched
from qnn.ptq.quantizer.parts import Parts
from qnn.ptq.quantizer.ports import PORTS, with_integer_ports
from qnn.ptq.quantizer.ranges.calibration import CALIBRATIONS
from qnn.ptq.quantizer.ranges.schema import PRECISIONS, SCHEMAS, Schema
from qnn.ptq.quantizer.rescaling import chains, equalization
from qnn.ptq.quantizer.settings import ARITHMETICS, Settings, choice, selected
from qnn.ptq.quantizer.weights import Rounder
from qnn.ptq.source.layers import is_layer
from qnn.ptq.source.naming import all_keys, as_kinds, as_names, kind_of, tensor_keys
from qnn.ptq.source.preparation import prepare

#: The result is tried on about this many of the samples.
_TRIAL_SAMPLES = 16
#: Past this error, each op's share of it is measured, unless the model has more weights than that.
_NOTABLE_ERROR, _MOST_WEIGHTS = 0.03, 2**24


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
    equalize: bool = True,
    progress: bool = True,
) -> Graph:
    """Return a graph that computes on integers. Its float inputs and outputs take the dtype `io`.

    `arithmetic` says whose ops and rounding it is made of; a `.tflite` file needs "tflite".
    `keep_float` and `keep_int16` list op kinds and node names. The kinds in `lower` are quantized
    component by component. With `equalize`, channels are rescaled to suit one scale, and the few
    layers that stay too coarse move to the `fallback`, "float" or "int16"; before float, a dense
    one gets a scale for each token. Given `batches`, weights are rounded so as to keep each layer's
    output close. Given `max_error` too, the most sensitive layers move to the fallback until each
    output's relative RMS error on them is within it.
    """
    prepared, invented = prepare(graph)
    if not isinstance(profile, Profile):
        raise InputError(f"profile is a {type(profile).__name__}; expected a qnn.ptq.Profile")
    keep_float = as_names("keep_float", keep_float)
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
        equalize=bool(equalize),
        float_outputs=choice("io", io, PORTS) == "float" and not for_tflite,
        lower=as_kinds("lower", lower, graph)
        | (_without_operator(prepared, profile) if for_tflite else set()),
        float_kinds={name.lower() for name in keep_float},
        in_float=selected("keep_float", keep_float, graph, prepared, invented),
        in_int16=selected("keep_int16", keep_int16, graph, prepared, invented),
    )
    choice("fallback", fallback, search.FALLBACKS)
    if max_error is not None and batches is None:
        raise InputError("max_error and batches go together: the error is measured on the batches")
    if max_error is not None and not (
        isinstance(max_error, numbers.Real) and 0 < max_error < math.inf
    ):
        raise InputError(f"max_error is {max_error!r}; expected a positive number, such as 0.05")
    profile, unknown = matched(profile, graph, prepared)
    settings = raising.raised(settings, unknown, "float")
    doubts.check_data(prepared, profile)
    data = None if batches is None else calls(prepared, batches, "rounding" * progress)
    result, final = _quantized(prepared, profile, settings, data, max_error, fallback, progress)
    if for_tflite:
        _check_for_tflite(result, Parts(prepared, profile, settings), final)
    if io != "float" or (for_tflite and result.states):
        result = with_integer_ports(result, prepared, profile, settings, PORTS[io])
    return result.noting(half_ports=graph.notes.half_ports)


def _quantized(
    prepared: Graph,
    profile: Profile,
    settings: Settings,
    data: Iterator[CallInputs] | None,
    max_error: float | None,
    fallback: str,
    progress: bool,
) -> tuple[Graph, Settings]:
    """The result, and the settings with the ops that were raised for `max_error`."""
    given = (prepared, profile)
    shortened = chains.shorten(*given, settings) if settings.integers_only else given
    source, trial = equalization.equalize(*shortened, settings), list[CallInputs]()
    room, chosen = raising.room(settings, len(source.noises)), list[str]()
    if max_error is None:
        chosen = raising.by_estimate(source.noises, room)
    if fallback == "float" and (dynamic := raising.per_token(source.noises, chosen)):
        # Rescaling the input of these would only coarsen their weights.
        settings = attrs.evolve(settings, per_token=dynamic)
        source = equalization.equalize(*shortened, settings)
        chosen = [key for key in chosen if key not in dynamic]
    most = _TRIAL_SAMPLES if max_error is None else math.inf
    found = {} if data is None else hessians.collect(source.graph, _keeping(data, trial, most))
    rounder = Rounder(found, settings.bias_correction, progress)

    def converter(changed: Settings) -> Converter:
        return Converter(source.graph, source.profile, changed, rounder)

    if max_error is not None:
        result, final = search.within_bound(converter, settings, float(max_error), trial, fallback)
    else:
        final = settings = raising.raised(settings, chosen, fallback)
        if trial:
            result = _tried(converter, settings, trial, room - len(chosen), fallback)
        else:
            result = converter(settings).convert()
            doubts.check_coarse(raising.ruinous(source.noises, chosen))
    rounder.close()
    return with_source_names(result, source.rescaled, prepared, profile, settings), final


def _check_for_tflite(result: Graph, parts: Parts, settings: Settings) -> None:
    """Warn of floats that nobody asked for, and of what 8 bits would ruin."""
    keys = all_keys(result)
    doubts.check_integers_only(
        node
        for node in all_nodes(result)
        if keys.get(node.outputs[0]) not in settings.in_float
        and kind_of(node.op) not in settings.float_kinds
    )
    if settings.schema.dtype == INT8:
        feeding = {parts.owners[x] for x in unrounded.before_a_logarithm(parts) if is_layer(x)}
        doubts.check_logarithms(sorted(feeding - settings.in_int16 - settings.in_float))


def _keeping(
    data: Iterator[CallInputs], kept: list[CallInputs], samples: float
) -> Iterator[CallInputs]:
    """Pass the calls on, and copy the first into `kept`."""
    for call in data:
        if samples > 0:
            kept.append(call.copy())
            samples -= call.samples
        yield call


def _tried(
    converter: Callable[[Settings], Converter],
    settings: Settings,
    trial: Sequence[CallInputs],
    room: int,
    fallback: str,
) -> Graph:
    """Convert, raise up to `room` layers that cause most of the error, and warn if it is poor."""
    first = converter(settings)
    result, source = first.convert(), first.prepared
    error = search.error_on(source, result, trial)
    small = sum(x.data.size for x in source.values() if x.data is not None) <= _MOST_WEIGHTS
    if error <= (_NOTABLE_ERROR if room and small else doubts.POOR_ERROR):
        return result
    errors = search.sensitivities(first, trial if small else trial[:1])
    if chosen := raising.by_measure(errors, room):
        result = converter(raising.raised(settings, chosen, fallback)).convert()
        error = search.error_on(source, result, trial)
    doubts.check_error(error, [key for key in errors if key not in chosen][:3])
    return result


def _without_operator(prepared: Graph, profile: Profile) -> set[str]:
    """The kinds of norm, which TFLite has only in parts, if the profile holds those."""
    keys = tensor_keys(prepared)
    norms = [node for node in prepared.nodes if isinstance(node.op, nn.BatchNorm | nn.LayerNorm)]
    split = {key.rpartition("/")[0] for key in profile.tensors}
    return {kind_of(node.op) for node in norms if keys.get(node.outputs[0]) in split}

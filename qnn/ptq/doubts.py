"""The warnings of quantization. Each names a cause and a cure."""

import itertools
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping, Sequence

from qnn.ir import Graph, Node
from qnn.op import nn, prim
from qnn.ptq.profiler.profiles import Profile
from qnn.ptq.source.naming import kind_of, short_name, tensor_keys

_ENOUGH_SAMPLES = 10
#: An output with a greater relative RMS error has an SNR under 14 dB.
POOR_ERROR = 0.2


class QuantizationWarning(UserWarning):
    """A doubt about a quantized model."""


def warn(message: str) -> None:
    """The warning points at the line that called into `qnn.ptq`."""
    frames = traceback.walk_stack(sys._getframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    depth = len(list(itertools.takewhile(lambda name: name.startswith("qnn.ptq."), modules)))
    warnings.warn(message, QuantizationWarning, stacklevel=depth + 1)


def check_data(prepared: Graph, profile: Profile) -> None:
    if profile.samples < _ENOUGH_SAMPLES:
        warn(
            f"the profile has too few samples ({profile.samples}), so other data will overflow its "
            "ranges; profile on a hundred or so"
        )
    keys = tensor_keys(prepared)
    for value in prepared.inputs:
        seen = profile.histogram(keys[value]) if value in keys else None
        if seen and seen.total > 1 and seen.low == seen.high and not seen.infinities:
            warn(
                f"the input {value.name!r} never varied in the profile: it was always "
                f"{seen.low:g}, so other values will be lost. Profile on real values; if an output "
                "feeds it, say so with feed_back (--feed-back)"
            )


def check_coarse(decibels: Mapping[str, float]) -> None:
    """`decibels` has the estimated SNR of the layers that are left too coarse, worst first."""
    if decibels:
        figures = [f"{short_name(key)!r} ({snr:.0f} dB)" for key, snr in decibels.items()]
        warn(
            f"8 bits are too coarse for the input of {_listed(figures)}; name the layers in "
            "keep_float or keep_int16 (--keep-float), or set max_error (--max-error)"
        )


def check_error(error: float, causes: Sequence[str]) -> None:
    if error > POOR_ERROR:
        names = _listed([repr(short_name(each)) for each in causes])
        warn(
            f"the result is poor: an output's error is {error:.0%} of its size"
            + f", most of it from {names}" * bool(causes)
            + "; name the layers in keep_float (--keep-float), or bound the error with max_error "
            "(--max-error)"
        )


def check_integers_only(nodes: Iterable[Node]) -> None:
    kinds = {
        kind_of(node.op) if node.op.name.startswith("nn.") else node.op.name
        for node in nodes
        if _computes_in_float(node)
    }
    if kinds:
        warn(
            f"TFLite has no integer form of {_listed(sorted(kinds))} here, so the graph is not of "
            "integers only; replace such ops in the model, or register a qnn.quantized_form"
        )


def _computes_in_float(node: Node) -> bool:
    op = node.op
    computes = op.name.startswith("nn.") or isinstance(op, prim.Elementwise | prim.Reduce)
    reads_floats = any(x.dtype.kind == "f" for x in node.inputs)
    return computes and reads_floats and not isinstance(op, nn.Assume)


def check_logarithms(layers: Sequence[str]) -> None:
    """`layers` are those that feed a logarithm and were rounded to 8 bits."""
    if layers:
        names = _listed([repr(short_name(each)) for each in layers])
        warn(
            f"a logarithm reads {names}, whose small values 8 bits lose; compute these features "
            "outside the model, or take the default arithmetic, which leaves them in float"
        )


def _listed(items: Sequence[str], most: int = 3) -> str:
    return ", ".join(items[:most]) + f" and {len(items) - most} more" * (len(items) > most)

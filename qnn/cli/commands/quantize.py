"""Quantize a float model, and report how accurate the result is.

The report is measured on --eval, or else on the first samples of --data.
"""

import argparse
import collections
from typing import Any

import attrs

import qnn
from qnn import files
from qnn.cli import arguments, output
from qnn.cli.commands import compare, profile
from qnn.cli.commands.inspect import arithmetic_of
from qnn.cli.data import DataOptions, Dataset, add_data_options
from qnn.ir import Node
from qnn.ir.graph import all_nodes
from qnn.op.runtimes import ONNXRUNTIME, TFLITE
from qnn.ptq import doubts
from qnn.ptq.dynamic import BITS
from qnn.ptq.quantizer.fallback.search import FALLBACKS
from qnn.ptq.quantizer.ports import PORTS
from qnn.ptq.quantizer.ranges.calibration import CALIBRATIONS
from qnn.ptq.quantizer.ranges.schema import PRECISIONS, SCHEMAS
from qnn.ptq.quantizer.settings import ARITHMETICS

_REPORT_SAMPLES, _ROUNDING_SAMPLES = 200, 1024
_WORST_LAYERS = 5
_PASSED_ON = (
    *("schema", "precision", "calibration", "per_channel", "bias_correction"),
    *("keep_float", "keep_int16", "lower", "fallback", "io", "equalize"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--profile", metavar="P.json", help="a profile from `qnn profile`")
    source.add_argument("--data", nargs="+", metavar="DATA", help="data to profile on now")
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="a .qnn, .onnx or .tflite file"
    )
    parser.add_argument("--eval", nargs="+", metavar="DATA", help="other data to measure on")
    compare.add_report_options(parser)
    group = parser.add_argument_group("quantization")
    add = group.add_argument
    add("--schema", choices=SCHEMAS, default="asymmetric", help="default: %(default)s")
    add("--precision", choices=PRECISIONS, default="int8", help="default: %(default)s")
    add("--calibration", choices=CALIBRATIONS, default="mse", help="default: %(default)s")
    add("--io", choices=PORTS, default="float", help="of inputs and outputs; default: %(default)s")
    add("--arithmetic", choices=ARITHMETICS, help="default: tflite for a .tflite, else onnxruntime")
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "default": True}
    add("--per-channel", help="one weight scale for each channel", **switch)
    add("--bias-correction", help="cancel the mean error of rounded weights", **switch)
    add("--equalize", help="rescale channels, and raise the layers that stay coarse", **switch)
    add("--round-on-data", help="round weights against each layer's error on --data", **switch)
    arguments.add_list(group, "--keep-float", "NAME", "op kinds or nodes to leave in float")
    arguments.add_list(group, "--keep-int16", "NAME", "op kinds or nodes to compute in int16")
    arguments.add_list(group, "--lower", "KIND", "op kinds to quantize component by component")
    add(
        "--max-error",
        type=arguments.positive_number,
        metavar="E",
        help="move layers to the fallback until each output's relative RMS error is within E",
    )
    add("--fallback", choices=FALLBACKS, default="float", help="default: %(default)s")
    add = parser.add_argument_group("dynamic quantization, which needs no data").add_argument
    add("--dynamic", action="store_true", help="quantize activations as the model runs")
    add("--bits", type=int, choices=BITS, default=8, help="of a weight; default: %(default)s")
    add("--block", type=int, metavar="N", help="weights that share a scale; default: a channel's")
    add = parser.add_argument_group("an .onnx output").add_argument
    add("--form", choices=("qdq", "qoperator"), default="qdq", help="default: %(default)s")
    add("--exact", help="store int8 and int16 so that ONNX Runtime gives qnn's results", **switch)
    profile.add_profiling_options(parser)
    add_data_options(parser)


def run(args: argparse.Namespace) -> None:
    _check_usage(args)
    arithmetic = _arithmetic(args)
    for path in filter(None, (args.output, args.html)):
        files.require_folder_of(path)
    graph, options = arguments.load_model(args), DataOptions.of(args)
    trial = _trial(graph, options, args)
    labels = compare.labels_for(graph, trial, args) if trial else None
    quantized, how = _quantized(graph, options, trial, arithmetic, args)
    found = qnn.ptq.compare(graph, quantized, trial, labels) if trial else None
    if found and args.eval and not (args.max_error or args.dynamic):
        error = max(each.relative_error for each in found.outputs)
        doubts.check_error(error, [cause.name for cause in found.causes[:3]])
    qnn.save(quantized, args.output, form=args.form, exact=args.exact)
    if found and args.html:
        compare.save_page(args.html, found, args.model, args.output)
    layers, floats = _census(quantized)
    if args.json:
        report = {"saved": args.output, "layers_by_type": layers, "float_ops": floats}
        measured_on = "eval" if args.eval else "calibration" if found else None
        figures = compare.as_json(found) if found else {}
        output.show_json(report | {"measured_on": measured_on} | figures)
        return
    output.show(f"Saved {args.output}, {how}.")
    output.show(f"Layers: {output.counts_text(layers)}. In float: {output.counts_text(floats)}.")
    if found is None:
        output.show("Accuracy was not measured; --eval DATA does that.")
        return
    which = "evaluation samples" if args.eval else "calibration samples (--eval takes others)"
    output.show(f"\nAgainst the float model, on {found.samples} {which}:")
    compare.show(found, _WORST_LAYERS)


def _check_usage(args: argparse.Namespace) -> None:
    if not (args.profile or args.data or args.dynamic):
        args.parser.error("one of the arguments --profile --data --dynamic is required")
    static = sorted({*_PASSED_ON, "profile", "max_error", "arithmetic"} - {"keep_float"})
    for name in static if args.dynamic else ("bits", "block"):
        if (getattr(args, name) or None) != (args.parser.get_default(name) or None):
            relation = "does not go with" if args.dynamic else "needs"
            args.parser.error(f"--{name.replace('_', '-')} {relation} --dynamic")


def _quantized(
    graph: qnn.Graph,
    options: DataOptions,
    trial: Dataset | None,
    arithmetic: str,
    args: argparse.Namespace,
) -> tuple[qnn.Graph, str]:
    """The result, and a few words on how it was made."""
    batches = trial if args.max_error else None
    if args.data and args.round_on_data and not args.max_error:
        batches = _first(graph, args.data, options, _ROUNDING_SAMPLES)
    if args.dynamic:
        if arithmetic == TFLITE:
            raise qnn.InputError(f"--dynamic writes .qnn or .onnx, and not {args.output}")
        quantized = qnn.ptq.quantize_dynamic(
            graph, args.bits, args.block, batches, keep_float=args.keep_float
        )
        return quantized, "with activations that are quantized as it runs"
    if args.profile:
        recorded = qnn.ptq.Profile.load(args.profile)
    else:
        recorded = profile.record(graph, Dataset(graph, args.data, options), args)
    chosen = {name: getattr(args, name) for name in _PASSED_ON}
    quantized = qnn.ptq.quantize(
        graph, recorded, arithmetic=arithmetic, max_error=args.max_error, batches=batches, **chosen
    )
    return quantized, f"calibrated on {recorded.samples} samples"


def _arithmetic(args: argparse.Namespace) -> str:
    suffix = files.as_path(args.output).suffix.lower()
    if suffix not in (".qnn", ".onnx", ".tflite"):
        expected = "expected .qnn, .onnx or .tflite"
        raise qnn.InputError(f"cannot tell the format of {args.output}; {expected}")
    if suffix == ".tflite" and args.arithmetic == ONNXRUNTIME:
        raise qnn.InputError(f"{args.output} needs --arithmetic tflite")
    return args.arithmetic or (TFLITE if suffix == ".tflite" else ONNXRUNTIME)


def _trial(graph: qnn.Graph, options: DataOptions, args: argparse.Namespace) -> Dataset | None:
    """The data that the result is measured on."""
    if args.eval:
        return Dataset(graph, args.eval, options)
    if args.data:
        return _first(graph, args.data, options, _REPORT_SAMPLES)
    for option in ("max_error", "labels", "html"):
        if getattr(args, option):
            raise qnn.InputError(f"--{option.replace('_', '-')} needs data; pass --eval DATA")
    return None


def _first(graph: qnn.Graph, paths: list[str], options: DataOptions, most: int) -> Dataset:
    return Dataset(graph, paths, attrs.evolve(options, limit=min(options.limit or most, most)))


def _census(graph: qnn.Graph) -> tuple[dict[str, int], dict[str, int]]:
    """The layers by the dtype of their weights, and the float ops by name."""
    products = ("conv2d", "conv2d_transpose", "dense", "matmul", "batch_matmul")
    nodes = list(all_nodes(graph))
    layers = [node for node in nodes if _kind(node) in products]
    floats = (node for node in nodes if arithmetic_of(node) == "float" and not _is_dynamic(node))
    weights = (node.inputs[1] for node in layers)
    return (
        collections.Counter((w.qtype or w.dtype).name for w in weights),
        collections.Counter(node.op.name for node in floats),
    )


def _kind(node: Node) -> str:
    return node.op.name.partition(".")[2].removeprefix("hybrid_").removeprefix("blocked_")


def _is_dynamic(node: Node) -> bool:
    return node.op.name.startswith(("qnn.hybrid_", "qnn.blocked_"))

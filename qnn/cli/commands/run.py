"""Run a model on .npy, .npz, raw .bin, CSV or image files.

A file may hold several samples along its first axis, and a folder holds one image for each. Their
results are joined along the first axis. A model with state sees them as consecutive calls.
"""

import argparse
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import qnn
from qnn import files
from qnn.cli import arguments, output
from qnn.cli.data import DataOptions, Dataset, add_data_options
from qnn.dtypes import Array
from qnn.ir import dims

_SHOWN_VALUES = 64
_SHOWN_CLASSES = 5


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="one file for each input, in order; or .npz files with the inputs by name; "
        "or, for a model with one input, any number of files and folders",
    )
    parser.add_argument("-o", "--output", metavar="OUT.npz", help="save the outputs by name")
    parser.add_argument("--interpret", action="store_true", help="run in NumPy, without compiling")
    arguments.add_target(parser)
    arguments.add_threads(parser)
    arguments.add_tune(parser)
    add_data_options(parser, batch_size=None)


def run(args: argparse.Namespace) -> None:
    if args.output:
        files.require_folder_of(args.output)
    graph = arguments.load_model(args)
    batches = Dataset(graph, args.inputs, DataOptions.of(args))
    if not args.interpret:
        model = qnn.compile(graph, target=args.target, threads=args.threads, tune=args.tune)
        calls = [model(*batch) for batch in batches]
    elif graph.states and len(batches) > 1:
        raise qnn.InputError("--interpret keeps no state between calls; give it one sample")
    else:
        calls = [qnn.interpret(graph, *batch) for batch in batches]
    columns = zip(*(call if isinstance(call, tuple) else (call,) for call in calls), strict=True)
    results = {
        value: _joined(value, parts) for value, parts in zip(graph.outputs, columns, strict=True)
    }
    if args.output:
        _save(args.output, {value.name: array for value, array in results.items()})
    if args.json:
        reports = [_report(value, array, not args.output) for value, array in results.items()]
        output.show_json({"calls": len(calls), "outputs": reports, "saved": args.output})
        return
    for value, array in results.items():
        _show(value, array)
    if args.output:
        output.show(f"Saved to {args.output}")


def _joined(value: qnn.Value, parts: Sequence[Array]) -> Array:
    if len(parts) == 1:
        return parts[0]
    if len({part.shape[1:] for part in parts}) > 1:
        raise qnn.InputError(f"the samples give {value} different shapes; run them one by one")
    is_batch = value.rank > 1 or value.shape == (1,) or not dims.is_static(value.shape)
    return np.concatenate(parts) if is_batch else np.stack(parts)


def _save(path: str, arrays: Mapping[str, Array]) -> None:
    # numpy.savez would take an output named "file" for its own argument.
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _report(value: qnn.Value, array: Array, with_values: bool) -> dict[str, Any]:
    report = output.describe(value) | {"shape": array.shape}
    return report | {"values": array} if with_values else report


def _show(value: qnn.Value, array: Array) -> None:
    scale = "" if value.qtype is None else f"  {value.qtype}"
    output.show(f"{value.name}: {array.dtype}{list(array.shape)}{scale}")
    output.show(np.array2string(array, threshold=_SHOWN_VALUES, max_line_width=100))
    if array.ndim and array.size == array.shape[-1] > _SHOWN_CLASSES:
        reals = (value.qtype.to_real(array) if value.qtype else array.astype(float)).ravel()
        best = np.argsort(-reals, kind="stable")[:_SHOWN_CLASSES]
        output.show("largest: " + ", ".join(f"[{at}] {reals[at]:.4g}" for at in best))

"""Show where accuracy is lost: compare two models tensor by tensor.

The data is for the first model. Either may be quantized.
"""

import argparse
from typing import Any

import attrs

import qnn
from qnn import files
from qnn.cli import arguments, output
from qnn.cli.data import DataOptions, Dataset, add_data_options
from qnn.cli.report import formats, page
from qnn.dtypes import Array
from qnn.ptq.accuracy.comparison import Comparison, Difference, holds_scores
from qnn.ptq.source.naming import short_name


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, "FLOAT")
    parser.add_argument("other", metavar="QUANTIZED", help="the model to compare with it")
    parser.add_argument("data", nargs="+", metavar="DATA", help="arrays, images or folders")
    add_report_options(parser)
    parser.add_argument(
        "--top", type=arguments.positive, default=15, metavar="N", help="list the N worst layers"
    )
    add_data_options(parser)


def add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--labels",
        metavar="FILE|FOLDER|KEY",
        help="a class for each sample: a .npy, text or CSV file, a folder with a folder for each "
        "class, an array of the .npz data, or none (default: the data's y, labels or folders)",
    )
    parser.add_argument("--html", metavar="OUT", help="write the comparison as one page")


def run(args: argparse.Namespace) -> None:
    if args.html:
        files.require_folder_of(args.html)
    first = arguments.load_model(args)
    second = arguments.load_model(argparse.Namespace(**vars(args) | {"model": args.other}))
    data = Dataset(first, args.data, DataOptions.of(args))
    found = qnn.ptq.compare(first, second, data, labels_for(first, data, args))
    if args.html:
        save_page(args.html, found, args.model, args.other)
    if args.json:
        output.show_json(as_json(found))
        return
    output.show(f"On {found.samples} samples:")
    show(found, args.top)
    if found.first_difference is None:
        output.show("\nThe models do not differ on this data.")
    else:
        output.show(f"\nFirst layer that differs: {found.first_difference}")
    if args.html:
        output.show(f"Wrote {args.html}")


def labels_for(graph: qnn.Graph, data: Dataset, args: argparse.Namespace) -> Array | None:
    shape = graph.outputs[0].shape
    # Labels that merely lie beside the data are no reason to refuse a model without classes.
    if args.labels == "none" or not (args.labels or holds_scores(shape)):
        return None
    sizes = [size for size in shape[1:] if size != 1]
    classes = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], int) else None
    return data.labels(args.labels, classes)


def save_page(path: str, found: Comparison, first: str, second: str) -> None:
    files.write_file(path, page.render(found, first, second).encode(errors="replace"))


def show(found: Comparison, count: int) -> None:
    output.show(output.table(None, [("", *row) for row in formats.summary(found)]))
    if causes := found.causes[:count]:
        output.show("\nThe layers that add the most noise:")
        output.show(output.table(formats.CAUSE_COLUMNS, list(map(formats.cause_cells, causes))))
    worst = [each for each in found.ranking if each.differing][:count]
    if worst:
        rows = [(output.shortened(short_name(each.name)), *formats.cells(each)) for each in worst]
        output.show(f"\nThe noisiest {len(worst)} of {len(found.tensors)} tensors:")
        output.show(output.table(["tensor", *formats.COLUMNS], rows))


def as_json(found: Comparison) -> dict[str, Any]:
    accuracy = found.accuracy and dict(zip(("first", "second"), found.accuracy, strict=True))
    return {
        "samples": found.samples,
        "top1_agreement": found.agreement,
        "accuracy": accuracy,
        "first_difference": found.first_difference,
        "causes": list(map(attrs.asdict, found.causes)),
        "outputs": list(map(_tensor_json, found.outputs)),
        "layers": list(map(_tensor_json, found.ranking)),
    }


def _tensor_json(each: Difference) -> dict[str, Any]:
    fields = ("name", "kind", "clipped", "differing", "max_error", "relative_error", "cosine")
    return {field: getattr(each, field) for field in fields} | {
        "snr_db": each.snr,
        "drop_db": each.drop,
        "dtype": each.qtype.dtype.name if each.qtype else None,
        "range": each.qtype.real_range if each.qtype else None,
    }

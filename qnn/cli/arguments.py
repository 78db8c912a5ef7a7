"""The arguments that several commands share."""

import argparse
import contextlib
import math

import qnn
from qnn.api.loading import REFERENCES
from qnn.ir import Dim
from qnn.transform.specialization import specialize


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not like input=1,224,224,3")
    return name, tuple(positive(size.strip()) for size in sizes.replace("x", ",").split(","))


def add_list(group: argparse._ActionsContainer, flag: str, item: str, about: str) -> None:
    """Add an option that takes names with commas between them, and may be repeated."""
    group.add_argument(
        flag,
        type=lambda text: [name.strip() for name in text.split(",") if name.strip()],
        action="extend",
        default=[],
        metavar=f"{item},...",
        help=about,
    )


def add_model(parser: argparse.ArgumentParser, metavar: str = "MODEL") -> None:
    """Add MODEL, and the options that `load_model` reads."""
    parser.add_argument("model", metavar=metavar, help="a .tflite, .onnx or .qnn file")
    parser.add_argument(
        "--shape",
        type=named_shape,
        action="append",
        metavar="NAME=N,N...",
        help="the shape of an input; repeat it for several",
    )
    parser.add_argument(
        "--reference", choices=REFERENCES, help="whose integers a TFLite model reproduces"
    )


def load_model(args: argparse.Namespace) -> qnn.Graph:
    shapes = dict(args.shape) if args.shape else None
    return qnn.load(args.model, shapes=shapes, reference=args.reference)


def usual_sizes(graph: qnn.Graph) -> dict[str, int]:
    """For a command that has no data: a batch is 1, and any other open dimension 128."""
    sizes: dict[str, int] = {}
    for value in graph.inputs:
        for axis, size in enumerate(value.shape):
            if isinstance(size, Dim) and size.name:
                sizes.setdefault(size.name, 128 if axis else 1)
    return sizes


def with_usual_sizes(graph: qnn.Graph) -> qnn.Graph:
    try:
        return specialize(graph, usual_sizes(graph))
    except qnn.InputError as error:
        raise qnn.InputError(f"{error}; choose the sizes with --shape") from None


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target", default="native", metavar="NAME", help="the CPU family (default: native)"
    )


def add_tune(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tune", action="store_true", help="time each kernel's candidates, and cache the winners"
    )


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=positive, metavar="N", help="the number of threads (default: all cores)"
    )

"""The options that every command that reads data shares."""

import argparse
import math
import re
from fractions import Fraction

import attrs

from qnn.cli.arguments import positive


@attrs.frozen
class DataOptions:
    key: str | None = None
    limit: int | None = None
    #: Samples per call, where the model leaves that open. None takes an array whole.
    batch_size: int | None = None
    #: "stretch", "crop", or the length of the shorter side before the crop.
    resize: str | int = "stretch"
    size: tuple[int, ...] | None = None
    layout: str | None = None
    scale: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    quantize_input: bool = False

    @classmethod
    def of(cls, args: argparse.Namespace) -> "DataOptions":
        return cls(**{field.name: getattr(args, field.name) for field in attrs.fields(cls)})

    @property
    def normalizes(self) -> bool:
        return (self.scale, self.mean, self.std) != (None, None, None)


def add_data_options(parser: argparse.ArgumentParser, batch_size: int | None = 8) -> None:
    # Before Python 3.14, argparse takes -0.5,-0.5 and -1/255 for options.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    add = parser.add_argument_group(
        "data", "Each value becomes (value * scale - mean) / std. Pixels run from 0 to 255."
    ).add_argument
    add("--key", metavar="NAME", help="the array to take from a .npz file")
    add("--limit", type=positive, metavar="N", help="use the first N samples")
    add(
        "--batch-size",
        type=positive,
        default=batch_size,
        metavar="N",
        help=f"samples per call, if the model leaves that open (default: {batch_size or 'all'})",
    )
    add(
        "--resize",
        type=_resize,
        default="stretch",
        metavar="HOW",
        help="how an image takes the input's size: stretch (default), crop (the centre), or a "
        "number: scale the shorter side to it, then crop the centre",
    )
    add("--size", type=_size, metavar="HxW", help="the image size, if the model leaves it open")
    add(
        "--layout",
        type=str.lower,
        choices=["nhwc", "nchw"],
        help="the layout of the model's input (default: told by its shape)",
    )
    add("--scale", type=_number, metavar="S", help="a number or a fraction, such as 1/255")
    add("--mean", type=_numbers, metavar="M[,M...]", help="one number, or one per channel")
    add("--std", type=_divisors, metavar="S[,S...]", help="one number, or one per channel")
    add(
        "--quantize-input",
        action="store_true",
        help="take the data as real numbers, and quantize it for an input that has a scale",
    )


def _number(text: str) -> float:
    try:
        number = float(Fraction(text)) if "/" in text else float(text)
    except (ValueError, ArithmeticError):
        number = math.nan
    if not math.isfinite(number):
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number")
    return number


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(_number, text.split(",")))


def _divisors(text: str) -> tuple[float, ...]:
    if 0 in (numbers := _numbers(text)):
        raise argparse.ArgumentTypeError("cannot divide by 0")
    return numbers


def _size(text: str) -> tuple[int, ...]:
    sides = tuple(map(positive, text.lower().split("x", 1)))
    return (sides[0], sides[-1])


def _resize(text: str) -> str | int:
    if text not in ("stretch", "crop") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not stretch, crop or a number")
    return positive(text) if text.isdecimal() else text

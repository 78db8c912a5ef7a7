"""Lets `bench`, `inspect`, `quantize` and `compare` take language models."""

import argparse
import importlib

from qnn.cli import arguments
from qnn.errors import InputError
from qnn.frontend.language import is_language_model

#: The options of each command that mean something for a language model.
_OPTIONS = {
    "bench": ("target", "threads", "seconds", "per_layer", "context"),
    "inspect": ("target", "stage", "context"),
    "quantize": ("output", "data", "eval", "format"),
    "compare": ("other", "data", "limit", "context"),
}
_ALWAYS = ("model", "json", "command", "parser")
_ONLY_HERE = ("context", "format")


def add_context(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--context",
        type=arguments.positive,
        metavar="N",
        help="the most tokens that the model holds (default: its own, up to 8192)",
    )


def extend(name: str, parser: argparse.ArgumentParser) -> None:
    """Add a command's options for language models, and send such a model to its module here."""
    if name not in _OPTIONS:
        return
    group = parser.add_argument_group(
        "language models", "The model may be a GGUF file, or a Hugging Face folder or repository."
    )
    if name == "quantize":
        about = "the GGUF format to write (default: q4_0); --data takes text files"
        group.add_argument(
            "--format", type=str.lower, choices=("q8_0", "q4_0", "q4_k_m"), help=about
        )
    else:
        add_context(group)
    usual = parser.get_default("command")

    def run(args: argparse.Namespace) -> None:
        given = [key for key, value in vars(args).items() if value != parser.get_default(key)]
        if not is_language_model(args.model):
            _refuse([key for key in given if key in _ONLY_HERE], "only for language models")
            usual(args)
            return
        idle = [key for key in given if key not in (*_ALWAYS, *_OPTIONS[name])]
        _refuse(idle, "not for language models")
        importlib.import_module("qnn.llm")  # which says so if the extra is missing
        importlib.import_module(f"{__name__}.{name}").run(args)

    parser.set_defaults(command=run)


def _refuse(options: list[str], reason: str) -> None:
    if options:
        raise InputError(f"--{options[0].replace('_', '-')} is {reason}")

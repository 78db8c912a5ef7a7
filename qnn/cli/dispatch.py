"""Parses the command line, runs one command, and turns its refusals into exit codes."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata

from qnn import plugins
from qnn.cli import language
from qnn.cli.commands import bench, build, compare, demo, generate, inspect, profile, quantize, run
from qnn.cli.output import printable
from qnn.errors import QnnError

COMMANDS = (demo, run, bench, inspect, profile, quantize, compare, build, generate)

_REFUSED, _INTERRUPTED, _PIPE_CLOSED = 1, 130, 141


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("qnn", description="A compiler for quantized neural networks.")
    parser.add_argument("--version", action="version", version=f"qnn {_version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in COMMANDS:
        name, about = module.__name__.rpartition(".")[2], module.__doc__ or ""
        command = commands.add_parser(name, help=about.partition("\n")[0], description=about)
        module.configure(command)
        command.add_argument("--json", action="store_true", help="print the report as JSON")
        command.set_defaults(command=module.run, parser=command)
        language.extend(name, command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            plugins.load()
            args.command(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        _say("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader left, as `head` does. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except Exception as error:
        if os.environ.get("QNN_TRACEBACK"):
            raise
        _say(f"error: {_describe(error)}")
        return _REFUSED
    return 0


def _describe(error: Exception) -> str:
    if isinstance(error, QnnError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"out of memory: {error}"
    return (
        f"an unexpected {type(error).__name__} in qnn or a plug-in: {error} "
        "(set QNN_TRACEBACK=1 to see where)"
    )


def _say(message: str) -> None:
    print(f"qnn: {printable(message)}", file=sys.stderr)


def _version() -> str:
    try:
        return metadata.version("qnn")
    except metadata.PackageNotFoundError:
        return "(not installed)"

"""The `qnn` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

from qnn.cli.dispatch import main

__all__ = ["main"]

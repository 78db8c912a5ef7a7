"""The `qnn` command."""

from qnn.cli.dispatch import main

__all__ = ["main"]

"""Every refusal that qnn makes."""

__all__ = [
    "GraphError",
    "InputError",
    "LimitError",
    "ModelError",
    "QnnError",
    "TargetError",
    "UnsupportedError",
]


class QnnError(Exception):
    """The base class of every refusal."""


class GraphError(QnnError):
    """An op, a type or a graph is ill-formed."""


class ModelError(QnnError):
    """A file cannot be read, or is not what it should be."""


class UnsupportedError(QnnError):
    """The model is valid, but uses something that qnn does not implement."""


class InputError(QnnError):
    """An array or an option does not fit the call that it was given to."""


class TargetError(QnnError):
    """The target is unknown, or this CPU cannot run it."""


class LimitError(QnnError):
    """The model is larger than `qnn.limits` or this machine's memory allows."""

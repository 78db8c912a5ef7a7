"""Loads plug-ins, and knows which of them can have a say in a compile.

A plug-in's function may depend on anything, so no digest of it can tell that it has changed. What
can be known is whether it could have run. Each registration names its topic, and a compile records
the topics that it meets. If the two have none in common, the result is qnn's alone.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from importlib import metadata
from typing import Generic, TypeAlias, TypeVar

from qnn.errors import QnnError

GROUP = "qnn.plugins"

#: What an extension applies to: an op class with its subclasses, or a name such as "onnx Conv".
Topic: TypeAlias = type | str
Entry = TypeVar("Entry")

#: Stands among the names of topics for a plug-in's op, or for any work that a plug-in has done.
_FOREIGN = "foreign"

_loading = threading.RLock()
_started = False
_failure: QnnError | None = None

_declared: list[tuple[str, object]] = []
_met: ContextVar[set[Topic] | None] = ContextVar("met", default=None)


def load() -> None:
    """Import, once, every module that an installed package lists under the entry point."""
    global _started, _failure
    with _loading:
        if not _started:
            _started = True  # so that a plug-in may itself compile a model
            try:
                _failure = _import_all()
            except BaseException:
                _started = False
                raise
    if _failure is not None:
        raise QnnError(*_failure.args) from _failure.__cause__


def _import_all() -> QnnError | None:
    # In order of name, so that which plug-in overrides which is the same on every machine.
    for entry in sorted(metadata.entry_points(group=GROUP), key=lambda e: (e.name, e.value)):
        try:
            entry.load()
        except (Exception, SystemExit) as error:
            package = f"; repair or uninstall {entry.dist.name}" if entry.dist else ""
            cause = f"{type(error).__name__}: {error}"
            failure = QnnError(f"the plug-in {entry.value!r} failed to load: {cause}{package}")
            failure.__cause__ = error
            return failure
    return None


def declare(topic: Topic, code: object) -> None:
    """Note that `code` has been registered for a topic. qnn's own is passed over."""
    if not is_built_in(code):
        _declared.append((_name_of(topic), code))


def withdraw(code: object) -> None:
    """Undo `declare`."""
    _declared[:] = [each for each in _declared if each[1] is not code]


def meet(topic: Topic) -> None:
    """Note that whatever is registered for a topic may run. Every new node meets its op's class."""
    if (met := _met.get()) is not None:
        met.add(topic)


@contextlib.contextmanager
def recording(names: set[str]) -> Iterator[None]:
    """Add to `names` the topics that the block meets."""
    met: set[Topic] = set()
    token = _met.set(met)
    try:
        yield
    finally:
        _met.reset(token)
    for topic in met:
        if isinstance(topic, str):
            names.add(topic)
        else:
            names.update(map(_name_of, topic.__mro__) if is_built_in(topic) else [_FOREIGN])
    if have_a_say(names):
        names.add(_FOREIGN)  # since what the block made outlasts a withdrawal


def have_a_say(names: Iterable[str]) -> bool:
    """Whether any of these topics is a plug-in's own op, or one that a plug-in is declared for."""
    load()
    return not {_FOREIGN, *(name for name, _ in _declared)}.isdisjoint(names)


def _name_of(topic: Topic) -> str:
    return topic if isinstance(topic, str) else f"{topic.__module__}.{topic.__qualname__}"


def is_built_in(code: object) -> bool:
    # A wrapper may borrow the `__module__` of what it wraps, but not its globals.
    module = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", "")
    return str(module).startswith("qnn.")


class Registry(Generic[Entry]):
    """Entries by topic. The latest is tried first, so a plug-in overrides what is built in."""

    def __init__(self, prefix: str = "") -> None:
        #: Tells this registry's names from those of others.
        self._prefix = prefix
        self._entries: dict[Topic, list[tuple[Entry, object]]] = {}

    def add(self, topic: Topic, entry: Entry, code: object) -> None:
        self._entries.setdefault(topic, []).insert(0, (entry, code))
        declare(self._qualified(topic), code)

    def remove(self, code: object) -> None:
        """Undo every registration of `code`."""
        for entries in self._entries.values():
            entries[:] = [each for each in entries if each[1] is not code]
        withdraw(code)

    def find(self, topic: Topic) -> list[Entry]:
        load()
        meet(self._qualified(topic))
        return [entry for entry, _ in self._entries.get(topic, ())]

    def names(self) -> list[str]:
        load()
        return sorted(str(topic) for topic, entries in self._entries.items() if entries)

    def _qualified(self, topic: Topic) -> Topic:
        return f"{self._prefix} {topic}" if isinstance(topic, str) else topic

"""A compiled model."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import ArrayLike

from qnn import plugins
from qnn.api import arguments
from qnn.api.dispatch import Dispatcher
from qnn.api.recipe import Recipe, Unparsed
from qnn.codegen.target import host
from qnn.dtypes import Array
from qnn.ir import Graph, Value
from qnn.target import Target


class Model:
    """What `qnn.compile` returns. Call it with arrays in input order.

    One output comes back as an array, and several as a tuple. A model may be called from several
    threads at once and after a fork, and may be pickled.
    """

    # As a slot, `__call__` can be the native function itself, with no Python frame before it.
    __slots__ = ("__call__", "__weakref__", "_dispatcher", "_interface", "_options")
    __call__: Callable[..., Any]

    def __init__(
        self,
        source: Graph | Unparsed,
        target: str | Target,
        threads: int | None,
        tune: bool = False,
    ) -> None:
        plugins.load()
        resolved = host.resolve(target)
        host.require_runnable(resolved)
        count = host.thread_count(threads)
        self._options = (target, threads, tune)
        recipe = Recipe(source, resolved, count if tune else None)
        self._dispatcher = Dispatcher(self, recipe, count)
        self._interface = self._dispatcher.recipe.interface

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The inputs, each with its `name`, `shape`, `dtype` and `qtype`."""
        return self._interface.inputs

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self._interface.outputs

    @property
    def target(self) -> str:
        return self._dispatcher.recipe.target.name

    @property
    def threads(self) -> int:
        """The most threads that one call uses."""
        return self._dispatcher.threads

    @property
    def arena_bytes(self) -> int:
        """The working memory of one call. With open dimensions, for the latest shapes, or 0."""
        latest = self._dispatcher.latest()
        return latest.arena_bytes if latest else 0

    @property
    def constant_bytes(self) -> int:
        """The packed weights and tables. With open dimensions, for the latest shapes, or 0."""
        latest = self._dispatcher.latest()
        return latest.executable.binary.constant_bytes if latest else 0

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Take inputs by name, and return outputs by name."""
        interface = self._interface
        results = self(*arguments.in_order(interface.inputs, inputs))
        if len(interface.outputs) == 1:
            return {interface.outputs[0].name: results}
        return {value.name: each for value, each in zip(interface.outputs, results, strict=True)}

    def reset(self, *, seed: int | None = None) -> None:
        """Put the state back to what it was before the first call. `seed` is for random ops."""
        start = None if seed is None else arguments.as_seed(seed, self._interface.is_random)
        self._dispatcher.restore(None if start is None else start.tobytes())

    def _prepare(self, *shapes: tuple[int, ...]) -> None:
        """Compile for these input shapes now, so that the first call is as quick as any."""
        self._dispatcher._compile(shapes)

    def _fork(self) -> "Model":
        """A model with the same code and weights, and a state of its own."""
        other = object.__new__(Model)
        other._options, other._interface = self._options, self._interface
        other._dispatcher = Dispatcher(other, self._dispatcher.recipe, self.threads)
        return other

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.Signature([inspect.Parameter("inputs", inspect.Parameter.VAR_POSITIONAL)])

    def __reduce__(self) -> tuple[object, ...]:
        # The source, not the code, so that the model suits whichever machine unpickles it.
        return Model, (self._dispatcher.recipe.source, *self._options), self._dispatcher.snapshot()

    def __setstate__(self, state: bytes) -> None:
        self._dispatcher.restore(state)

    def __repr__(self) -> str:
        return f"<Model {list(self.inputs)} -> {list(self.outputs)} on {self.target}>"

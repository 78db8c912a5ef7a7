"""Takes each call to the code for its shapes, and keeps a model's state."""

import functools
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from qnn.api.arguments import as_arrays
from qnn.api.recipe import Recipe
from qnn.codegen.jit import memory, runtime
from qnn.codegen.jit.call import Binary, Binding, Executable, Function
from qnn.codegen.target import host
from qnn.dtypes import Array
from qnn.ir import Graph, Shape, Value, dims
from qnn.resources import refusing_when_memory_ends
from qnn.transform.specialization import bind_sizes

Shapes: TypeAlias = tuple[Shape, ...]

#: How many shapes a model keeps ready, and how much memory the code for pinned sizes may hold.
MOST_VARIANTS = 64
MOST_VARIANT_BYTES = 2**29

#: A variant that is looked up this often goes first from then on. Doing so costs many look-ups.
_PROMOTION_INTERVAL = 256

_dispatchers: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


@attrs.define(eq=False)
class _Variant:
    """The model's code, bound to one set of input shapes. Most share one executable."""

    binding: Binding
    state: Array
    function: Function
    look_ups: int = 0


class Dispatcher:
    """Keeps `model.__call__` set to the quickest function that serves every call.

    That function refers to the dispatcher from native memory, where the garbage collector cannot
    find cycles. So the dispatcher keeps neither the function nor a strong reference to the model.
    """

    def __init__(self, model: Any, recipe: Recipe, threads: int) -> None:
        self._model = weakref.ref(model)
        self.recipe = recipe
        self.threads = threads
        self._inputs = recipe.interface.inputs
        #: Held to compile, and to use the state.
        self.lock = threading.RLock()
        #: The one used last comes last.
        self._variants: OrderedDict[Shapes, _Variant] = OrderedDict()
        self._executables = weakref.WeakValueDictionary[int, Executable]()
        #: The state's contents and its initial ones. All variants share them.
        self._state: tuple[Array, Array] | None = None
        #: State that was restored before any variant was compiled.
        self._restored: bytes | None = None
        _dispatchers.add(self)
        shapes = tuple(value.shape for value in self._inputs)
        if all(map(dims.is_static, shapes)):
            self._install(self._compile(shapes).function)
        else:
            self._install(self._call_by_shape)

    def latest(self) -> Binding | None:
        variants = list(self._variants.values())
        return variants[-1].binding if variants else None

    @refusing_when_memory_ends()
    def snapshot(self) -> bytes | None:
        with self.lock:
            return self._state[0].tobytes() if self._state else self._restored

    def restore(self, snapshot: bytes | None) -> None:
        """Set the state to its initial contents, and its first bytes to those of a snapshot."""
        with self.lock:
            if self._state is None:
                self._restored = snapshot
                return
            state, initial = self._state
            given = np.frombuffer(snapshot or b"", np.uint8)
            state[: given.size], state[given.size :] = given, initial[given.size :]

    def _install(self, function: Function) -> None:
        if self.recipe.interface.has_state:
            function = functools.partial(self._call_in_turn, function)
        if (model := self._model()) is not None:
            model.__call__ = function

    def _call_in_turn(self, function: Function, *inputs: object) -> Any:
        with self.lock:
            return function(*inputs)

    def _call_by_shape(self, *inputs: Any) -> Any:
        try:
            shapes = tuple([each.shape for each in inputs])
            variant = self._variants[shapes]
            self._variants.move_to_end(shapes)
        except (AttributeError, KeyError, TypeError):
            variant = None
        if variant is None:
            inputs = tuple(as_arrays(self._inputs, inputs))
            variant = self._compile(tuple(array.shape for array in inputs))
        if variant.look_ups % _PROMOTION_INTERVAL == 0:
            self._install(variant.binding.function(variant.state, self._call_by_shape))
        variant.look_ups += 1
        return variant.function(*inputs)

    def _compile(self, shapes: Shapes) -> _Variant:
        with self.lock:
            variant = self._variants.pop(shapes, None) or self._new_variant(shapes)
            self._variants[shapes] = variant
            for key, other in list(self._variants.items()):
                if other.binding.is_outgrown and other is not variant:
                    del self._variants[key]
            while len(self._variants) > 2 and self._is_crowded():
                self._variants.popitem(last=False)
            return variant

    @refusing_when_memory_ends()
    def _new_variant(self, shapes: Shapes) -> _Variant:
        sizes = _bind(self._inputs, shapes)
        with runtime.compiling_meanwhile(self.threads):
            binary = self.recipe.binary(sizes)
        if self._state is None:
            initial = binary.program.initial_state
            self._state = (memory.copy_of(initial), initial)
            if self._restored is not None:
                self.restore(self._restored)
        binding, state = Binding(self._executable(binary), sizes), self._state[0]
        lenient = functools.partial(
            _convert_and_call, self._inputs, shapes, binding.function(state)
        )
        return _Variant(binding, state, binding.function(state, lenient))

    def _executable(self, binary: Binary) -> Executable:
        if (executable := self._executables.get(id(binary))) is None:
            # More threads than cores could only take turns.
            executable = Executable(binary, min(self.threads, host.allowed_cores()))
            self._executables[id(binary)] = executable
        return executable

    def _is_crowded(self) -> bool:
        if len(self._variants) > MOST_VARIANTS:
            return True
        executables = {each.binding.executable for each in list(self._variants.values())}
        # The first variant's weights are the model itself, whatever their size.
        blocks = {block: block.data.size for each in executables for block in each.binary.blocks}
        held = sum(each.arenas.size for each in executables) + sum(sorted(blocks.values())[:-1])
        return len(executables) > 1 and held > MOST_VARIANT_BYTES


def _bind(inputs: Sequence[Value], shapes: Shapes) -> dict[str, int]:
    """Return the sizes of the open dimensions, or refuse shapes that do not fit."""
    return bind_sizes(Graph(inputs, inputs), list(map(dims.static, shapes))) if inputs else {}


def _convert_and_call(
    inputs: Sequence[Value], shapes: Shapes, strict: Function, *given: object
) -> Any:
    arrays = as_arrays(inputs, given)
    if (found := tuple([array.shape for array in arrays])) != shapes:
        _bind(inputs, found)  # which says what is wrong with them
    return strict(*arrays)


def _renew_locks() -> None:
    """A forked child lacks the threads that would have released them."""
    for dispatcher in _dispatchers:
        dispatcher.lock, dispatcher.recipe.lock = threading.RLock(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)

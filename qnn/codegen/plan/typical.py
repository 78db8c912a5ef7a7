"""The sizes at which costs are estimated. They steer choices, and never decide a result."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar

from qnn.ir import Dim, Graph, Size, dims
from qnn.ir.graph import bodies

#: Most tiles divide this, so none wins by luck.
LENGTH = 120
_LONGEST = LENGTH << 10

_sizes: ContextVar[tuple[tuple[str, int], ...]] = ContextVar("typical", default=())


def typical(size: Size) -> int:
    """The size itself if it is known, and otherwise a likely value, which is at least 1."""
    if not isinstance(size, Dim):
        return size
    return max(_at(size, _sizes.get()), 1)


@functools.lru_cache(1024)
def _at(size: Size, sizes: tuple[tuple[str, int], ...]) -> int:
    chosen = dict(sizes)
    return dims.Evaluation({name: chosen.get(name, LENGTH) for name in dims.names(size)})(size)


@contextlib.contextmanager
def sizes_of(graph: Graph) -> Iterator[None]:
    """Meanwhile a batch is 1, and a length is long enough to outlast the graph's strides."""
    chosen: dict[str, int] = {}
    extents = set() if graph.is_static else _extents(graph)
    for value in graph.inputs:
        for axis, size in enumerate(value.shape):
            for name in dims.names(size):
                own = [each for each in extents if dims.names(each) == {name}]
                length = _long_enough(name, own)
                is_batch = axis == 0 and value.rank > 1 and length == LENGTH
                chosen[name] = max(chosen.get(name, 1), 1 if is_batch else length)
    token = _sizes.set(tuple(chosen.items()))
    try:
        yield
    finally:
        _sizes.reset(token)


def _extents(graph: Graph) -> set[Dim]:
    own = {size for value in graph.values() for size in value.shape if isinstance(size, Dim)}
    return own.union(*(_extents(body) for node in graph.nodes for body in bodies(node.op)))


def _long_enough(name: str, extents: list[Dim]) -> int:
    growing = [size for size in extents if _at(size, ((name, _LONGEST),)) >= LENGTH]
    length = LENGTH
    while any(_at(size, ((name, length),)) < LENGTH // 2 for size in growing) and length < _LONGEST:
        length *= 2
    return length

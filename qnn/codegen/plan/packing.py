"""Weights in the layout that a kernel reads: named while planning, and computed afterwards."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs

from qnn import files
from qnn.codegen.plan.views import Buffer, Space, View, dense_strides
from qnn.dtypes import Array, DType
from qnn.op.support.blocks import Blocks, LazyBlocks

#: Each candidate for a layer names its own packing of the same constants.
_digests: weakref.WeakKeyDictionary[Buffer, bytes] = weakref.WeakKeyDictionary()


@attrs.frozen(eq=False)
class Packing:
    """`function(source, *options)`, where the source is constants or another packing's result.

    The function must have a name of its own, and the options a `repr` that tells them apart.
    """

    function: Callable[..., Any]
    source: View | Packing | Blocks | LazyBlocks
    options: tuple[object, ...] = ()

    @functools.cached_property
    def key(self) -> str:
        """A digest of all that decides the result. It is the same in any model or process."""
        function, source = self.function, self.source
        digest = hashlib.sha256(f"{function.__module__}.{function.__qualname__}".encode())
        digest.update(repr(self.options).encode())
        if isinstance(source, Packing):
            digest.update(source.key.encode())
        elif not isinstance(source, View):
            digest.update(source.digest.encode())
        else:
            data = source.buffer.data
            assert data is not None
            layout = (source.dtype, source.shape, source.strides, source.offset)
            digest.update(repr((layout, data.shape, data.strides)).encode())
            if source.buffer not in _digests:
                _digests[source.buffer] = hashlib.sha256(data.ravel("K").data).digest()
                files.release_pages()
            digest.update(_digests[source.buffer])
        return digest.hexdigest()

    @property
    def root(self) -> object:
        return self.source.root if isinstance(self.source, Packing) else self.source

    def run(self, results: dict[Packing, Any]) -> Any:
        """`results` spares a second run of a source that several packings share."""
        if self not in results:
            source = self.source
            given = source.array() if isinstance(source, View) else source
            given = source.run(results) if isinstance(source, Packing) else given
            results[self] = self.function(given, *self.options)
        return results[self]

    def view(self, shape: Sequence[int], dtype: DType) -> View:
        """The result as a dense array. An axis whose size depends on the data is given as 0."""
        buffer = Weights(Space.CONSTANT, math.prod(shape) * dtype.itemsize, packing=self)
        return View(buffer, dtype, tuple(shape), dense_strides(shape))


@attrs.define(eq=False)
class Weights(Buffer):
    """Constants that a program stores once, however many calls read them."""

    packing: Packing = attrs.field(kw_only=True)


def pack(weights: Iterable[Weights]) -> Iterator[tuple[str, Array]]:
    """Each one's key and packed form. Neighbours from one source share their common steps."""
    for _, neighbours in itertools.groupby(weights, lambda each: each.packing.root):
        results: dict[Packing, Any] = {}
        for each in neighbours:
            packed = each.packing.run(results)
            assert each.size in (0, packed.nbytes)
            yield each.packing.key, packed

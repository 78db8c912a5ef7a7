"""The packed weights of one model, which all its variants share.

Those that a variant is the first to need are packed into one block. A block is an entry of the
cache, named by its contents, so that other processes map the same pages.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from qnn import files
from qnn.codegen.emit.constants import fill
from qnn.codegen.jit import cache, memory
from qnn.codegen.plan.call import Call, Candidate
from qnn.codegen.plan.packing import Weights, pack
from qnn.codegen.plan.selection import cheapest
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.views import OVERREAD, aligned
from qnn.dtypes import Array
from qnn.ir import dims

#: How much slower a kernel may be estimated, if it spares a second copy of its weights.
_WORTH_REUSING = 1.25


class Place(NamedTuple):
    """Where some packed weights lie: the key of a block, and their own key in it."""

    block: str
    key: str


@attrs.frozen(eq=False)
class Block:
    data: Array
    offsets: dict[str, int]


class WeightStore:
    """`name` is a cache key for the model, or None if nothing of it may be cached."""

    def __init__(self, name: str | None) -> None:
        self._name = name
        self._places: dict[str, Place] = {}
        # Each binary keeps the blocks that it reads.
        self._blocks: weakref.WeakValueDictionary[str, Block] = weakref.WeakValueDictionary()

    def block(self, key: str) -> Block | None:
        block = self._blocks.get(key)
        if block is None and (entry := cache.read(key)):
            block = self._blocks[key] = Block(entry[1], entry[0])
        return block

    def link(self, places: Sequence[Place], table: Array) -> tuple[Block, ...] | None:
        """Write the weights' addresses at the start of `table`, and return what holds them.

        None if the cache has lost some of them.
        """
        blocks = {key: self.block(key) for key in {place.block for place in places}}
        addresses = table[: len(places) * np.uintp().itemsize].view(np.uintp)
        for index, place in enumerate(places):
            if (block := blocks[place.block]) is None:
                return None
            addresses[index] = memory.address_of(block.data) + block.offsets[place.key]
            self._places[place.key] = place
        return tuple(filter(None, blocks.values()))

    def recall(self) -> list[Block]:
        """Find what other processes have packed for this model. Keep the result while compiling."""
        known = cache.read(self._name) if self._name else None
        keys = {*self._blocks, *(known[0] if known else ())}
        found = {key: block for key in sorted(keys) if (block := self.block(key))}
        self._places = {key: Place(name, key) for name in found for key in found[name].offsets}
        return list(found.values())

    def choose(self, task: Task, candidates: Sequence[Candidate]) -> Candidate:
        """The cheapest candidate, or nearly so if another tile's weights are packed already."""
        best = cheapest(task, candidates)
        if not self._places or len(candidates) == 1:
            return best
        # Another algorithm might round float sums differently.
        wanted = [call.plan.family for call in best.build()]
        for each in sorted(candidates, key=lambda candidate: candidate.cost):
            if each.cost > best.cost * _WORTH_REUSING:
                break
            calls = each.build()
            is_alike = [call.plan.family for call in calls] == wanted
            if is_alike and all(key in self._places for key in _keys(calls)):
                return each
        return best

    def add(self, weights: Sequence[Weights]) -> tuple[tuple[Place, ...], Block | None]:
        """Pack those that are new. Return the places of all, and the new block."""
        new, block = [each for each in weights if each.packing.key not in self._places], None
        if new:
            name = cache.key_of("weights", [each.packing.key for each in new])
            block = self._blocks[name] = self.block(name) or self._packed(name, new)
            self._places.update((key, Place(name, key)) for key in block.offsets)
            if self._name:
                cache.write(self._name, list(self._blocks))
        return tuple(self._places[each.packing.key] for each in weights), block

    def _packed(self, name: str, weights: Sequence[Weights]) -> Block:
        offsets: dict[str, int] = {}
        # Straight to the disk, so that the source and all of its packed form are never both held.
        expected = sum(dims.static(each.size for each in weights))
        stored = self._name and cache.write(name, offsets, _pieces(weights, offsets), expected)
        memory.trim()
        if stored and (block := self.block(name)):
            return block
        arrays, size = {}, 0
        for piece in _pieces(weights, offsets):
            if piece.size:
                arrays[size] = piece
            size += piece.nbytes
        return Block(fill(memory.allocate(size), arrays), offsets)


def _pieces(weights: Sequence[Weights], offsets: dict[str, int]) -> Iterator[Array]:
    """The arrays that make up a block, padding included. It notes their offsets on the way."""
    size = 0
    for key, packed in pack(weights):
        offsets[key], padded = size, aligned(packed.nbytes)
        yield packed
        yield np.zeros(padded - packed.nbytes, np.uint8)
        size += padded
        files.release_pages()
    yield np.zeros(OVERREAD, np.uint8)


def _keys(calls: Sequence[Call]) -> Iterator[str]:
    buffers = (operand.buffer for call in calls for operand in call.operands)
    return (buffer.packing.key for buffer in buffers if isinstance(buffer, Weights))

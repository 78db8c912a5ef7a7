"""A checkpoint's tensors as parts of a graph. Matrices stay in their file until they are packed."""

import functools
import hashlib
import itertools
from collections.abc import Sequence

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.frontend.gguf import Checkpoint, StoredTensor
from qnn.frontend.gguf.architecture import Architecture, neighbour_order
from qnn.frontend.gguf.blocks import BLOCK_TYPES
from qnn.ir import Value, const
from qnn.op.builder import Builder
from qnn.op.quantized.layers import blocked
from qnn.op.support.blocks import Blocks, LazyBlocks

#: The activations that share a scale. One scale for a whole token costs 3% in perplexity.
_ACTIVATION_BLOCK = 32
#: `Blocks` takes the bits of bfloat16.
_FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def half_order(sizes: Architecture, name: str) -> Array | None:
    """The rows of a layer's tensor that put rotary pairs in the halves of a head, if others do."""
    if not sizes.rotates_neighbours or name not in ("attn_q", "attn_k"):
        return None
    heads = sizes.heads if name == "attn_q" else sizes.kv_heads
    return np.argsort(neighbour_order(heads, sizes.head_width))


@attrs.frozen
class StoredWeights:
    """The tensors whose names start with `prefix`."""

    checkpoint: Checkpoint
    sizes: Architecture
    prefix: str

    def vector(self, name: str) -> Value:
        return const(self._tensor(name).real(), name=f"{self.prefix}{name}.weight")

    def look_up(self, name: str, tokens: Value) -> Value:
        return blocked.look_up(self._matrix([name]), tokens)

    def project(self, x: Value, *names: str) -> Sequence[Value]:
        """Neighbours of one type are joined, so that they quantize x once."""
        results = []
        for kind, group in itertools.groupby(names, lambda name: self._tensor(name).kind):
            joined, start = list(group), 0
            x_block = None if kind in _FLOATS else _ACTIVATION_BLOCK
            total = blocked.product(x, self._matrix(joined), x_block)
            total = total.named(self.prefix + "+".join(joined))
            if any(f"{self.prefix}{name}.bias" in self.checkpoint.tensors for name in joined):
                total = total + np.concatenate(list(map(self._bias, joined)))
            for name in joined:
                count = self._tensor(name).shape[0]
                results.append(Builder().slice(total, 1, start, count) if joined[1:] else total)
                start += count
        return results

    def _tensor(self, name: str, role: str = "weight") -> StoredTensor:
        tensor = self.checkpoint.tensors[f"{self.prefix}{name}.{role}"]
        order = half_order(self.sizes, name)
        return tensor if order is None else tensor.reordered(order)

    def _bias(self, name: str) -> Array:
        if f"{self.prefix}{name}.bias" in self.checkpoint.tensors:
            return self._tensor(name, "bias").real()
        return np.zeros(self._tensor(name).shape[0], np.float32)

    def _matrix(self, names: Sequence[str]) -> LazyBlocks:
        tensors = list(map(self._tensor, names))
        shape = (sum(each.shape[0] for each in tensors), tensors[0].shape[1])
        identity = repr((self.checkpoint.identity, self.prefix, names)).encode()
        digest = hashlib.sha256(identity).hexdigest()
        return LazyBlocks(shape, digest, functools.partial(_rows, tensors))


def _rows(tensors: Sequence[StoredTensor], indices: Array) -> Blocks:
    """From matrices of one type, each below the one before it."""
    first = tensors[0]
    data, start = np.empty((len(indices), first.nbytes // first.shape[0]), np.uint8), 0
    for tensor in tensors:
        inside = (start <= indices) & (indices < start + tensor.shape[0])
        if inside.any():
            data[inside] = tensor.bytes(indices[inside] - start)
        start += tensor.shape[0]
    if first.kind in _FLOATS:
        return Blocks(data.view(_FLOATS[first.kind]))
    layout = BLOCK_TYPES[first.kind]
    scale, offset = layout.factors(data)
    return Blocks(
        layout.integers(data),
        layout.bits,
        layout.block,
        scale=scale.unit,
        scale_multiple=scale.multiples,
        offset=offset.unit if offset else None,
        offset_multiple=offset.multiples if offset else None,
    )

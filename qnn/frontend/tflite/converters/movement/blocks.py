"""Operators that repeat elements, or trade blocks of them between axes."""

import math

from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Size, Value, dims
from qnn.op import nn, prim


def _pairs(call: TfliteOperator, index: int, count: int) -> list[tuple[Size, Size]]:
    """An input with a (before, after) pair for each of `count` axes."""
    flat = call.sizes(index)
    usable = len(flat) == 2 * count and all(dims.bounds(width)[1] >= 0 for width in flat)
    call.require(usable, f"input {index} is {flat}; expected {count} pairs, none negative")
    return list(zip(flat[::2], flat[1::2], strict=True))


@converter("BROADCAST_TO")
def broadcast_to(call: TfliteOperator) -> Value:
    return prim.Broadcast(call.sizes(1))(call.input())


@converter("TILE")
def tile(call: TfliteOperator) -> Value:
    return nn.Tile(call.sizes(1))(call.input())


@converter("MIRROR_PAD")
def mirror_pad(call: TfliteOperator) -> Value:
    x, mode = call.input(), call.option("mode")
    call.require(mode in (0, 1), f"the mode {mode} is unknown")
    return nn.Pad(_pairs(call, 1, x.rank), "symmetric" if mode else "reflect")(x)


@converter("SPACE_TO_DEPTH", "DEPTH_TO_SPACE")
def trade_space_and_depth(call: TfliteOperator) -> Value:
    move = nn.SpaceToDepth if call.name == "SPACE_TO_DEPTH" else nn.DepthToSpace
    return move(call.option("block_size"))(call.input())


def _block(call: TfliteOperator) -> tuple[int, ...]:
    block, x = call.ints(1), call.input()
    usable = 0 < len(block) == x.rank - 2 and min(block) > 0
    call.require(usable, f"the block is {block}; expected a size for each inner axis of {x.type}")
    return block


@converter("SPACE_TO_BATCH_ND")
def space_to_batch(call: TfliteOperator) -> Value:
    block, out = _block(call), call.output().qtype
    widths = [(0, 0), *_pairs(call, 2, len(block)), (0, 0)]
    x = b.pad(call.input(), widths, 0 if out is None or out.dtype.itemsize > 2 else out.zero_point)
    batch, *image, depth = x.shape
    image = [size // side for size, side in zip(image, block, strict=True)]
    split = [size for pair in zip(image, block, strict=True) for size in pair]
    last = len(split) + 1
    order = (*range(2, last, 2), 0, *range(1, last, 2), last)
    moved = b.transpose(b.reshape(x, (batch, *split, depth)), order)
    return b.reshape(moved, (math.prod(block) * batch, *image, depth))


@converter("BATCH_TO_SPACE_ND")
def batch_to_space(call: TfliteOperator) -> Value:
    block, x = _block(call), call.input()
    count, (stacked, *image, depth) = len(block), x.shape
    batch = stacked // math.prod(block)
    inner = [axis for at in range(count) for axis in (count + 1 + at, at)]
    x = b.transpose(b.reshape(x, (*block, batch, *image, depth)), (count, *inner, 2 * count + 1))
    x = b.reshape(x, (batch, *map(dims.product, zip(image, block, strict=True)), depth))
    for axis, (before, after) in enumerate(_pairs(call, 2, count), 1):
        if before or after:
            x = b.slice(x, axis, before, x.shape[axis] - before - after)
    return x

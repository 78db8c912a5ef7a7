"""Random blocked matrices of every encoding that a model file can hold."""

import numpy as np

from qnn.codegen.generate import plan
from qnn.codegen.plan.packing import Weights
from qnn.codegen.target.host import resolve
from qnn.op.support.blocks import Blocks

#: Bits, whether they are signed, the block, the span of a scale, and the other factors.
ENCODINGS = {
    "q4_0": (4, True, 32, 32, ()),
    "q4_1": (4, False, 32, 32, ("offset",)),
    "q5_0": (5, True, 32, 32, ()),
    "q5_1": (5, False, 32, 32, ("offset",)),
    "q8_0": (8, True, 32, 32, ()),
    "q2_k": (2, False, 16, 256, ("offset", "scale_multiple", "offset_multiple")),
    "q3_k": (3, True, 16, 256, ("scale_multiple",)),
    "q4_k": (4, False, 32, 256, ("offset", "scale_multiple", "offset_multiple")),
    "q5_k": (5, False, 32, 256, ("offset", "scale_multiple", "offset_multiple")),
    "q6_k": (6, True, 16, 256, ("scale_multiple",)),
    "zero points": (4, True, 16, 16, ("zero_point",)),
    "long blocks": (8, True, 64, 128, ("zero_point", "offset", "scale_multiple")),
}
FLOATS = ("float32", "float16", "bfloat16")


def weight_bytes(graph):
    """What the packed weights of a compiled graph take."""
    buffers = (
        each.buffer for call in plan(graph, resolve("native")).calls for each in call.operands
    )
    return sum(
        {each.packing.key: each.size for each in buffers if isinstance(each, Weights)}.values()
    )


def random_blocks(rng, kind, filters, columns):
    if kind in FLOATS:
        # Some are subnormal as float16.
        values = rng.normal(size=(filters, columns)) * 10.0 ** rng.integers(-6, 1, columns)
        if kind == "bfloat16":
            return Blocks((values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16))
        return Blocks(values.astype(kind))
    bits, signed, block, span, others = ENCODINGS[kind]
    low, dtype = (-(2 ** (bits - 1)), np.int8) if signed else (0, np.uint8)
    values = rng.integers(low, low + 2**bits, (filters, columns), dtype)
    values[0], values[-1] = low, low + 2**bits - 1
    factors = {}
    for name in ("scale", *others):
        if name in ("scale", "offset"):
            factors[name] = rng.normal(0, 0.01, (filters, -(-columns // span))).astype(np.float16)
        else:
            factors[name] = rng.integers(0, 256, (filters, -(-columns // block))).astype(dtype)
    return Blocks(values, bits, block, **factors)


def real_weights(w):
    """In float64, and apart from the code under test."""
    if w.scale is None:
        is_bfloat = w.values.dtype == np.uint16
        return ((w.values.astype(np.uint32) << 16).view("f4") if is_bfloat else w.values).astype(
            "f8"
        )
    blocks = np.arange(w.shape[1]) // w.block
    spans = blocks // (
        1 if w.scale_multiple is None else w.scale_multiple.shape[1] // w.scale.shape[1]
    )

    def field(array, owners, default):
        return default if array is None else array[:, owners].astype("f8")

    scale = field(w.scale, spans, 1) * field(w.scale_multiple, blocks, 1)
    offset = field(w.offset, spans, 0) * field(w.offset_multiple, blocks, 1)
    return (w.values - field(w.zero_point, blocks, 0.0)) * scale + offset

"""From float32 rows to the bytes of a tensor type."""

import numpy as np

from qnn.dtypes import Array
from qnn.errors import ModelError
from qnn.export.gguf import encode
from qnn.frontend.gguf.blocks import FLOAT_BYTES
from qnn.llm.quantization.scales import choose_scales, grid_of
from qnn.ptq.feedback import Feedback


def finite(name: str, values: Array) -> Array:
    if not np.isfinite(values).all():
        raise ModelError(f"{name} holds a number that is not finite")
    return values


def rounded(kind: str, weights: Array, feedback: Feedback | None = None) -> Array:
    if kind in FLOAT_BYTES:
        return weights.astype(f"<f{FLOAT_BYTES[kind]}").view(np.uint8)
    blocks = choose_scales(kind, weights, None if feedback is None else feedback.importance)
    grid = grid_of(kind, blocks)
    integers = grid.nearest(weights) if feedback is None else feedback.round(weights, grid)
    return encode(kind, integers, blocks)

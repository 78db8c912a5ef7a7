"""Rounds a model's layers in turn, against what its float self computes on a text.

The text runs through both models side by side. Each matrix is first fitted to undo some of the
error that the rounded ones before it have made, and is then rounded with error feedback.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from qnn.dtypes import Array
from qnn.errors import ModelError
from qnn.frontend.gguf import Checkpoint
from qnn.frontend.gguf.architecture import Architecture
from qnn.frontend.gguf.blocks import real_rows
from qnn.llm.decoder import rotations
from qnn.llm.quantization.rounding import finite, rounded
from qnn.llm.quantization.stages import Stage, Stages
from qnn.ptq.feedback import DAMPING, Feedback, damped

#: How much of the error so far a matrix is fitted to undo. All of it would overfit the text.
_CORRECTION = 0.6
#: As a multiple of the rounding's.
_CORRECTION_DAMPING = 5
_TOKENS_PER_COLUMN = 10


class Calibration:
    def __init__(
        self, checkpoint: Checkpoint, sizes: Architecture, kinds: Mapping[str, str], tokens: Array
    ) -> None:
        """`tokens` has a row for each sequence."""
        self._tensors, self._kinds = checkpoint.tensors, kinds
        self._stages = Stages(sizes, rotations(checkpoint, sizes, tokens.shape[1]))
        table = "token_embd.weight"
        #: The residual streams of the float model and of the rounded one.
        self._exact = [finite(table, self._tensors[table].real(row)) for row in tokens]
        self._noisy = [real_rows(kinds[table], rounded(kinds[table], x)) for x in self._exact]
        self._token_count = tokens.size
        self._prefix = ""
        self._floats: dict[str, Array] = {}
        self._rounded: dict[str, Array] = {}

    def layer(self, index: int) -> Iterator[tuple[str, Array]]:
        """The name and the bytes of each matrix of the next layer."""
        self._prefix = f"blk.{index}."
        self._floats = {
            name.removeprefix(self._prefix): finite(name, tensor.real())
            for name, tensor in self._tensors.items()
            if name.startswith(self._prefix)
        }
        self._rounded = dict(self._floats)
        stages = self._stages
        yield from self._block(stages.attention, ["attn_q", "attn_k", "attn_v"], "attn_output")
        yield from self._block(stages.feed_forward, ["ffn_gate", "ffn_up"], "ffn_down")

    def _block(
        self, stages: Sequence[Stage], firsts: Sequence[str], last: str
    ) -> Iterator[tuple[str, Array]]:
        norm, middle, output = stages
        exact, noisy = norm(self._floats, self._exact), norm(self._floats, self._noisy)
        hessian = _summed_products(noisy, noisy)
        drift = _summed_products([a - b for a, b in zip(exact, noisy, strict=True)], noisy)
        shift, feedback = self._fit(hessian, drift)
        for name in firsts:
            weights = self._floats[f"{name}.weight"]
            yield self._round(name, weights + weights @ shift, feedback)

        self._exact = output(self._floats, self._exact, middle(self._floats, exact))
        inputs = middle(self._rounded, noisy)
        # The next norm divides by this, and a few tokens' streams are thousands of times the rest.
        factors = [1 / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + 1e-12) for x in self._exact]
        scaled = [x * factor for x, factor in zip(inputs, factors, strict=True)]
        weights, bias = self._floats[f"{last}.weight"], self._floats.get(f"{last}.bias", 0)
        streams = zip(self._exact, self._noisy, factors, strict=True)
        wanted = [(after - before - bias) * factor for after, before, factor in streams]
        hessian = _summed_products(scaled, scaled)
        drift = _summed_products(wanted, scaled) - weights @ hessian
        change, feedback = self._fit(hessian, drift)
        yield self._round(last, weights + change, feedback)
        self._noisy = output(self._rounded, self._noisy, inputs)

    def _fit(self, hessian: Array, drift: Array) -> tuple[Array, Feedback]:
        """The change to the weights, and their rounding. Both trust a short text less."""
        damping = DAMPING * max(1, _TOKENS_PER_COLUMN * len(hessian) / self._token_count)
        change = np.linalg.solve(damped(hessian, _CORRECTION_DAMPING * damping), drift.T).T
        return (_CORRECTION * change).astype(np.float32), Feedback(hessian, damping)

    def _round(self, name: str, weights: Array, feedback: Feedback) -> tuple[str, Array]:
        key = f"{self._prefix}{name}.weight"
        data = rounded(self._kinds[key], weights, feedback)
        self._rounded[f"{name}.weight"] = real_rows(self._kinds[key], data)
        return key, data


def _summed_products(left: Sequence[Array], right: Sequence[Array]) -> Array:
    total = np.zeros((left[0].shape[1], right[0].shape[1]))
    with np.errstate(all="ignore"):
        for x, y in zip(left, right, strict=True):
            total += x.T @ y
    if not np.isfinite(total).all():
        raise ModelError("the model's activations are not finite on this text")
    return total

"""The steps of one layer, compiled with the weights as inputs, so that they serve every layer."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from qnn.api.compilation import compile
from qnn.dtypes import FLOAT32, Array
from qnn.frontend.gguf.architecture import Architecture
from qnn.ir import Graph, Value, const, dims, input
from qnn.llm.decoder import Layer, attend_within
from qnn.llm.weights import half_order
from qnn.op import nn


class _InputWeights:
    def __init__(self, sizes: Architecture) -> None:
        self._shapes = sizes.layer_shapes()
        self.inputs: list[Value] = []

    def vector(self, name: str) -> Value:
        return self._input(f"{name}.weight", self._shapes[name])

    def project(self, x: Value, *names: str) -> Sequence[Value]:
        return [
            nn.MatMul()(x, self._input(f"{name}.weight", self._shapes[name][::-1]))
            + self._input(f"{name}.bias", self._shapes[name][:1])
            for name in names
        ]

    def _input(self, name: str, shape: tuple[int, ...]) -> Value:
        self.inputs.append(input(name, shape, FLOAT32))
        return self.inputs[-1]


class Stage:
    def __init__(
        self, sizes: Architecture, step: Callable[..., Value], length: int, *widths: int
    ) -> None:
        weights = _InputWeights(sizes)
        rows = [input(f"x{at}", (length, width), FLOAT32) for at, width in enumerate(widths)]
        result = step(Layer(sizes, weights), *rows)
        self._model = compile(Graph([*rows, *weights.inputs], [result]))
        self._sizes, self._weights = sizes, weights.inputs

    def __call__(self, tensors: Mapping[str, Array], *streams: Sequence[Array]) -> list[Array]:
        """Run on each sequence, with a layer's tensors as a GGUF file names and orders them."""
        arrays = []
        for value in self._weights:
            array = tensors.get(value.name, np.zeros(dims.static(value.shape)[-1], np.float32))
            order = half_order(self._sizes, value.name.partition(".")[0])
            arrays.append(np.ascontiguousarray((array if order is None else array[order]).T))
        return [self._model(*rows, *arrays) for rows in zip(*streams, strict=True)]


class Stages:
    """For attention and then the feed-forward block: its norm, its middle and its output."""

    def __init__(self, sizes: Architecture, rotations: Array) -> None:
        def stage(step: Callable[..., Value], *widths: int) -> Stage:
            return Stage(sizes, step, len(rotations), sizes.width, *widths)

        self.attention = (
            stage(lambda layer, x: layer.norm(x, "attn_norm")),
            stage(lambda layer, x: attend_within(*layer.heads(x, const(rotations)))),
            stage(
                lambda layer, x, y: layer.add(x, y, "attn_output"), sizes.heads * sizes.head_width
            ),
        )
        self.feed_forward = (
            stage(lambda layer, x: layer.norm(x, "ffn_norm")),
            stage(Layer.hidden),
            stage(lambda layer, x, y: layer.add(x, y, "ffn_down"), sizes.hidden_width),
        )

"""The sizes of a decoder, checked against its tensors."""

import math

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.gguf.checkpoint import Checkpoint

ARCHITECTURES = ("llama", "qwen2", "qwen3")


@attrs.frozen
class Architecture:
    name: str
    layers: int
    width: int
    hidden_width: int
    heads: int
    kv_heads: int
    head_width: int
    vocabulary: int
    #: The context that the model was trained for.
    context: int
    epsilon: float
    rope_base: float
    #: Positions are divided by this before they become angles.
    rope_factor: float

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Architecture":
        found = _from_metadata(checkpoint)
        found._check_tensors(checkpoint)
        return found

    @property
    def rotates_neighbours(self) -> bool:
        """Whether a rotary pair is elements 2i and 2i + 1, and not i of each half of a head."""
        return self.name == "llama"

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that each layer must have, without `blk.N.` and `.weight`."""
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        shapes: dict[str, tuple[int, ...]] = {
            "attn_norm": (self.width,),
            "attn_q": (queries, self.width),
            "attn_k": (keys, self.width),
            "attn_v": (keys, self.width),
            "attn_output": (self.width, queries),
            "ffn_norm": (self.width,),
            "ffn_gate": (self.hidden_width, self.width),
            "ffn_up": (self.hidden_width, self.width),
            "ffn_down": (self.width, self.hidden_width),
        }
        if self.name == "qwen3":
            shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_width,))
        return shapes

    def _check_tensors(self, checkpoint: Checkpoint) -> None:
        table = (self.vocabulary, self.width)
        required = {"token_embd.weight": table, "output_norm.weight": (self.width,)}
        optional = {"output.weight": table, "rope_freqs.weight": (self.head_width // 2,)}
        # The first missing layer is enough to tell, and the count may be absurd.
        for layer in range(min(self.layers, len(checkpoint.tensors))):
            for part, shape in self.layer_shapes().items():
                required[f"blk.{layer}.{part}.weight"] = shape
                if len(shape) == 2:
                    optional[f"blk.{layer}.{part}.bias"] = shape[:1]
        for name, tensor in checkpoint.tensors.items():
            expected = required.get(name) or optional.get(name)
            if expected is None:
                raise UnsupportedError(f"the tensor {name[:80]} is no part of qnn's {self.name}")
            if tensor.shape != expected:
                raise ModelError(f"{name} has the shape {tensor.shape}; expected {expected}")
        for name in required:
            if name not in checkpoint.tensors:
                raise ModelError(f"the tensor {name} is missing")


def neighbour_order(heads: int, head_width: int) -> Array:
    """The rows that make neighbours of element i of each half of a head."""
    return np.arange(heads * head_width).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def require_architecture(name: str) -> None:
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise UnsupportedError(f"the architecture {name[:80]!r} is unsupported; qnn runs {known}")


def _from_metadata(checkpoint: Checkpoint) -> Architecture:
    metadata = checkpoint.metadata
    name = metadata.get("general.architecture", str)
    require_architecture(name)

    def size(key: str, default: int | None = None) -> int:
        if not 0 < (value := metadata.get(f"{name}.{key}", int, default)) < 2**31:
            raise ModelError(f"{name}.{key} is {value}; expected a positive size")
        return value

    def number(key: str, default: float | None = None) -> float:
        if not 1e-30 < (value := metadata.get(f"{name}.{key}", float, default)) < 1e30:
            raise ModelError(f"{name}.{key} is {value}; expected a positive number")
        return value

    width, heads = size("embedding_length"), size("attention.head_count")
    kv_heads = size("attention.head_count_kv", heads)
    head_width = size("attention.key_length", width // heads)
    if heads % kv_heads or head_width % 2:
        raise ModelError(f"{heads} heads of width {head_width} cannot share {kv_heads} key heads")
    # Each of these would change the result, if it had another value.
    usual = {
        "expert_count": 0,
        "attention.value_length": head_width,
        "attention.causal": True,
        "rope.dimension_count": head_width,
        "rope.scaling.attn_factor": 1.0,
    }
    for key, value in usual.items():
        if (found := metadata.get(f"{name}.{key}", type(value), value)) != value:
            raise UnsupportedError(f"{name}.{key} is {found}; qnn runs only models with {value}")
    scaling = metadata.get(f"{name}.rope.scaling.type", str, "linear")
    if scaling not in ("none", "linear"):
        raise UnsupportedError(f"the rope scaling {scaling[:80]!r} is unsupported")
    factor = number("rope.scaling.factor", number("rope.scale_linear", 1.0))
    if "token_embd.weight" not in checkpoint.tensors:
        raise ModelError("the tensor token_embd.weight is missing")
    return Architecture(
        name=name,
        layers=size("block_count"),
        width=width,
        hidden_width=size("feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        vocabulary=math.prod(checkpoint.tensors["token_embd.weight"].shape[:-1]),
        context=size("context_length"),
        epsilon=number("attention.layer_norm_rms_epsilon"),
        rope_base=number("rope.freq_base", 10000.0),
        rope_factor=factor if scaling == "linear" else 1.0,
    )

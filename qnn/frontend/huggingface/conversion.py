"""From config.json and safetensors to the checkpoint that a GGUF file of the model would give."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from qnn.dtypes import Array
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.gguf import Checkpoint, Metadata, StoredTensor
from qnn.frontend.gguf.architecture import Architecture, neighbour_order, require_architecture
from qnn.frontend.gguf.checkpoint import MappedFile
from qnn.frontend.huggingface import safetensors
from qnn.frontend.huggingface.documents import as_metadata, read_document
from qnn.frontend.huggingface.vocabulary import vocabulary_entries

_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
#: Each of these would change the result, if it had another value.
_USUAL = {"hidden_act": "silu", "use_sliding_window": False, "partial_rotary_factor": 1.0}


def read_folder(folder: Path) -> Checkpoint:
    config = read_document(folder / "config.json")
    name = config.get("model_type", str)
    require_architecture(name)
    if "quantization_config" in config:
        raise UnsupportedError("config.json has a quantization_config; qnn reads float safetensors")
    for key, usual in _USUAL.items():
        if (found := config.get(key, type(usual), usual)) != usual:
            raise UnsupportedError(f"{key} is {found!r}; qnn runs only models with {usual!r}")
    rope = config.entries.get("rope_parameters") or config.entries.get("rope_scaling") or {}
    rope = as_metadata(rope, "rope_scaling")
    scaling = rope.get("rope_type", str, rope.get("type", str, "default"))
    if scaling not in ("default", "linear", "llama3"):
        raise UnsupportedError(f"the rope scaling {scaling[:80]!r} is unsupported")
    settings = _settings(config, rope, scaling)
    entries = {"general.architecture": name} | {f"{name}.{k}": v for k, v in settings.items()}
    files = {each: MappedFile.open(folder / each) for each in safetensors.file_names(folder)}
    tensors = {
        _renamed(key): tensor
        for each, file in files.items()
        for key, tensor in safetensors.read_tensors(file, each).items()
        if not key.endswith("rotary_emb.inv_freq")
    }
    if config.get("tie_word_embeddings", bool, False):
        tensors.pop("output.weight", None)
    elif "output.weight" not in tensors:
        raise ModelError("the tensor lm_head.weight is missing")
    identity = repr((config.entries, [file.identity for file in files.values()]))
    sizes = Architecture.of(Checkpoint(Metadata(entries), tensors, identity))
    if scaling == "llama3":
        tensors["rope_freqs.weight"] = StoredTensor.of_floats(_llama3_divisors(rope, sizes))
    for key, tensor in tensors.items():
        if sizes.rotates_neighbours and re.search(r"\.attn_[qk]\.", key):
            heads = tensor.shape[0] // sizes.head_width
            tensors[key] = tensor.reordered(neighbour_order(heads, sizes.head_width))
    entries |= vocabulary_entries(folder, config, sizes.vocabulary)
    return Checkpoint(Metadata(entries), tensors, identity)


def _settings(config: Metadata, rope: Metadata, scaling: str) -> dict[str, Any]:
    def size(key: str, default: int | None = None) -> int:
        if not 0 < (value := config.get(key, int, default)) < 2**31:
            raise ModelError(f"{key} is {value}; expected a positive size")
        return value

    heads = size("num_attention_heads")
    head_width = size("head_dim", size("hidden_size") // heads)
    sizes = {ours: size(theirs) for ours, theirs in _SIZES.items()}
    sizes["attention.head_count_kv"] = size("num_key_value_heads", heads)
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        sizes[key] = head_width
    numbers = {
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", float, 1e-6),
        "rope.freq_base": rope.get("rope_theta", float, config.get("rope_theta", float, 1e4)),
    }
    settings: dict[str, Any] = {key: np.uint32(value) for key, value in sizes.items()}
    if scaling == "linear":
        settings["rope.scaling.type"] = "linear"
        numbers["rope.scaling.factor"] = rope.get("factor", float)
    with np.errstate(over="ignore"):
        return settings | {key: np.float32(value) for key, value in numbers.items()}


def _renamed(key: str) -> str:
    found = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*)\.(weight|bias)", key)
    if found is None or found[2] not in _NAMES:
        return key
    return (f"blk.{found[1]}." if found[1] else "") + f"{_NAMES[found[2]]}.{found[3]}"


def _llama3_divisors(rope: Metadata, sizes: Architecture) -> Array:
    """Slow rotations are slowed by `factor`, fast ones are kept, and those between are blended."""
    factor, low, high, context = (
        rope.get(key, float)
        for key in (
            "factor",
            "low_freq_factor",
            "high_freq_factor",
            "original_max_position_embeddings",
        )
    )
    if not (factor > 0 and low < high):
        raise ModelError(f"rope_scaling has a factor of {factor}, between {low} and {high}")
    speeds = sizes.rope_base ** -(np.arange(0, sizes.head_width, 2) / sizes.head_width)
    kept = np.clip((context * speeds / (2 * np.pi) - low) / (high - low), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / factor))

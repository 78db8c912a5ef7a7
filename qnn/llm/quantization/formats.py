"""Which type each tensor gets in each format. The mixes are llama.cpp's of the same names."""

from qnn.frontend.gguf import Checkpoint
from qnn.frontend.gguf.blocks import BLOCK_TYPES

#: The type of most matrices.
FORMATS = {"q8_0": "Q8_0", "q4_0": "Q4_0", "q4_k_m": "Q4_K"}

#: What takes the place of a type whose blocks do not divide a row.
_FALLBACKS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}


def tensor_types(checkpoint: Checkpoint, layers: int, name: str) -> dict[str, str]:
    finer = {"output.weight" if "output.weight" in checkpoint.tensors else "token_embd.weight"}
    if name == "q4_k_m":
        eighth = layers // 8
        for layer in range(layers):
            if not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2:
                finer |= {f"blk.{layer}.attn_v.weight", f"blk.{layer}.ffn_down.weight"}
    kinds = {}
    for key, tensor in checkpoint.tensors.items():
        kind = "Q6_K" if key in finer and name != "q8_0" else FORMATS[name]
        while kind in BLOCK_TYPES and tensor.shape[-1] % BLOCK_TYPES[kind].length:
            kind = _FALLBACKS.get(kind, "F16")
        kinds[key] = kind if len(tensor.shape) == 2 else "F32"
    return kinds

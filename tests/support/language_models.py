"""Tiny language models, written with the `gguf` package, and a NumPy decoder to check qnn by."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "Ġ a", "1 2", "12 3", "e r", "Ġ Ġ", "' s", "o n", "Ã ©"]
#: Where each K type has its float16 units, and sizes for them that keep the weights near 1.
K_UNITS = {
    "Q2_K": {80: 0.09, 82: 0.135},
    "Q3_K": {108: 0.023},
    "Q4_K": {0: 0.0045, 2: 0.034},
    "Q5_K": {0: 0.0022, 2: 0.034},
    "Q6_K": {208: 0.0007},
}
KINDS = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", *K_UNITS]


def byte_pair_tokens():
    letters = gguf.vocab.bytes_to_unicode()
    merged = [merge.replace(" ", "") for merge in MERGES]
    return [*SPECIAL, *(letters[byte] for byte in range(256)), *merged, "<think>"]


def random_tensor(random, kind, rows, columns, size):
    """As the `gguf` package holds it. It cannot quantize to K types, so they are random bytes."""
    if kind not in K_UNITS:
        return gguf.quantize(random.normal(0, size, (rows, columns)).astype("f"), Type[kind])
    length, stored = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = random.integers(0, 256, (rows, columns // length, stored), np.uint8)
    spread = random.uniform(0.5, 1.5, blocks.shape[:2]) * size
    for at, unit in K_UNITS[kind].items():
        blocks.view(np.float16)[..., at // 2] = unit * spread
    return blocks.reshape(rows, -1)


def write_model(
    path,
    architecture="llama",
    kind="Q4_0",
    *,
    width=64,
    hidden=96,
    heads=4,
    kv_heads=2,
    head_width=None,
    layers=2,
    tied=True,
    rope_factors=False,
    template=TEMPLATE,
    edit=lambda writer: None,
):
    """`kind` is a type's name, or gives one for a tensor's name. `edit` may change anything."""
    random, tokens = np.random.default_rng(0), byte_pair_tokens()
    head_width = head_width or width // heads
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(layers)
    writer.add_context_length(256)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_width)
    writer.add_value_length(head_width)
    writer.add_rope_freq_base(1000.0)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if architecture == "llama" else "qwen2")
    writer.add_token_list(tokens)
    plain = [TokenType.NORMAL] * (len(tokens) - 4)
    writer.add_token_types([TokenType.CONTROL] * 3 + plain + [TokenType.USER_DEFINED])
    writer.add_token_merges(MERGES)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(template)

    def matrix(name, rows, columns, gain=1.0):
        chosen = kind(name) if callable(kind) else kind
        data = random_tensor(random, chosen, rows, columns, gain / columns**0.5)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=Type[chosen])

    def vector(name, size, mean=1.0):
        writer.add_tensor(name, random.normal(mean, 0.2, size).astype("f"))

    for name in ["token_embd"] if tied else ["token_embd", "output"]:
        matrix(name, len(tokens), width, 2.0)
    vector("output_norm.weight", width)
    if rope_factors:
        writer.add_tensor("rope_freqs.weight", np.geomspace(1, 8, head_width // 2, dtype="f"))
    for at in (f"blk.{layer}." for layer in range(layers)):
        for name, count in (("attn_q", heads), ("attn_k", kv_heads), ("attn_v", kv_heads)):
            matrix(at + name, count * head_width, width)
            if architecture == "qwen2":
                vector(f"{at}{name}.bias", count * head_width, 0.0)
            if architecture == "qwen3" and name != "attn_v":
                vector(f"{at}{name}_norm.weight", head_width)
        matrix(at + "attn_output", width, heads * head_width)
        matrix(at + "ffn_gate", hidden, width)
        matrix(at + "ffn_up", hidden, width)
        matrix(at + "ffn_down", width, hidden)
        vector(at + "attn_norm.weight", width)
        vector(at + "ffn_norm.weight", width)
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_model(path):
    """The settings, without the architecture's prefix, and the tensors as float64."""
    reader = gguf.GGUFReader(path)
    name = reader.fields["general.architecture"].contents()
    settings = {k.removeprefix(name + "."): v.contents() for k, v in reader.fields.items()}
    tensors = {t.name: gguf.dequantize(t.data, t.tensor_type).astype("d") for t in reader.tensors}
    return settings, tensors


def reference_logits(path, tokens):
    """The logits after each token, in float64 and without a cache."""
    settings, tensors = read_model(path)
    count, size = len(tokens), settings["attention.key_length"]

    def norm(x, name):
        mean = (x * x).mean(-1, keepdims=True) + settings["attention.layer_norm_rms_epsilon"]
        return x / np.sqrt(mean) * tensors[name + ".weight"]

    def dense(x, name):
        return x @ tensors[name + ".weight"].T + tensors.get(name + ".bias", 0)

    speeds = settings["rope.freq_base"] ** (-np.arange(0, size, 2) / size)
    speeds /= tensors.get("rope_freqs.weight", 1) * settings.get("rope.scaling.factor", 1)
    turns = np.exp(1j * np.outer(np.arange(count), speeds))[:, None]

    def rotated(x):
        neighbours = settings["general.architecture"] == "llama"
        real, imaginary = (x[..., ::2], x[..., 1::2]) if neighbours else np.split(x, 2, -1)
        return (real + 1j * imaginary) * turns

    x = tensors["token_embd.weight"][tokens]
    for at in (f"blk.{layer}." for layer in range(settings["block_count"])):
        y = norm(x, at + "attn_norm")
        q, k, v = (dense(y, f"{at}attn_{part}").reshape(count, -1, size) for part in "qkv")
        if at + "attn_q_norm.weight" in tensors:
            q, k = norm(q, at + "attn_q_norm"), norm(k, at + "attn_k_norm")
        k, v = (each.repeat(q.shape[1] // each.shape[1], 1) for each in (k, v))
        scores = np.einsum("ihd,jhd->hij", rotated(q), rotated(k).conj()).real / size**0.5
        shares = np.exp(log_softmax(np.where(np.tri(count), scores, -np.inf)))
        x = x + dense(np.einsum("hij,jhd->ihd", shares, v).reshape(count, -1), at + "attn_output")
        y = norm(x, at + "ffn_norm")
        gate = dense(y, at + "ffn_gate")
        x = x + dense(gate / (1 + np.exp(-gate)) * dense(y, at + "ffn_up"), at + "ffn_down")
    return dense(norm(x, "output_norm"), "output" if "output.weight" in tensors else "token_embd")


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def kl_divergence(expected, found):
    p, q = log_softmax(np.asarray(expected, "d")), log_softmax(np.asarray(found, "d"))
    return float((np.exp(p) * (p - q)).sum(-1).mean())

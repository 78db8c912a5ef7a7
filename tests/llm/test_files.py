"""Reading GGUF files and Hugging Face folders."""

import json
import subprocess
import sys

import gguf
import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import tokenizers

import qnn
from qnn.frontend.gguf.blocks import real_rows
from qnn.llm.sources import read_checkpoint
from tests.support import language_models as models


@pytest.mark.parametrize("kind", models.KINDS)
def test_every_type_reads_as_the_gguf_package_reads_it(kind):
    code = gguf.GGMLQuantizationType[kind]
    length, size = gguf.GGML_QUANT_SIZES[code]
    rows = np.random.default_rng(0).integers(0, 256, (9, 512 // length * size), np.uint8)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(real_rows(kind, rows), gguf.dequantize(rows, code))


def tensor(name, kind="F32", shape=(1, 64)):
    data = np.zeros(shape, "f" if kind == "F32" else np.uint8)
    return lambda writer: writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda w: w.add_string("general.architecture", "gemma3"), "Unsupported", "'gemma3'"),
        (tensor("x", "IQ4_NL", (1, 18)), "Unsupported", "IQ4_NL"),
        (tensor("blk.0.ffn_gate_inp.weight"), "Unsupported", "ffn_gate_inp"),
        (lambda w: w.add_expert_count(8), "Unsupported", "expert_count is 8"),
        (lambda w: w.add_string("llama.rope.scaling.type", "yarn"), "Unsupported", "'yarn'"),
        (lambda w: w.add_rope_dimension_count(8), "Unsupported", "dimension_count is 8"),
        (lambda w: w.add_tokenizer_pre("tekken"), "Unsupported", "'tekken'"),
        (lambda w: w.add_tokenizer_model("bert"), "Unsupported", "'bert'"),
        (lambda w: w.add_uint16("split.count", 2), "Unsupported", "split"),
        (lambda w: w.add_block_count(2**30), "Model", "blk.2.attn_norm.weight is missing"),
        (lambda w: w.add_feed_forward_length(32), "Model", r"ffn_gate.weight has the shape \(96"),
        (lambda w: w.add_head_count(0), "Model", "head_count is 0"),
        (lambda w: w.add_string("llama.block_count", "2"), "Model", "block_count is '2'"),
        (lambda w: w.add_token_list(["a"]), "Model", "has 1 tokens"),
    ],
)
def test_what_qnn_cannot_run_is_refused_by_name(tmp_path, edit, error, message):
    path = models.write_model(tmp_path / "odd.gguf", edit=edit)
    with pytest.raises(getattr(qnn, f"{error}Error"), match=f"odd.gguf: .*{message}"):
        qnn.llm.load(path)


def test_a_file_cut_anywhere_is_refused(tiny_file, tmp_path):
    data, path = tiny_file.read_bytes(), tmp_path / "cut.gguf"
    for length in [*range(40), *range(40, len(data), 499), len(data) - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(qnn.ModelError):
            qnn.llm.load(path)


def test_a_file_may_be_larger_than_other_models_may(tiny_file, tiny, tmp_path):
    with open(tmp_path / "large.gguf", "wb") as file:
        file.write(tiny_file.read_bytes())
        file.truncate(2**33)
    found = qnn.llm.load(file.name).session().feed([5])
    np.testing.assert_array_equal(found, tiny.session().feed([5]))


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['gguf'] = None; from qnn.cli import main; main(sys.argv[1:])"
    done = subprocess.run([sys.executable, "-c", code, "bench", "a.gguf"], capture_output=True)
    assert b"need gguf; install qnn with its llm extra" in done.stderr


THEIR_NAMES = {
    "blk.": "model.layers.",
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "attn_output": "self_attn.o_proj",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"attn_{part}.": f"self_attn.{part}_proj." for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


def write_folder(folder, source, **config):
    """The model of a GGUF file as bfloat16 safetensors, in two shards."""
    settings, tensors = models.read_model(source)
    shards = [({}, bytearray()), ({}, bytearray())]
    for index, (name, values) in enumerate(tensors.items()):
        if settings["general.architecture"] == "llama" and name[6:] in (
            "attn_q.weight",
            "attn_k.weight",
        ):
            values = values.reshape(-1, 8, 2, 64).swapaxes(1, 2).reshape(values.shape)
        for ours, theirs in THEIR_NAMES.items():
            name = name.replace(ours, theirs)
        header, data = shards[index % 2]
        span = [len(data), len(data) + 2 * values.size]
        header[name] = {"dtype": "BF16", "shape": values.shape, "data_offsets": span}
        data += values.astype(ml_dtypes.bfloat16).tobytes()
    homes = {}
    for index, (header, data) in enumerate(shards):
        text = json.dumps(header).encode()
        (folder / f"{index}.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
        homes |= dict.fromkeys(header, f"{index}.safetensors")
    tokens = models.byte_pair_tokens()
    splitters = [{"type": "Digits", "individual_digits": True}]
    splitters.append({"type": "ByteLevel", "add_prefix_space": False})
    documents = {
        "model.safetensors.index": {"weight_map": homes},
        "config": {
            "model_type": settings["general.architecture"],
            "num_hidden_layers": 2,
            "max_position_embeddings": 256,
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "rope_theta": 1000,
            "rms_norm_eps": 1e-5,
            "eos_token_id": [0, 2],
            "tie_word_embeddings": "output.weight" not in tensors,
            **config,
        },
        "tokenizer": {
            "model": {"vocab": {t: i for i, t in enumerate(tokens)}, "merges": models.MERGES},
            "added_tokens": [
                {"id": i, "content": tokens[i], "special": i < 3} for i in (0, 1, 2, 271)
            ],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        },
        "tokenizer_config": {"chat_template": models.TEMPLATE},
    }
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return folder


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_a_folder_converts_to_the_gguf_file_of_its_model(tmp_path, architecture):
    source = models.write_model(
        tmp_path / "a.gguf", architecture, "BF16", tied=architecture != "qwen2"
    )
    expected, found = read_checkpoint(source), read_checkpoint(write_folder(tmp_path, source))
    assert found.tensors.keys() == expected.tensors.keys()
    for name, stored in expected.tensors.items():
        rounded = stored.real().astype(ml_dtypes.bfloat16).astype("f")
        np.testing.assert_array_equal(found.tensors[name].real(), rounded, err_msg=name)
    for key in expected.metadata.entries.keys() - {"tokenizer.ggml.pre"}:
        if not key.endswith("_token_id"):
            np.testing.assert_equal(found.metadata.entries[key], expected.metadata.entries[key])


def test_a_folder_runs_and_quantizes(tmp_path, tiny):
    source = models.write_model(tmp_path / "a.gguf", kind="BF16")
    model = qnn.llm.load(write_folder(tmp_path, source))
    tokens = model.tokenize("in the 12<think>")
    assert tokens == tiny.tokenize("in the 12<think>")
    expected = models.reference_logits(source, tokens)
    assert models.kl_divergence(expected[-1], model.session().feed(tokens)) < 1e-3
    qnn.llm.quantize(tmp_path, tmp_path / "b.gguf", "q8_0")
    before, after = (models.read_model(path)[1] for path in (source, tmp_path / "b.gguf"))
    for name, values in before.items():
        np.testing.assert_allclose(after[name], values, atol=abs(values).max() / 200)


def test_llama_3_slows_only_the_slow_rotations(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    scaling["original_max_position_embeddings"] = 128
    write_folder(tmp_path, models.write_model(tmp_path / "a.gguf"), rope_scaling=scaling)
    # What transformers' inverse frequencies are divided by, for this configuration.
    expected = [1, 1, 1.12366, 3.58546, 8, 8, 8, 8]
    found = read_checkpoint(tmp_path).tensors["rope_freqs.weight"].real()
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is unsupported"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "yarn"}}, "'yarn'"),
        ({"quantization_config": {}}, "quantization_config"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
    ],
)
def test_a_folder_that_qnn_cannot_run_is_refused_by_name(tiny_file, tmp_path, config, message):
    with pytest.raises(qnn.QnnError, match=message):
        qnn.llm.load(write_folder(tmp_path, tiny_file, **config))


@pytest.mark.parametrize("name", ["0.safetensors", "config.json", "tokenizer.json"])
def test_a_folder_with_a_file_cut_short_is_refused(tiny_file, tmp_path, name):
    path = write_folder(tmp_path, tiny_file) / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(qnn.ModelError, match=name):
        qnn.llm.load(tmp_path)


def test_a_file_that_is_written_to_while_it_is_open_is_refused(tmp_path):
    path = models.write_model(tmp_path / "a.gguf")
    tensor = read_checkpoint(path).tensors["output_norm.weight"]
    path.write_bytes(b"GGUF")
    with pytest.raises(qnn.ModelError, match="a.gguf has changed"):
        tensor.real()


def test_a_repository_is_fetched_file_by_file(tiny_file, tmp_path, monkeypatch):
    write_folder(tmp_path, tiny_file)
    asked = []

    def fetch(repository, name, revision=None):
        asked.append(name)
        if repository != "owner/tiny":
            raise OSError("404")
        if not (tmp_path / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    assert "token_embd.weight" in read_checkpoint("owner/tiny").tensors
    assert asked[-2:] == ["0.safetensors", "1.safetensors"]
    with pytest.raises(qnn.ModelError, match="owner/other: there is no such file .* 404"):
        qnn.llm.load("owner/other")


def test_a_sentencepiece_folder_gives_the_ids_of_its_own_tokenizer(tiny_file, tmp_path):
    merges = [["b", "c"], ["a", "b"], ["a", "a"], ["▁", "a"], ["▁a", "bc"]]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc"]
    vocabulary = {text: at for at, text in enumerate([*tokens, *map("".join, merges[::-1])])}
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    document = {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True},
        "added_tokens": [{"id": 1, "content": "<s>", "special": True, **flags}],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces],
        },
    }
    (write_folder(tmp_path, tiny_file) / "tokenizer.json").write_text(json.dumps(document))
    text = "".join(np.random.default_rng(0).choice([*"aabc é\n"], 2000))
    theirs = tokenizers.Tokenizer.from_file(tmp_path / "tokenizer.json").compile()
    assert qnn.llm.load(tmp_path).tokenize(text) == theirs.encode(text).ids

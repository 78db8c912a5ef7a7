import collections

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import qnn
from qnn.llm.quantization.rounding import rounded
from qnn.ptq.feedback import Feedback
from tests.support import language_models as models

TEXT = "".join(np.random.default_rng(0).choice(["the ", "one ", "in ", "12 ", "her, ", "é\n"], 700))
#: The relative RMS error of llama.cpp's quantizer on normal weights.
ERRORS = {"Q8_0": 0.0054, "Q5_0": 0.043, "Q4_0": 0.086, "Q6_K": 0.0178, "Q4_K": 0.0715}


@pytest.mark.parametrize("kind", ERRORS)
def test_each_type_is_as_close_as_llama_cpp_makes_it(kind):
    weights = np.random.default_rng(0).normal(size=(256, 512)).astype("f")
    weights[0], weights[1, :300], weights[2], weights[3] = 0, 1e-30, -0.25, 0.25
    for feedback in (None, Feedback(np.eye(512))):
        found = gguf.dequantize(rounded(kind, weights, feedback), Type[kind])
        assert np.linalg.norm(found - weights) / np.linalg.norm(weights) < 1.02 * ERRORS[kind]
        np.testing.assert_allclose(found[:4:2], weights[:4:2], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("q8_0", {"Q8_0": 58}),
        ("q4_0", {"Q4_0": 57, "Q6_K": 1}),
        # Layers 0, 3, 6 and 7 get finer values and down projections, whose rows are too short.
        ("q4_k_m", {"Q4_K": 45, "Q6_K": 5, "Q5_0": 4, "Q8_0": 4}),
    ],
)
def test_formats_have_the_types_of_llama_cpp_and_keep_the_settings(tmp_path, name, expected):
    shape = {"width": 256, "hidden": 32, "kv_heads": 1, "layers": 8, "tied": False}
    source = models.write_model(tmp_path / "a.gguf", kind="F16", **shape)
    assert qnn.llm.quantize(source, tmp_path / "b.gguf", name) == expected | {"F32": 17}
    kinds = (each.tensor_type.name for each in gguf.GGUFReader(tmp_path / "b.gguf").tensors)
    assert collections.Counter(kinds) == expected | {"F32": 17}
    (settings, tensors), (kept, found) = map(models.read_model, (source, tmp_path / "b.gguf"))
    assert all(kept[key] == value for key, value in settings.items() if key != "GGUF.kv_count")
    for key, values in tensors.items():
        assert np.linalg.norm(found[key] - values) < 0.1 * np.linalg.norm(values)


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_text_gives_a_closer_model(tmp_path, tiny, architecture):
    source = models.write_model(tmp_path / "a.gguf", architecture, "F32")
    tokens = tiny.tokenize(TEXT[-200:])
    divergences = []
    for text in (None, TEXT[:-200]):
        qnn.llm.quantize(source, tmp_path / "b.gguf", "q4_0", text)
        both = (models.reference_logits(path, tokens) for path in (source, tmp_path / "b.gguf"))
        divergences.append(models.kl_divergence(*both))
    assert divergences[1] < 0.5 * divergences[0]


def test_compare_gives_the_figures_of_a_numpy_decoder(tmp_path):
    paths = [models.write_model(tmp_path / f"{kind}.gguf", kind=kind) for kind in ("F32", "Q4_0")]
    first, second = map(qnn.llm.load, paths)
    found = qnn.llm.compare(first, second, TEXT, max_tokens=65)
    tokens = first.tokenize(TEXT)[:65]
    p, q = (models.log_softmax(models.reference_logits(path, tokens[:-1])) for path in paths)
    perplexities = [np.exp(-each[range(64), tokens[1:]].mean()) for each in (p, q)]
    assert found.tokens == 64 and found.perplexity == pytest.approx(perplexities, rel=0.01)
    assert found.kl_divergence == pytest.approx(models.kl_divergence(p, q), rel=0.05)
    assert found.top1_agreement == pytest.approx(np.mean(p.argmax(1) == q.argmax(1)), abs=0.05)


def test_a_refusal_leaves_no_file(tmp_path):
    def spoil(writer):
        writer.tensors[0]["blk.1.ffn_up.weight"].tensor[0, 0] = np.nan

    source = models.write_model(tmp_path / "a.gguf", kind="F32", edit=spoil)
    for options, message in [
        ({}, "ffn_up.weight holds"),
        ({"format": "q3"}, "q3"),
        ({"text": "a"}, "1 tokens"),
    ]:
        with pytest.raises(qnn.QnnError, match=message):
            qnn.llm.quantize(source, tmp_path / "b.gguf", **options)
    assert list(tmp_path.iterdir()) == [source]


def test_compare_refuses_paths():
    with pytest.raises(qnn.InputError, match="first is a str; expected what qnn.llm.load gives"):
        qnn.llm.compare("a.gguf", "b.gguf", TEXT)

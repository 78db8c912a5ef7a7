from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qnn
from tests.support.language_models import KINDS, kl_divergence, reference_logits, write_model
from tests.support.native import TARGETS

TOKENS = np.random.default_rng(0).integers(0, 272, 150).tolist()
MATRICES = ["token_embd", "output", "attn_q", "attn_k", "attn_v", "attn_output"]
MATRICES += ["ffn_gate", "ffn_up", "ffn_down"]


def mixed(kinds):
    """Gives the kinds to a model's matrices in turn."""
    return lambda name: kinds[MATRICES.index(name.rpartition(".")[2]) % len(kinds)]


def stretch_positions(writer):
    writer.add_string("qwen2.rope.scaling.type", "linear")
    writer.add_rope_scaling_factor(4.0)


WIDE = {"width": 256, "hidden": 256, "layers": 1, "tied": False}
#: With the most that any logit may be off, for float16 keys and for int8 activations.
MODELS = {
    "llama": ({"kind": "F32", "rope_factors": True, "heads": 2, "head_width": 6}, 0.01),
    "qwen2": ({"architecture": "qwen2", "kind": "F16", "edit": stretch_positions}, 0.01),
    "qwen3": ({"architecture": "qwen3", "kind": "BF16", "head_width": 32, "kv_heads": 1}, 0.01),
    "blocks": ({"architecture": "qwen2", "kind": mixed(KINDS[3:8]), **WIDE}, 0.25),
    "k_blocks": ({"kind": mixed(KINDS[8:]), **WIDE}, 0.25),
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_those_of_a_numpy_decoder(name, tmp_path):
    options, tolerance = MODELS[name]
    path = write_model(tmp_path / "model.gguf", **options)
    found = qnn.llm.load(path).session().feed(TOKENS[:64], all_logits=True)
    expected = reference_logits(path, TOKENS[:64])
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=tolerance)
    assert kl_divergence(expected, found) < 1e-3


def in_chunks(model, size):
    session = model.session()
    chunks = [TOKENS[at : at + size] for at in range(0, len(TOKENS), size)]
    return np.concatenate([session.feed(chunk, all_logits=True) for chunk in chunks])


@pytest.fixture(scope="module")
def logits(tiny):
    return in_chunks(tiny, 1)


@pytest.mark.parametrize("size", [7, 20, 128])
def test_chunking_changes_no_bit(tiny, logits, size):
    np.testing.assert_array_equal(in_chunks(tiny, size), logits)
    np.testing.assert_array_equal(tiny.session().feed(TOKENS[:size]), logits[size - 1])


@pytest.mark.parametrize("name", ["generic", "avx512vnni", "neondot", "neon"])
def test_the_target_changes_no_bit(tiny_file, logits, name):
    """Each kernel's own tests try every target. These differ in lanes and in dot steps."""
    target = name if name in qnn.targets() else TARGETS[name].twin()
    model = qnn.llm.load(tiny_file, target=target, threads=1, context=200)
    np.testing.assert_array_equal(model.session().feed(TOKENS[:64], all_logits=True), logits[:64])


def test_rewinding_forgets_all_that_came_after(tiny, logits):
    session = tiny.session()
    session.feed([*TOKENS[:40], *range(50)])
    session.rewind(40)
    assert session.length == 40 and session.tokens == TOKENS[:40]
    np.testing.assert_array_equal(session.feed(TOKENS[40:42], all_logits=True), logits[40:42])
    with pytest.raises(qnn.InputError, match="from 0 to 42"):
        session.rewind(43)


def test_sessions_run_at_once_without_touching_each_other(tiny, logits):
    def run(start):
        session = tiny.session()
        return [session.feed([token]) for token in [start, *TOKENS[1:60]]]

    with ThreadPoolExecutor(3) as pool:
        first, other, again = pool.map(run, [TOKENS[0], 5, TOKENS[0]])
    np.testing.assert_array_equal([first, again], [logits[:60]] * 2)
    assert not np.array_equal(other[-1], first[-1])


def test_a_full_context_is_refused_and_the_session_goes_on(tiny):
    session = tiny.session()
    session.feed(TOKENS)
    with pytest.raises(qnn.LimitError, match="context is full: it takes 256"):
        session.feed(TOKENS)
    last = session.feed(TOKENS[:106])
    np.testing.assert_array_equal(last, tiny.session().feed(TOKENS + TOKENS[:106]))


@pytest.mark.parametrize("tokens", [[], [272], [-1], [1.5], "text", [[1]], [[1], 2], None, [True]])
def test_what_is_no_list_of_tokens_is_refused(tiny, tokens):
    with pytest.raises(qnn.InputError):
        tiny.session().feed(tokens)


def test_a_file_that_changed_is_not_taken_from_the_cache(tmp_path):
    def negate(writer):
        writer.tensors[0]["output_norm.weight"].tensor *= -1

    path = write_model(tmp_path / "model.gguf", layers=1)
    before = qnn.llm.load(path).session().feed([5])
    write_model(path, layers=1, edit=negate)
    np.testing.assert_array_equal(qnn.llm.load(path).session().feed([5]), -before)

"""These download MiniLM, and skip where Hugging Face cannot be reached."""

import copy
import re

import numpy as np
import pytest

from tests.support.onnx.quantized import session
from tests.support.processes import ROOT

hub = pytest.importorskip("huggingface_hub")
example = pytest.importorskip("examples.embed_sentences")


@pytest.fixture(scope="module")
def embed():
    try:
        return example.Embedder()
    except OSError as error:
        pytest.skip(f"MiniLM cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def oracle(embed):
    """The example, with ONNX Runtime in place of the compiled model."""
    runtime = session(hub.hf_hub_download(example.REPOSITORY, "onnx/model.onnx"))
    embed, names = copy.copy(embed), [entry.name for entry in runtime.get_inputs()]
    embed.model = lambda *arrays: runtime.run(None, dict(zip(names, arrays, strict=True)))[0]
    return embed


def test_one_compiled_model_embeds_any_batch_and_length(embed, oracle):
    for sentences in (example.SENTENCES, ["Short.", "one two " * 20, "Ünïcode, too"]):
        assert (embed(sentences) * oracle(sentences)).sum(axis=1).min() > 0.99999


def test_the_readme_runs_as_typed(oracle, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (code,) = [block for block in blocks if "huggingface_hub" in block]
    exec(code, {})
    expected = np.dot(*oracle(example.SENTENCES))
    assert float(capsys.readouterr().out) == pytest.approx(expected, abs=1e-5)

import io
from pathlib import Path

import pytest

import qnn
from qnn.cli import main
from tests.support.language_models import write_model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model("tiny.gguf", kind="F16", layers=1)
    Path("text.txt").write_text("in the one 12 her " * 9)


def test_generate_answers_continues_and_chats(command, capsys, monkeypatch):
    model, options = qnn.llm.load("tiny.gguf"), {"max_tokens": 5, "temperature": 0}
    flags = "-n 5 --temperature 0"
    raw = command(f"generate tiny.gguf the --raw {flags} --json")
    assert raw["text"] == "".join(model.generate("the", **options))
    assert raw["tokens"] == 5 and raw["tokens_per_second"] > 0
    messages = [{"role": "system", "content": "on"}, {"role": "user", "content": "the"}]
    answer = command(f"generate tiny.gguf the --system on {flags} --json")["text"]
    assert answer == "".join(model.generate(messages, **options))
    monkeypatch.setattr("sys.stdin", io.StringIO("the\n\nher\n"))
    assert main(f"generate tiny.gguf {flags}".split()) == 0
    out, err = capsys.readouterr()
    assert out.count("\n") >= 2 and err.count("tokens/s]\n") == 2


def test_quantize_compare_inspect_and_bench(command):
    assert "Q8_0 x8" in command("quantize tiny.gguf --format q8_0 -o q.gguf")
    found = command("compare tiny.gguf q.gguf text.txt --json")
    assert 0 < found["kl_divergence"] < 1e-3 and found["top1_agreement"] > 0.8
    described = command("inspect q.gguf --json")
    assert (described["architecture"], described["types"]) == ("llama", {"Q8_0": 8, "F32": 3})
    assert "blk.0.attn_q.weight" in command("inspect q.gguf")
    assert "nn.attention" in command("inspect q.gguf --stage import")
    assert "tokens/s" in command("bench q.gguf --seconds 0.01 --per-layer")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate missing.gguf a", "cannot read missing.gguf"),
        ("generate text.txt a", "not GGUF"),
        ("generate tiny.gguf xxxx --raw --context 3", "context is full"),
        ("generate tiny.gguf a --top-p 3", "top_p is 3.0"),
        ("run tiny.gguf text.txt", "a language model"),
        ("quantize tiny.gguf -o q.onnx", "does not end in .gguf"),
        ("quantize tiny.gguf --precision int16 -o q.gguf", "--precision is not for language"),
        ("quantize tiny.gguf --data tiny.gguf -o q.gguf", "not UTF-8"),
        ("quantize a.onnx --format q4_0 -o q.gguf", "--format is only for language"),
    ],
)
def test_refusals(command, line, message):
    assert message in command(line, code=1)

"""Two language models' perplexity, KL divergence and agreement on a text."""

import argparse
from collections.abc import Sequence

import attrs

from qnn import files, llm
from qnn.cli import output
from qnn.errors import InputError
from qnn.llm.quantization.comparison import WINDOW


def run(args: argparse.Namespace) -> None:
    found = measure(args.model, args.other, read_text(args.data), args.limit, args.context)
    output.show_json(attrs.asdict(found)) if args.json else show(found)


def read_text(paths: Sequence[str]) -> str:
    texts = []
    for path in paths:
        try:
            texts.append(files.read_file(path).decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text, at byte {error.start}") from None
    return "\n".join(texts)


def measure(
    first: str, second: str, text: str, limit: int | None = None, context: int | None = None
) -> llm.Comparison:
    one, other = (llm.load(each, context=context or WINDOW) for each in (first, second))
    return llm.compare(one, other, text, max_tokens=limit, progress=True)


def show(found: llm.Comparison) -> None:
    rows = [
        ("", "perplexity", "{:.3f} for the first, {:.3f} for the second".format(*found.perplexity)),
        ("", "KL divergence", f"{found.kl_divergence:.5f}"),
        ("", "top-1 agreement", f"{found.top1_agreement:.1%}"),
    ]
    output.show(f"On {found.tokens} tokens:\n{output.table(None, rows)}")

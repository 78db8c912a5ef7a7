"""Answer a prompt with a language model, or chat with it if there is no prompt."""

import argparse
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import qnn
from qnn.cli import arguments, language, output

if TYPE_CHECKING:
    from qnn.llm import Generation

_SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a GGUF file, or a Hugging Face folder or repository")
    add("prompt", nargs="?", metavar="PROMPT", help="without one, each line of input is a message")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add("--system", metavar="TEXT", help="a system message")
    language.add_context(parser)
    arguments.add_target(parser)
    arguments.add_threads(parser)
    add = parser.add_argument_group("sampling").add_argument
    add("-n", "--max-tokens", type=arguments.positive, metavar="N", help="the longest answer")
    add("--temperature", type=float, metavar="T", help="0 takes the likeliest token (default: 0.7)")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the fewest that add up to P")
    add("--min-p", type=float, metavar="P", help="leave out those under P times the likeliest")
    add("--seed", type=int, metavar="N", help="makes the answer repeatable")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")


def run(args: argparse.Namespace) -> None:
    if args.raw and args.system is not None:
        args.parser.error("--system is part of a chat, and --raw continues a text")
    if args.json and args.prompt is None:
        args.parser.error("--json needs a PROMPT")
    model = qnn.llm.load(args.model, args.target, args.threads, args.context)
    if not (args.raw or model.chat_template):
        warnings.warn("the model has no chat template, so it continues the text", stacklevel=1)
    options = {name: value for name in _SAMPLING if (value := getattr(args, name)) is not None}
    session = model.session()
    messages = [] if args.system is None else [{"role": "system", "content": args.system}]
    for text in _lines() if args.prompt is None else [args.prompt]:
        messages.append({"role": "user", "content": text})
        prompt = messages if model.chat_template and not args.raw else text
        answer = model.generate(prompt, session=session, **options)
        said = "".join(answer) if args.json else _stream(answer)
        messages.append({"role": "assistant", "content": said})
        report = _report(answer)
        if args.json:
            output.show_json({"text": said} | report)
        else:
            print(_speeds(report), file=sys.stderr)


def _lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def _stream(answer: "Generation") -> str:
    pieces = []
    try:
        for piece in answer:
            pieces.append(piece)
            output.show(piece, end="")
            sys.stdout.flush()
    finally:
        print(flush=True)
    return "".join(pieces)


def _report(answer: "Generation") -> dict[str, Any]:
    later = len(answer.tokens) - 1
    return {
        "reason": answer.reason,
        "prompt_tokens": answer.prompt_tokens,
        "prompt_tokens_per_second": answer.prompt_tokens / answer.prompt_seconds,
        "tokens": len(answer.tokens),
        "tokens_per_second": later / answer.seconds if later else 1 / answer.prompt_seconds,
    }


def _speeds(report: dict[str, Any]) -> str:
    return (
        "[read {prompt_tokens} tokens at {prompt_tokens_per_second:.1f} tokens/s; "
        "wrote {tokens} at {tokens_per_second:.1f} tokens/s]"
    ).format_map(report)

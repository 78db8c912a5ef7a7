"""Writes a language model as a quantized GGUF file."""

import argparse

import attrs

from qnn import files, llm
from qnn.cli import output
from qnn.cli.language import compare
from qnn.errors import InputError


def run(args: argparse.Namespace) -> None:
    path = files.as_path(args.output)
    if path.suffix.lower() != ".gguf":
        raise InputError(f"a language model is saved as GGUF, and {path} does not end in .gguf")
    text, trial = (compare.read_text(each) if each else None for each in (args.data, args.eval))
    name = args.format or "q4_0"
    kinds = llm.quantize(args.model, path, name, text, progress=True)
    found = None if trial is None else compare.measure(args.model, args.output, trial)
    size = path.stat().st_size
    if args.json:
        report = {"saved": args.output, "format": name, "bytes": size, "types": kinds}
        output.show_json(report | (attrs.asdict(found) if found else {}))
        return
    output.show(f"Saved {args.output}: {output.size_text(size)}; {output.counts_text(kinds)}.")
    if text is None and name != "q8_0":
        output.show("Weights were rounded to the nearest. --data TEXT gives a closer model.")
    if found:
        compare.show(found)

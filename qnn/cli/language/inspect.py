"""A language model's sizes and tensors, or the compiler's work on it."""

import argparse
import collections
import math
from typing import Any

import attrs

from qnn.cli import output, stages
from qnn.errors import UnsupportedError
from qnn.ir import Graph
from qnn.llm.model import DecoderSource
from qnn.llm.sources import naming, read_checkpoint
from qnn.transform.specialization import pin_shapes


def run(args: argparse.Namespace) -> None:
    if args.stage is not None:
        text = stages.text_of(args.stage, lambda: step_graph(args), args.target)
        report: dict[str, Any] = {"model": args.model, "stage": args.stage, "text": text}
        output.show_json(report) if args.json else output.show(text)
        return
    try:
        source = _source(args)
        with naming(args.model):
            source.tokenizer()
    except UnsupportedError as error:
        report = {"model": args.model, "supported": False, "reason": str(error)}
        output.show_json(report) if args.json else output.show(f"Supported: no. {error}")
        return
    sizes, metadata = attrs.asdict(source.architecture), source.checkpoint.metadata
    tensors = source.checkpoint.tensors
    facts = {
        "architecture": sizes.pop("name"),
        **sizes,
        "tokenizer": metadata.get("tokenizer.ggml.model", str, "none"),
        "chat_template": "tokenizer.chat_template" in metadata,
        "parameters": sum(math.prod(each.shape) for each in tensors.values()),
    }
    kinds = dict(collections.Counter(each.kind for each in tensors.values()).most_common())
    size = sum(each.nbytes for each in tensors.values())
    if args.json:
        listed = [{"name": k, "type": v.kind, "shape": v.shape} for k, v in tensors.items()]
        found = {"types": kinds, "constant_bytes": size, "tensors": listed}
        output.show_json({"model": args.model, "supported": True, "reason": None} | facts | found)
        return
    rows = [(k, v.kind, list(v.shape), output.size_text(v.nbytes)) for k, v in tensors.items()]
    output.show(output.table(["tensor", "type", "shape", "size"], rows) + "\n")
    shown = [(k.replace("_", " "), f"{v:g}" if type(v) is float else v) for k, v in facts.items()]
    output.show(output.table(None, shown) + "\n")
    output.show(f"Tensors: {output.counts_text(kinds)}; {output.size_text(size)}")
    output.show("Supported: yes")


def step_graph(args: argparse.Namespace) -> Graph:
    """The graph that generates one token."""
    return pin_shapes(_source(args).parse(), {"tokens": (1,), "wanted": (1,)})


def _source(args: argparse.Namespace) -> DecoderSource:
    checkpoint = read_checkpoint(args.model)
    with naming(args.model):
        return DecoderSource.of(checkpoint, args.context)

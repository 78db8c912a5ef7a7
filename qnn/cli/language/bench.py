"""A language model's tokens a second, start-up time and memory."""

import argparse
import time
from typing import Any

import numpy as np

from qnn import llm
from qnn.cli import output
from qnn.cli.commands import bench
from qnn.cli.language.inspect import step_graph
from qnn.cli.timing import call_times, peak_memory

_PROMPT = 128


def run(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    model = llm.load(args.model, args.target, args.threads, args.context)
    session = model.session()
    prompt = np.random.default_rng(0).integers(model.vocabulary, size=min(_PROMPT, model.context))
    session.feed(prompt[:1])
    started = time.perf_counter()

    def tokens_per_second(kept: int, count: int) -> float:
        def call() -> None:
            session.rewind(kept)
            session.feed(prompt[:count])

        return count * 1e3 / float(np.median(call_times(call, args.seconds)))

    depth = len(prompt) - 1
    report: dict[str, Any] = {
        "model": args.model,
        "target": model.target,
        "threads": model.threads,
        "context": model.context,
        "prompt_tokens": len(prompt),
        "prompt_tokens_per_second": tokens_per_second(0, len(prompt)),
        "tokens_per_second": tokens_per_second(depth, 1),
        "start_ms": (started - start) * 1e3,
        "peak_process_bytes": peak_memory(),
    }
    if args.per_layer:
        inputs = [np.array(each, np.int32) for each in ([0], depth, [0])]
        report |= bench.per_layer(step_graph(args), inputs, args)
    if args.json:
        output.show_json(report)
        return
    rows = [
        *((key, report[key]) for key in ("model", "target", "threads", "context")),
        ("prompt", f"{report['prompt_tokens_per_second']:.1f} tokens/s, for {len(prompt)} tokens"),
        ("generation", f"{report['tokens_per_second']:.1f} tokens/s, after that prompt"),
        ("start", f"{report['start_ms']:.0f} ms to the first logits"),
    ]
    if peak := report["peak_process_bytes"]:
        rows.append(("memory", f"process peak {output.size_text(peak)}"))
    output.show(output.table(None, rows))
    if args.per_layer:
        bench.show_layers(report)

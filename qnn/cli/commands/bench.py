"""Measure a model's latency, compile time and memory, on random input."""

import argparse
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

import qnn
from qnn.api import inspection
from qnn.api.step_clock import random_input
from qnn.cli import arguments, output
from qnn.cli.timing import call_times, peak_memory
from qnn.dtypes import Array


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_target(parser)
    arguments.add_threads(parser)
    arguments.add_tune(parser)
    parser.add_argument(
        "--per-layer", action="store_true", help="show each kernel's time, algorithm and rate"
    )
    parser.add_argument(
        "--seconds",
        type=arguments.positive_number,
        default=1.0,
        metavar="S",
        help="how long to measure (default: 1)",
    )


def run(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    graph = arguments.with_usual_sizes(arguments.load_model(args))
    loaded = time.perf_counter()
    model = qnn.compile(graph, target=args.target, threads=args.threads, tune=args.tune)
    compiled = time.perf_counter()
    random = np.random.default_rng(0)
    inputs = [random_input(value, random) for value in graph.inputs]
    times = call_times(lambda: model(*inputs), args.seconds)
    report: dict[str, Any] = {
        "model": args.model,
        "inputs": [output.describe(value) for value in graph.inputs],
        "target": model.target,
        "threads": model.threads,
        "calls": len(times),
        "latency_ms": {
            "median": np.median(times),
            "min": times.min(),
            "p90": np.quantile(times, 0.9),
        },
        "load_ms": (loaded - start) * 1e3,
        "compile_ms": (compiled - loaded) * 1e3,
        "arena_bytes": model.arena_bytes,
        "constant_bytes": model.constant_bytes,
        "peak_process_bytes": peak_memory(),
    }
    if args.per_layer:
        report |= per_layer(graph, inputs, args)
    if args.json:
        output.show_json(report)
        return
    _show_summary(report)
    if args.per_layer:
        show_layers(report)


def per_layer(
    graph: qnn.Graph, inputs: Sequence[Array], args: argparse.Namespace
) -> dict[str, Any]:
    options = {"target": args.target, "threads": args.threads, "tune": args.tune}
    steps = inspection.step_times(graph, inputs, seconds=args.seconds, **options)
    peaks = {dtype: _peak_rate(dtype, args) for dtype in ("int8", "float32")}
    quantized = any(value.dtype.itemsize <= 2 and value.rank > 1 for value in graph.values())
    total = sum(each.seconds for each in steps)
    layers = []
    for each in steps:
        rate = each.operations / each.seconds / 1e9 if each.seconds else 0.0
        dtype = "int8" if quantized and "float" not in each.step.algorithm else "float32"
        layers.append(
            {
                "name": each.step.name,
                "algorithm": each.step.algorithm,
                "ms": each.seconds * 1e3,
                "share_of_time": each.seconds / total if total else 0.0,
                "gops": rate,
                "share_of_peak": rate / peaks[dtype],
            }
        )
    return {"peak_gops": peaks, "layers": layers}


def _peak_rate(dtype: str, args: argparse.Namespace) -> float:
    """The GOP/s of the best call of a matrix product that stays in the cache."""
    rows, depth, columns = 768, 512, 128
    element = qnn.QType(dtype, 1.0) if dtype == "int8" else np.dtype(dtype)
    random = np.random.default_rng(0)
    x = qnn.input("x", (rows, depth), element)
    # Small weights allow the quickest instructions, which large ones would overflow.
    weights = qnn.const(random.integers(-3, 4, (depth, columns)), element)
    product = qnn.Builder().matmul(x, weights)
    model = qnn.compile(qnn.Graph([x], [product]), target=args.target, threads=args.threads)
    data = random_input(x, random)
    best = call_times(lambda: model(data), min(args.seconds, 0.3)).min()
    return 2 * rows * depth * columns / float(best) / 1e6


def _show_summary(report: dict[str, Any]) -> None:
    latency, size = report["latency_ms"], output.size_text
    shapes = [f"{each['name']} {each['dtype']}{each['shape']}" for each in report["inputs"]]
    memory = f"arena {size(report['arena_bytes'])}, weights {size(report['constant_bytes'])}"
    if report["peak_process_bytes"]:
        memory += f", process peak {size(report['peak_process_bytes'])}"
    rows = [
        ("model", report["model"]),
        ("inputs", ", ".join(shapes)),
        ("target", report["target"]),
        ("threads", report["threads"]),
        (
            "latency",
            f"{latency['median']:.4g} ms (median of {report['calls']} calls; "
            f"min {latency['min']:.4g}, p90 {latency['p90']:.4g})",
        ),
        ("compile", f"{report['compile_ms']:.0f} ms, after {report['load_ms']:.0f} ms to load"),
        ("memory", memory),
    ]
    output.show(output.table(None, rows))


def show_layers(report: dict[str, Any]) -> None:
    rows = [
        (
            output.shortened(each["name"]),
            each["algorithm"],
            f"{each['ms']:.4f}",
            f"{each['share_of_time']:.1%}",
            f"{each['gops']:.1f}",
            f"{each['share_of_peak']:.0%}",
        )
        for each in report["layers"]
    ]
    output.show("\n" + output.table(["layer", "algorithm", "ms", "time", "GOP/s", "of peak"], rows))
    peaks = " and ".join(f"{rate:.1f} for {dtype}" for dtype, rate in report["peak_gops"].items())
    output.show(f"\nThe peak GOP/s, measured just now on a matrix product, is {peaks}.")

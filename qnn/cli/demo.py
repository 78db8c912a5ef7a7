"""Compile and run an embedded digit classifier, offline."""

import argparse
import time

import numpy as np

import qnn
from qnn.cli import output
from qnn.cli.digits import CREDIT, load_digits
from qnn.cli.timing import call_times


def configure(parser: argparse.ArgumentParser) -> None:
    """The demo has no options of its own."""


def run(args: argparse.Namespace) -> None:
    digits = load_digits()
    start = time.perf_counter()
    model = qnn.compile(digits.graph, threads=1)
    logits = np.asarray(model(digits.test))
    compile_seconds = time.perf_counter() - start
    expected = np.asarray(qnn.interpret(digits.graph, digits.test))
    report = {
        "target": qnn.targets()[0],
        "images": len(logits),
        "accuracy": np.mean(logits.argmax(1) == digits.labels),
        "agreement": np.mean(logits.argmax(1) == expected.argmax(1)),
        "compile_seconds": compile_seconds,
        "milliseconds": np.median(call_times(lambda: model(digits.test), 0.3)),
    }
    if args.json:
        output.show_json(report)
        return
    output.show(f"A small convolutional network, on {len(logits)} {CREDIT}.\n")
    rows = [
        ("accuracy", f"{report['accuracy']:.1%}"),
        ("agreement with the interpreter", f"{report['agreement']:.1%}"),
        ("compiled", f"for {report['target']} in {compile_seconds:.2f} s"),
        ("all images, one thread", f"{report['milliseconds']:.3f} ms"),
    ]
    output.show(output.table(None, rows))

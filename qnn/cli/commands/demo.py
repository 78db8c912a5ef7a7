"""Profile, quantize and compile an embedded digit classifier, offline."""

import argparse
import functools
import time

import numpy as np

import qnn
from qnn.cli import output
from qnn.cli.digits import CREDIT, load_digits
from qnn.cli.timing import call_times

_ROUNDS, _BLOCK_SECONDS = 10, 0.02


def configure(parser: argparse.ArgumentParser) -> None:
    """The demo has no options of its own."""


def run(args: argparse.Namespace) -> None:
    digits = load_digits()
    profile = qnn.ptq.profile(digits.graph, [digits.calibration])
    quantized = qnn.ptq.quantize(digits.graph, profile)
    start = time.perf_counter()
    model = qnn.compile(quantized, threads=1)
    logits = np.asarray(model(digits.test))
    compile_seconds = time.perf_counter() - start
    original = qnn.compile(digits.graph, threads=1)
    answers, float_answers = logits.argmax(1), np.asarray(original(digits.test)).argmax(1)
    # The two take turns, since a machine's speed drifts.
    calls = [functools.partial(each, digits.test) for each in (original, model)]
    times = np.array(
        [[np.median(call_times(call, _BLOCK_SECONDS)) for call in calls] for _ in range(_ROUNDS)]
    )
    report = {
        "target": model.target,
        "calibration_images": profile.samples,
        "images": len(logits),
        "float_accuracy": np.mean(float_answers == digits.labels),
        "accuracy": np.mean(answers == digits.labels),
        "agreement": np.mean(answers == float_answers),
        "equals_interpreter": np.array_equal(logits, qnn.interpret(quantized, digits.test)),
        "compile_seconds": compile_seconds,
        "float_milliseconds": np.median(times[:, 0]),
        "milliseconds": np.median(times[:, 1]),
        "speedup": np.median(times[:, 0] / times[:, 1]),
    }
    if args.json:
        output.show_json(report)
        return
    output.show(f"A small convolutional network, on {CREDIT}.\n")
    steps = [
        ("profile", f"{len(profile.tensors)} tensors over {profile.samples} training images"),
        ("quantize", f"to int8, with {len(qnn.ptq.scaling_factors(quantized))} scaling factors"),
        ("compile", f"for {model.target} in {compile_seconds:.2f} s"),
    ]
    output.show(output.table(None, steps) + "\n")
    rows = [
        (name, f"{report[f'{prefix}accuracy']:.1%}", f"{report[f'{prefix}milliseconds']:.3f} ms")
        for name, prefix in (("float", "float_"), ("int8", ""))
    ]
    output.show(output.table([f"{len(logits)} test images", "accuracy", "one thread"], rows))
    output.show(
        f"\nSpeed-up {report['speedup']:.1f}x; {report['agreement']:.1%} of answers equal float's."
    )
    verb = "equals" if report["equals_interpreter"] else "DIFFERS FROM"
    output.show(f"The compiled int8 model {verb} the reference interpreter, bit for bit.")

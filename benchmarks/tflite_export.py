"""Quantize float models to TFLite files, and put each through TFLite's own tools.

    python -m benchmarks.tflite_export DATA_FOLDER MODEL... [--vela PROGRAM] [--checked N]

Accuracy is that of qnn's compiled graph. The first N evaluation samples also go through LiteRT's
reference kernels, against that graph, and through tflite-micro, against the file as qnn loads it
with `reference="tflite-micro"`. A model that has no samples gets normal numbers.
Vela (`pip install ethos-u-vela`) compiles the file for an Ethos-U55 with 128 multipliers.
"""

import argparse
import re
import subprocess
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np

import qnn
from benchmarks.accuracy import answers
from benchmarks.support.samples import TASKS
from qnn.cli.output import table
from tests.support.tflite import oracle
from tests.support.tflite.models import with_logits


def samples(path, graph, folder):
    shape = graph.inputs[0].shape
    if path.stem in TASKS:
        return TASKS[path.stem].load(folder, shape)
    noise = np.random.default_rng(0).normal(size=(2, 100, 1, *shape[1:])).astype(np.float32)
    return lambda: iter(noise[0]), lambda: iter(noise[1]), None


def differing(graph, data, inputs, reference):
    model = qnn.compile(graph, threads=1)
    theirs = oracle.run_calls(data, [[x] for x in inputs], reference)
    ours = [model.run({graph.inputs[0].name: x}).values() for x in inputs]
    pairs = [pair for call in zip(ours, theirs, strict=True) for pair in zip(*call, strict=False)]
    return f"{sum((a != b).sum() for a, b in pairs)} of {sum(a.size for a, _ in pairs):,}"


def left_to_the_cpu(program, path):
    options = ["--accelerator-config", "ethos-u55-128", "--output-dir", path.parent]
    report = subprocess.run([program, *options, path], capture_output=True, text=True, check=True)
    return re.search(r"CPU operators = (\d+)", report.stdout)[1]


def measure(path, args, folder):
    graph = qnn.load(path)
    calibration, evaluation, labels = samples(path, graph, args.data)
    profile = qnn.ptq.profile(graph, calibration())
    quantized = qnn.ptq.quantize(graph, profile, io="int8", arithmetic="tflite")
    qnn.save(quantized, saved := folder / f"{path.stem}.tflite")

    def integers():
        return map(quantized.inputs[0].qtype.from_real, evaluation())

    scores = ["-"] * 3
    if labels is not None:
        original, ours = answers(graph, evaluation), answers(quantized, integers)
        pairs = (original, labels), (ours, labels), (ours, original)
        scores = [f"{np.mean(a == b):.1%}" for a, b in pairs]
    data, inputs = saved.read_bytes(), list(islice(integers(), args.checked))
    probed = with_logits(data)
    return [
        *(path.stem, f"{len(data):,}", *scores),
        differing(quantized, data, inputs, "litert"),
        differing(qnn.load(probed, reference="tflite-micro"), probed, inputs, "tflite-micro"),
        left_to_the_cpu(args.vela, saved) if args.vela else "-",
    ]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--vela", metavar="PROGRAM")
    parser.add_argument("--checked", type=int, default=20, metavar="N")
    args = parser.parse_args(argv)
    header = ["model", "bytes", "float", "int8", "agree", "LiteRT", "micro", "not on the NPU"]
    with tempfile.TemporaryDirectory() as folder:
        print(table(header, [measure(path, args, Path(folder)) for path in args.models]))


if __name__ == "__main__":
    main()

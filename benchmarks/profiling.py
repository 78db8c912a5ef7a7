"""How profiling scales: its peak memory with the data, and its time with a convolution's groups.

    python -m benchmarks.profiling MODEL

Each figure comes from a new process with the cache off. Times are CPU seconds.
"""

import argparse
import os
import resource
import time

import numpy as np

import qnn
from benchmarks.support import method
from qnn.cli.arguments import with_usual_sizes
from qnn.cli.output import size_text, table
from qnn.op import nn

CHANNELS_PER_GROUP = 4


def random_batches(graph, count):
    random = np.random.default_rng(0)
    return (random.random(graph.inputs[0].shape, np.float32) for _ in range(count))


def peak_bytes(path, samples):
    graph = with_usual_sizes(qnn.load(path))
    qnn.ptq.profile(graph, random_batches(graph, samples))
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def grouped_seconds(groups, lowered):
    """Profile, quantize and compile one grouped convolution. Also count the result's nodes."""
    channels, random = groups * CHANNELS_PER_GROUP, np.random.default_rng(0)
    x = qnn.input("x", (1, 14, 14, channels), "float32")
    w = qnn.const(random.normal(size=(channels, 3, 3, CHANNELS_PER_GROUP)), "float32")
    bias = qnn.const(random.normal(size=channels), "float32")
    graph = qnn.Graph([x], [nn.Conv2d(padding=(1, 1, 1, 1), groups=groups)(x, w, bias)])
    start = time.process_time()
    profile = qnn.ptq.profile(graph, random_batches(graph, 8), [] if lowered else ["conv2d"])
    quantized = qnn.ptq.quantize(graph, profile, lower=["conv2d"] if lowered else [])
    qnn.compile(quantized)(*random_batches(graph, 1))
    return f"{time.process_time() - start:.2f} s", len(quantized.nodes)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a float model with one input")
    args = parser.parse_args(argv)
    os.environ["QNN_CACHE"] = "off"
    rows = [(n, size_text(method.in_new_process(peak_bytes, args.model, n))) for n in (100, 1000)]
    print(table(["samples", "peak memory"], rows) + "\n")
    rows = [
        [groups, groups * 9 * CHANNELS_PER_GROUP**2]
        + [
            cell
            for way in (False, True)
            for cell in method.in_new_process(grouped_seconds, groups, way)
        ]
        for groups in (32, 128, 1024)
    ]
    print(table(["groups", "weights", "whole", "nodes", "lowered", "nodes"], rows))


if __name__ == "__main__":
    main()

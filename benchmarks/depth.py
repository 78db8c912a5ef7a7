"""Show how compile time and memory grow with depth, with the cache off.

    python -m benchmarks.depth [LAYERS...]

Equal kernels are compiled once. So one network repeats a layer's shape, and in the other the
channel counts are random, and few layers are alike. Each is compiled as a graph, and from the ONNX
file that it is saved as.
"""

import argparse
import itertools
import multiprocessing
import os
import resource
import tempfile
from pathlib import Path

import numpy as np

import qnn
from benchmarks.support import method
from qnn.cli.arguments import positive
from qnn.cli.output import table


def network(layers, varied, rounding=qnn.Rounding.TFLITE_DOUBLE):
    """A chain of int8 convolutions, 3x3 and 1x1 by turns, each with its own weights and scales."""
    random = np.random.default_rng(0)
    y = x = qnn.input("x", (1, 14, 14, 32), qnn.QType("int8", 1 / 16))
    for index in range(layers):
        filters = int(random.integers(16, 64)) if varied else 32
        side = 1 if index % 2 else 3
        scales = np.float32(random.uniform(0.5, 1.5, filters) / 1000)
        w = random.integers(-127, 128, (filters, side, side, y.shape[-1]))
        bias = qnn.const(random.integers(-1000, 1000, filters), "int32")
        weights = qnn.const(w, qnn.QType("int8", scales, axis=0))
        total = qnn.op.conv2d(y, weights, bias, padding=[side // 2] * 4)
        out = qnn.QType("int8", np.float32(random.uniform(0.04, 0.06)), random.integers(-20, 20))
        y = qnn.op.requantize(total, out, rounding=rounding)
    return qnn.Graph([x], [y])


def save(layers, varied, path):
    qnn.save(network(layers, varied, qnn.Rounding.FLOAT32_EVEN), path)


def cost(layers, varied, path):
    """The milliseconds of a compile, and the KiB by which it raises the process's peak (Linux)."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    _, ms = method.timed(qnn.compile, path or network(layers, varied))
    return ms, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


def warm_up():
    qnn.compile(network(2, varied=False))  # LLVM's start-up is no part of the growth


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=positive, default=[200, 2000])
    args = parser.parse_args(argv)
    os.environ["QNN_CACHE"] = "off"
    rows = []
    cases = itertools.product(("graph", "ONNX"), ("repeated", "varied"), args.layers)
    with tempfile.TemporaryDirectory() as folder:
        for source, shapes, layers in cases:
            varied, path = shapes == "varied", Path(folder, "m.onnx") if source == "ONNX" else None
            if path:
                method.in_new_process(save, layers, varied, path)
            with multiprocessing.Pool(1, warm_up) as process:
                ms, kib = process.apply(cost, (layers, varied, path))
            times = f"{ms / 1e3:.2f}", f"{ms / layers:.1f}"
            rows.append([source, shapes, layers, *times, kib // layers])
    print(table(["source", "shapes", "layers", "seconds", "ms a layer", "KiB a layer"], rows))


if __name__ == "__main__":
    main()

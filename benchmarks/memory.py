"""Compare the arena with the live tensors, and a process's peak with ONNX Runtime's.

    python -m benchmarks.memory MODEL... [--peak]

The live set is the most bytes of activations, inputs and outputs included, that exist at once when
the imported graph runs layer by layer. An accumulator and a reshaped copy count for nothing. The
arena is for one thread, scratch included. "Packing" compares it, scratch apart, with the live set
of the buffers that the kernels use, borders and 16-bit copies included.
--peak (Linux) runs each .onnx file in new processes: qnn from a warm cache, and ONNX Runtime.
"""

import argparse
import collections
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import qnn
from benchmarks.support import engines
from qnn.cli.output import size_text, table
from qnn.codegen.generate import plan
from qnn.codegen.target import host

PROGRAM = """
import re, sys, numpy
path, feeds = sys.argv[1], dict(numpy.load(sys.argv[2]))
{}
for _ in range(5):
    run(feeds)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
QNN = "import qnn; run = qnn.compile(path, threads=1).run"
ONNXRUNTIME = """
import functools, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
run = functools.partial(onnxruntime.InferenceSession(path, options).run, None)
"""


def needs_no_memory(node):
    result = node.outputs[0]
    is_accumulator = result.qtype is not None and result.dtype == np.int32
    return is_accumulator or node.op.name in ("prim.reshape", "prim.identity")


def live_bytes(graph):
    """The largest sum of the sizes of tensors that are live at one step."""
    holders = {value: [value] for value in graph.inputs}
    first, last = dict.fromkeys(graph.inputs, 0), {}
    for step, node in enumerate(graph.nodes):
        read = [held for value in node.inputs for held in holders.get(value, [])]
        last |= dict.fromkeys(read, step)
        if needs_no_memory(node):
            holders[node.outputs[0]] = read
        elif read:
            holders |= {value: [value] for value in node.outputs}
            first |= dict.fromkeys(node.outputs, step)
    end = len(graph.nodes)
    last |= {held: end for value in graph.results for held in holders.get(value, [])}
    live = np.zeros(end + 1, np.int64)
    for value, start in first.items():
        live[start : last.get(value, start) + 1] += math.prod(value.shape) * value.dtype.itemsize
    return int(live.max())


def packing(graph):
    planned = plan(graph, host.resolve("native"))
    live = collections.Counter()
    for buffer, moments in planned.lifetimes.items():
        live.update(dict.fromkeys(moments, buffer.size))
    return planned.tensor_bytes / max(live.values())


def peak_bytes(engine, job, folder):
    feeds = Path(folder, "feeds.npz")
    np.savez(feeds, **job.feeds)
    command = [sys.executable, "-c", PROGRAM.format(engine), job.path, feeds]
    environment = os.environ | {"QNN_CACHE": "on", "QNN_CACHE_DIR": folder}
    return 1024 * int(subprocess.check_output(command, env=environment))


def peaks(job):
    with tempfile.TemporaryDirectory() as folder:
        first, cached, theirs = (peak_bytes(each, job, folder) for each in (QNN, QNN, ONNXRUNTIME))
    return [job.path.stem, *map(size_text, (first, cached, theirs)), f"{cached / theirs:.2f}"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--peak", action="store_true")
    args = parser.parse_args(argv)
    jobs, rows = [engines.make_job(path) for path in args.models], []
    for job in jobs:
        graph = qnn.load(job.path, shapes=job.shapes)
        arena, live = qnn.compile(graph, threads=1).arena_bytes, live_bytes(graph)
        ratios = (f"{ratio:.2f}" for ratio in (arena / live, packing(graph)))
        rows.append([job.path.stem, size_text(arena), size_text(live), *ratios])
    print(table(["model", "arena", "live tensors", "ratio", "packing"], rows))
    if args.peak:
        header = ["model", "qnn, compiling", "qnn, cached", "ONNX Runtime", "ratio"]
        print("\n" + table(header, [peaks(job) for job in jobs if not job.is_tflite]))


if __name__ == "__main__":
    main()

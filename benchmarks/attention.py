"""Time one layer of attention, as PyTorch spells it out, beside ONNX Runtime.

    python -m benchmarks.attention [--tokens N...] [--threads N]

It has 12 heads of 64, a padding mask and an open length. Peak memory (Linux) is that of a new
process on one thread, with qnn's cache warm.
"""

import argparse
import functools
import tempfile
import types
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import qnn
from benchmarks import memory
from benchmarks.support import method
from qnn.cli.arguments import positive
from qnn.cli.output import table

MODEL = """
<ir_version: 9, opset_import: ["": 18]>
attention (float[1, 12, n, 64] q, float[1, 12, n, 64] k, float[1, 12, n, 64] v,
           float[1, 1, 1, n] mask) => (float[1, 12, n, 64] y)
<float scale = {0.125}>
{
    turned = Transpose<perm = [0, 1, 3, 2]>(k)
    product = MatMul(q, turned)
    scaled = Mul(product, scale)
    masked = Add(scaled, mask)
    weights = Softmax<axis = -1>(masked)
    y = MatMul(weights, v)
}
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=positive, nargs="+", default=[128, 512, 4096])
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--rounds", type=positive, default=5)
    args, rng, rows = parser.parse_args(), np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "attention.onnx")
        onnx.save(onnx.parser.parse_model(MODEL), path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = args.threads
        runs = {
            "qnn": qnn.compile(path, threads=args.threads).run,
            "ort": functools.partial(onnxruntime.InferenceSession(path, options).run, None),
        }
        for tokens in args.tokens:
            feeds = {name: rng.standard_normal((1, 12, tokens, 64), np.float32) for name in "qkv"}
            feeds["mask"] = np.zeros((1, 1, 1, tokens), np.float32)
            calls = {name: functools.partial(run, feeds) for name, run in runs.items()}
            times = method.alternate(calls, args.rounds, args.threads)
            peaks = memory.peaks(types.SimpleNamespace(path=path, feeds=feeds))[2:4]
            medians = [f"{np.median(each):.1f}" for each in times.values()]
            ratio = f"{method.ratio(times, 'ort', 'qnn'):.2f}"
            rows.append([str(tokens), *medians, ratio, *peaks])
    print(table(["tokens", "qnn ms", "ORT ms", "ratio", "qnn peak", "ORT peak"], rows))


if __name__ == "__main__":
    main()

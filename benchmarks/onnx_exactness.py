"""Compares qnn with ONNX Runtime on whole models, in both directions.

python -m benchmarks.onnx_exactness import MODEL.onnx...   run quantized files in both
python -m benchmarks.onnx_exactness export MODEL...        quantize, save, and run in both
"""

import argparse
import itertools
import tempfile
import warnings
from pathlib import Path

import numpy as np

import qnn
from benchmarks.support.inputs import END, START, tokens_of
from tests.support.onnx.export import FORMS, SCHEMAS
from tests.support.onnx.quantized import session


class Inputs:
    """Normal floats; for a text model, passages of the text under a full mask."""

    def __init__(self, tokens):
        self.rng, self.tokens = np.random.default_rng(0), tokens

    def _passage(self, length):
        at = self.rng.integers(len(self.tokens) - length)
        return [START, *self.tokens[at : at + length - 2], END]

    def feed(self, graph, batch, length):
        feed = {}
        for x in graph.inputs:
            sizes = zip(x.shape, [batch, *[length] * x.rank], strict=False)
            shape = [size if isinstance(size, int) else chosen for size, chosen in sizes]
            if x.dtype.kind == "f":
                feed[x.name] = self.rng.standard_normal(shape, np.float32)
            elif x.name == "input_ids":
                feed[x.name] = np.array([self._passage(length) for _ in range(batch)], x.dtype)
            else:
                feed[x.name] = np.full(shape, "mask" in x.name, x.dtype)
        return feed


def difference(ours, theirs):
    """How many values differ, and the least cosine in the batch, over the mean of any tokens."""
    pairs = list(zip(ours.values(), theirs, strict=False))
    differing, total = sum(int((a != b).sum()) for a, b in pairs), sum(a.size for a, _ in pairs)
    left, right = (x.reshape(len(x), -1, x.shape[-1]).mean(1, float) for x in pairs[0])
    norms = np.linalg.norm(left, axis=1) * np.linalg.norm(right, axis=1)
    return f"{differing} of {total} differ, cosine {((left * right).sum(1) / norms).min():.6f}"


def compare_import(path, inputs):
    graph, theirs = qnn.load(path), session(path)
    ours, is_text = qnn.compile(graph, threads=1), len(graph.inputs) > 1
    for batch, length in [(4, 8), (4, 32), (4, 128), (1, 256)] if is_text else [(1, 1), (3, 1)]:
        feed = inputs.feed(graph, batch, length)
        shape = next(iter(feed.values())).shape
        print(path.name, shape, difference(ours.run(feed), theirs.run(None, feed)), flush=True)


def compare_export(path, inputs, schemas, precisions):
    graph = qnn.load(path)
    profile = qnn.ptq.profile(graph, [inputs.feed(graph, 2, 24)], progress=False)
    feed = inputs.feed(graph, 3, 16)
    for precision, schema in itertools.product(precisions, schemas):
        quantized = qnn.ptq.quantize(graph, profile, schema=schema, precision=precision)
        ours = qnn.compile(quantized, threads=1).run(feed)
        for form in FORMS:
            with tempfile.TemporaryDirectory() as folder:
                qnn.save(quantized, saved := Path(folder, "model.onnx"), form=form)
                theirs = session(saved).run(None, feed)
            print(path.name, precision, schema, form, difference(ours, theirs), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("direction", choices=["import", "export"])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--schemas", nargs="+", default=SCHEMAS)
    parser.add_argument("--precisions", nargs="+", default=["int8", "int16"])
    parser.add_argument("--text", nargs=2, type=Path, metavar=("TOKENIZER.json", "TEXT"))
    args = parser.parse_args()
    inputs = Inputs(tokens_of(*args.text) if args.text else range(1000, 20000))
    warnings.filterwarnings("ignore", "ONNX has no state")
    for path in args.models:
        if args.direction == "import":
            compare_import(path, inputs)
        else:
            compare_export(path, inputs, args.schemas, args.precisions)


if __name__ == "__main__":
    main()

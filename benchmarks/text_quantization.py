"""Quantize a sentence encoder statically, without and with a bound on the error.

    python -m benchmarks.text_quantization MODEL.onnx TOKENIZER.json [--max-error E...]

The sentences are those of Python's built-in help topics. Needs `tokenizers` 1.0.
"""

import argparse
import collections
import random
import re
import tempfile
import time
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

import qnn
from benchmarks.accuracy import onnxruntime_runs
from qnn.cli.output import counts_text, table

LENGTH, BATCH = 32, 8
CALIBRATION, EVALUATION = 64, 200


def batches(tokenizer_path):
    """Calibration batches and evaluation batches, of different sentences, padded."""
    prose = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,'-]{30,160}\.", prose)))
    random.Random(0).shuffle(sentences)
    tokenizer = Tokenizer.from_file(str(tokenizer_path)).compile()
    ids = np.zeros((CALIBRATION + EVALUATION, LENGTH), np.int64)
    for row, sentence in zip(ids, sentences[: len(ids)], strict=True):
        tokens = [token for token in tokenizer.encode(sentence).ids if token][:LENGTH]
        row[: len(tokens)] = tokens
    feeds = [
        {"input_ids": part, "attention_mask": np.sign(part), "token_type_ids": 0 * part}
        for part in np.split(ids, len(ids) // BATCH)
    ]
    return feeds[: CALIBRATION // BATCH], feeds[CALIBRATION // BATCH :]


def cosines(run, run_float, feeds):
    """The mean cosine to float of each token's vector, and of each sentence's mean vector."""
    mask = np.concatenate([feed["attention_mask"] for feed in feeds]) > 0
    a, b = (np.concatenate(list(map(each, feeds))) * mask[..., None] for each in (run, run_float))

    def mean_cosine(a, b):
        return np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))

    return mean_cosine(a[mask], b[mask]), mean_cosine(a.sum(1), b.sum(1))


def runner(graph):
    model = qnn.compile(graph, threads=1)
    return lambda feed: model.run(feed)[graph.outputs[0].name]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tokenizer")
    parser.add_argument("--max-error", nargs="*", type=float, default=[0.1])
    parser.add_argument("--fallback", default="float")
    parser.add_argument("--onnxruntime", action="store_true", help="also quantize its matmuls")
    args = parser.parse_args(argv)
    graph = qnn.load(args.model)
    calibration, evaluation = batches(args.tokenizer)
    profile, original, rows = qnn.ptq.profile(graph, calibration), runner(graph), []
    for bound in (None, *args.max_error):
        bounded = {"max_error": bound, "batches": calibration, "fallback": args.fallback}
        options = bounded if bound else {}
        start = time.process_time()
        quantized = qnn.ptq.quantize(graph, profile, **options)
        seconds = time.process_time() - start
        products = collections.Counter(
            node.inputs[1].dtype.name
            for node in quantized.nodes
            if node.op.name.endswith(("dense", "matmul"))
        )
        found = [f"{each:.4f}" for each in cosines(runner(quantized), original, evaluation)]
        rows.append([bound or "-", counts_text(products), *found, f"{seconds:.0f}"])
    with tempfile.TemporaryDirectory() as folder:
        only = {"op_types_to_quantize": ["MatMul"]}
        runs = onnxruntime_runs(args.model, lambda: calibration, folder, **only)
        for how, run in runs if args.onnxruntime else []:
            found = [f"{each:.4f}" for each in cosines(run, original, evaluation)]
            rows.append(["-", f"ONNX Runtime, {how}", *found, "-"])
    print(table(["max_error", "matmuls", "token cosine", "sentence cosine", "CPU s"], rows))


if __name__ == "__main__":
    main()

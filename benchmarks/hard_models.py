"""Quantize the models that 8 bits tend to ruin, with default options, beside other quantizers.

    python -m benchmarks.hard_models DATA_FOLDER MODEL.onnx... [--batches] [--onnxruntime] [--nncf]

A model is told by its file's name: ppocr_rec, dinov2, vit, reranker or whisper_encoder. Each peer
gets its best figure: ONNX Runtime over its calibrations, but only min-max for a transformer.
Whisper's clips are spoken by espeak-ng.
"""

import argparse
import io
import itertools
import os
import re
import subprocess
import tempfile
import wave
from collections.abc import Callable
from pathlib import Path

import attrs
import numpy as np
from PIL import Image, ImageDraw, ImageFont

import qnn
from benchmarks.accuracy import onnxruntime_runs
from benchmarks.support.samples import MEAN, STD, pixels
from qnn.cli.output import table
from qnn.ir.graph import all_nodes

PASSAGES = {
    "What is the capital of France?": "Paris is the capital and largest city of France.",
    "How many legs does a spider have?": "Spiders have eight legs, unlike insects with six.",
    "Who wrote Hamlet?": "Hamlet is a tragedy written by William Shakespeare around 1600.",
    "At what temperature does water boil?": "At sea level, water boils at 100 degrees Celsius.",
    "What do bees make?": "Bees make honey from the nectar of flowers, and wax for their combs.",
    "Which planet is the largest?": "Jupiter is the largest planet of the solar system.",
    "What causes tides?": "Tides are caused by the gravitational pull of the moon and the sun.",
    "How long is a marathon?": "A marathon is a race of 42.195 kilometres, or 26.2 miles.",
}


def sentences(folder, name):
    text = " ".join(Path(folder, name).read_text().split())
    return re.findall(r"(?<=\. )[A-Z][A-Za-z ,'-]{30,160}\.", text)


def rendered_lines(folder):
    def line(text, index):
        font = ImageFont.load_default(24 + index % 8)
        while font.getlength(text) > 305:
            text = text[:-1]
        image = Image.new("RGB", (320, 48), (255 - index * 7 % 50,) * 3)
        ImageDraw.Draw(image).text((6, 24), text, (index * 11 % 70,) * 3, font, anchor="lm")
        return {"x": np.float32(image).transpose(2, 0, 1)[None] / 127.5 - 1}

    def lines(name, count):
        words = Path(folder, name).read_text().split()
        return [line(" ".join(words[100 + 9 * at :][:8]), at) for at in range(count)]

    return lines("calibration.txt", 64), lines("alice.txt", 100)


def photos(normalize):
    def load(folder):
        calibration, evaluation, _ = pixels(folder, "imagenet_sample")
        return [
            [{"x": normalize(np.float32(image) / 255).transpose(2, 0, 1)[None]} for image in part]
            for part in (calibration[::5], evaluation[::45])
        ]

    return load


def pairs(folder):
    """Calibration sees only unrelated pairs, and evaluation also those that match."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    path = hf_hub_download("cross-encoder/ms-marco-MiniLM-L6-v2", "tokenizer.json")
    tokenizer = Tokenizer.from_file(path).compile()

    def feed(*texts):
        first, second = ([token for token in tokenizer.encode(text).ids if token] for text in texts)
        ids, types = np.zeros((2, 1, 64), np.int64)
        ids[0, : len(first + second) - 1] = first + second[1:]
        types[0, len(first) : len(first + second) - 1] = 1
        return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": types}

    prose = sentences(folder, "calibration.txt")
    unrelated = [feed(prose[at][:60], prose[-1 - 3 * at % len(prose)]) for at in range(64)]
    return unrelated, [feed(query, text) for query in PASSAGES for text in PASSAGES.values()]


def spoken(folder):
    def spectrogram(text):
        sound = subprocess.run(["espeak-ng", "--stdout", text], capture_output=True, check=True)
        with wave.open(io.BytesIO(sound.stdout)) as file:
            rate, samples = file.getframerate(), np.frombuffer(file.readframes(2**21), np.int16)
        audio = np.interp(
            np.arange(480_240) * rate / 16000, np.arange(len(samples)), samples, right=0
        )
        frames = np.lib.stride_tricks.sliding_window_view(audio / 2**15, 400)[::160]
        power = np.abs(np.fft.rfft(frames * np.hanning(401)[:-1])) ** 2
        mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), 82)
        hertz = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
        corners = np.lib.stride_tricks.sliding_window_view(hertz, 3)
        filters = [np.interp(np.arange(201) * 40, f, [0, 2 / (f[2] - f[0]), 0]) for f in corners]
        levels = np.log10(np.maximum(filters @ power.T, 1e-10))
        return {"mel": np.float32(np.maximum(levels, levels.max() - 8) / 4 + 1)[None]}

    texts = sentences(folder, "calibration.txt")
    clips = [spectrogram(" ".join(texts[3 * at : 3 * at + 1 + at % 3])) for at in range(14)]
    return clips[:10], clips[10:]


def same_text(ours, original):
    def read(scores):
        best = scores[0].argmax(1)
        kept = best[np.diff(best, prepend=-1) != 0]
        return kept[(kept != 0) & (kept != scores.shape[-1] - 1)].tolist()

    return sum(read(a) == read(b) for a, b in zip(ours, original, strict=True))


def cosine(ours, original):
    a, b = (np.reshape(each, (len(each), -1)) for each in (ours, original))
    return np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))


def worst_gap(ours, original):
    return np.abs(np.subtract(ours, original)).max()


@attrs.frozen
class Task:
    load: Callable
    score: Callable
    best: Callable = max
    is_transformer: bool = True


TASKS = {
    "ppocr_rec": Task(rendered_lines, same_text, is_transformer=False),
    "dinov2": Task(photos(lambda x: (x - MEAN) / STD), cosine),
    "vit": Task(photos(lambda x: 2 * x - 1), cosine),
    "reranker": Task(pairs, worst_gap, min),
    "whisper_encoder": Task(spoken, cosine),
}


def answers(graph, feeds):
    model = qnn.compile(graph, threads=1)
    return [model.run(feed)[graph.outputs[0].name] for feed in feeds]


def layers_in_int8(graph):
    """Of the layers with weights."""
    products = ("conv2d", "conv2d_transpose", "dense", "matmul")
    layers = [node for node in all_nodes(graph) if node.op.name.endswith(products)]
    types = [node.inputs[1].dtype for node in layers if node.inputs[1].data is not None]
    return f"{types.count(np.dtype('int8'))} of {len(types)}"


def nncf_runs(path, task, calibration, folder):
    """NNCF's result runs in ONNX Runtime without fusion, so that no sum saturates."""
    os.environ["NNCF_CI"] = "1"  # which turns its telemetry off
    import nncf
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = onnx.load(path)
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    kind = nncf.ModelType.TRANSFORMER if task.is_transformer else None
    result = nncf.quantize(
        model, nncf.Dataset(calibration), model_type=kind, preset=nncf.QuantizationPreset.MIXED
    )
    session = onnxruntime.InferenceSession(result.SerializeToString(), options)
    yield "mixed", lambda feed: session.run(None, feed)[0]


def measure(path, args):
    task = TASKS[path.stem.removesuffix("_float")]
    calibration, evaluation = task.load(args.data)
    graph = qnn.load(path, shapes={name: x.shape for name, x in calibration[0].items()})
    original, profile = answers(graph, evaluation), qnn.ptq.profile(graph, calibration)
    row = [path.stem]
    for batches in (None, calibration)[: 1 + args.batches]:
        quantized = qnn.ptq.quantize(graph, profile, batches=batches)
        row += [f"{task.score(answers(quantized, evaluation), original):.4g}"]
    if args.dynamic:
        ours = answers(qnn.ptq.quantize_dynamic(graph), evaluation)
        row += [f"{task.score(ours, original):.4g}"]
    with tempfile.TemporaryDirectory() as folder:
        only = {"op_types_to_quantize": ["MatMul", "Gemm", "Conv"]}
        peers = {
            # Its calibrations by histogram hold every tensor of every sample in memory.
            "onnxruntime": itertools.islice(
                onnxruntime_runs(path, lambda: calibration, folder, **only),
                1 if task.is_transformer else None,
            ),
            "nncf": nncf_runs(path, task, calibration, folder),
        }
        for runs in (runs for name, runs in peers.items() if getattr(args, name)):
            scores = [task.score(list(map(run, evaluation)), original) for _, run in runs]
            row.append(f"{task.best(scores):.4g}")
    return [*row, layers_in_int8(quantized), task.score.__name__]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    extras = ("batches", "dynamic", "onnxruntime", "nncf")
    for name in extras:
        parser.add_argument(f"--{name}", action="store_true")
    args = parser.parse_args(argv)
    header = ["model", "qnn", *(name for name in extras if getattr(args, name)), "int8", "figure"]
    print(table(header, [measure(path, args) for path in args.models]))


if __name__ == "__main__":
    main()

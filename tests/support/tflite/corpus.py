"""Compares real TFLite files, compiled, with their oracle.

For a longer run than the tests make, on a folder that holds `models/` and `data/`:

    python -m tests.support.tflite.corpus FOLDER [CALLS] [litert | tflite-micro]
"""

import io
import sys
from pathlib import Path

import attrs
import numpy as np
from PIL import Image

import qnn
from tests.support.tflite import oracle
from tests.support.tflite.checks import random_calls
from tests.support.tflite.models import with_logits

STATEFUL_CALLS = 50
_IMAGENET_MEAN, _IMAGENET_DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@attrs.frozen
class Agreement:
    calls: int
    values: int
    differing: int
    #: The largest difference, as a share of the largest value of the same output.
    error: float


def _photos(folder, count, height, width):
    stored = np.load(folder / "imagenet_sample.npz")
    jpeg, offsets = stored["jpeg"], stored["offsets"]
    files = [io.BytesIO(jpeg[offsets[at] : offsets[at + 1]]) for at in range(count)]
    return np.stack([Image.open(file).convert("RGB").resize((width, height)) for file in files])


def _real_samples(folder, name, x, count):
    """Samples for the input x as real numbers, or as its very integers. None without data."""

    def stored(file):
        return np.load(folder / f"{file}.npz")["x"][:count]

    if "mlperf_kws" in name:
        return stored("kws") if x.qtype else (stored("kws") - 83.0) * 0.5847029
    if "mlperf_resnet" in name:
        return stored("cifar10") * 1.0
    if "mnist" in name:
        return stored("mnist") / 255
    if "vww" in name:
        return stored("vww") / 255
    if "tflm_person" in name:
        return (np.round(stored("vww") @ [0.299, 0.587, 0.114]) - 128).astype(np.int8)
    if "nchw" in name:
        photos = _photos(folder, count, *x.shape[2:]) / 255
        return ((photos - _IMAGENET_MEAN) / _IMAGENET_DEVIATION).transpose(0, 3, 1, 2)
    if x.rank == 4 and x.shape[3] == 3:
        photos = _photos(folder, count, *x.shape[1:3])
        return photos if x.dtype == np.uint8 else photos / 127.5 - 1
    return None


def calls_for(path, graph, count):
    """`count` random calls, and as many real ones if there is data for the model."""
    calls, x = random_calls(graph, STATEFUL_CALLS if graph.states else count), graph.inputs[0]
    samples = _real_samples(path.parents[1] / "data", path.stem, x, count)
    if samples is None:
        return calls
    if x.qtype is not None and samples.dtype.kind == "f":
        samples = x.qtype.from_real(samples)
    return [[sample.astype(x.dtype).reshape(x.shape)] for sample in samples] + calls


def compare(path, count, reference="litert"):
    """Run a file, with the input of each softmax as a further output."""
    # LiteRT refuses one file that tflite-micro takes, and has a mended copy of it.
    twin = path.with_stem(f"{path.stem}_repaired")
    graph = qnn.load(with_logits(path.read_bytes()), reference=reference)
    calls = calls_for(path, graph, count)
    judged = with_logits((twin if twin.exists() else path).read_bytes())
    expected = oracle.run_calls(judged, calls, reference)
    model = qnn.compile(graph, threads=1)
    values, differing, error = 0, 0, 0.0
    for inputs, outputs in zip(calls, expected, strict=True):
        results = model(*inputs)
        for y, wanted in zip(results if len(outputs) > 1 else [results], outputs, strict=True):
            assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype)
            values, differing = values + y.size, differing + int((y != wanted).sum())
            apart = np.abs(y.astype(np.float64) - wanted).max()
            error = np.maximum(error, apart and apart / np.abs(wanted.astype(np.float64)).max())
    return Agreement(len(calls), values, differing, float(error))


def main(folder, count="20", reference="litert"):
    for path in sorted(Path(folder).glob("models/*.tflite")):
        try:
            print(path.stem, compare(path, int(count), reference), flush=True)
        except (qnn.QnnError, oracle.Refused) as error:
            print(path.stem, f"{type(error).__name__}: {error}".splitlines()[0], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

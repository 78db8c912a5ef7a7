"""Quantize float classifiers with default options, beside ONNX Runtime's quantizer at its best.

    python -m benchmarks.accuracy DATA_FOLDER MODEL... [--batches] [--onnxruntime] [--variants]

support/samples.py says which models it can feed. ONNX Runtime gets per-channel weights, exact
accumulators, and whichever of its calibrations scores best on the evaluation set. It is handed a
TFLite model as qnn exports it in float. --variants makes every schema, precision and form of dense
from one saved profile. --batches also rounds the weights on the calibration data.
"""

import argparse
import contextlib
import io
import itertools
import logging
import tempfile
from pathlib import Path

import numpy as np

import qnn
from benchmarks.support.samples import TASKS
from qnn.cli.output import table
from qnn.ptq.quantizer.ranges.schema import PRECISIONS, SCHEMAS


def answers(graph, inputs):
    model = qnn.compile(graph, threads=1)
    return np.array([model.reset() or model(x).argmax() for x in inputs()])


def onnxruntime_runs(path, calibration, folder, **settings):
    """Yield, for each calibration, its name and a function from a feed to the first output."""
    import onnx
    import onnxruntime
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __init__(self):
            self.feeds = iter(calibration())

        def get_next(self):
            return next(self.feeds, None)

    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    model = onnx.load(path)
    if model.opset_import[0].version < 13:  # which per-channel weights need
        model.ir_version = max(model.ir_version, 7)
        path = Path(folder, "upgraded.onnx")
        onnx.save(onnx.version_converter.convert_version(model, 13), path)
    folded, result = Path(folder, "folded.onnx"), Path(folder, "quantized.onnx")
    quantization.quant_pre_process(path, folded, skip_symbolic_shape=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    for method in ("MinMax", "Percentile", "Entropy"):
        with contextlib.redirect_stdout(io.StringIO()):
            quantization.quantize_static(
                folded,
                result,
                Reader(),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                calibrate_method=quantization.CalibrationMethod[method],
                **settings,
            )
        session = onnxruntime.InferenceSession(result, options)
        yield method, lambda feed, session=session: session.run(None, feed)[0]


def onnxruntime_answers(path, graph, calibration, evaluation):
    name = graph.inputs[0].name
    with tempfile.TemporaryDirectory() as folder:
        if path.suffix != ".onnx":
            qnn.save(graph, path := Path(folder, "float.onnx"))
        runs = onnxruntime_runs(path, lambda: ({name: x} for x in calibration()), folder)
        return {how: np.array([run({name: x}).argmax() for x in evaluation()]) for how, run in runs}


def measure(path, args):
    graph = qnn.load(path)
    calibration, evaluation, labels = TASKS[path.stem].load(args.data, graph.inputs[0].shape)
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "profile.json")
        qnn.ptq.profile(graph, calibration(), carry_state=False).save(saved)
        profile = qnn.ptq.Profile.load(saved)
    original = answers(graph, evaluation)

    def scores(found):
        return [f"{np.mean(found == labels):.1%}", f"{np.mean(found == original):.1%}"]

    def quantized(**options):
        return answers(qnn.ptq.quantize(graph, profile, **options), evaluation)

    if args.variants:
        rows = [
            [schema, precision]
            + [
                "{} / {}".format(
                    *scores(quantized(schema=schema, precision=precision, lower=kinds))
                )
                for kinds in ([], ["dense"])
            ]
            for schema, precision in itertools.product(SCHEMAS, PRECISIONS)
        ]
        print(table([path.stem, "precision", "dense whole", "dense lowered"], rows) + "\n")
    ours = quantized()
    row = [path.stem, len(labels), scores(original)[0], *scores(ours)]
    row += scores(quantized(batches=calibration())) if args.batches else ["-"] * 2
    if not args.onnxruntime or graph.states:
        return row + ["-"] * 4
    theirs = onnxruntime_answers(path, graph, calibration, evaluation)
    best = max(theirs, key=lambda how: np.mean(theirs[how] == labels))
    # Only the samples on which just one of the two is right tell them apart.
    noise = 2 * np.sqrt(np.sum((ours == labels) != (theirs[best] == labels))) / len(labels)
    return [*row, *scores(theirs[best]), best, f"{noise:.1%}"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--onnxruntime", action="store_true")
    parser.add_argument("--batches", action="store_true")
    parser.add_argument("--variants", action="store_true")
    args = parser.parse_args(argv)
    if unknown := [path.stem for path in args.models if path.stem not in TASKS]:
        parser.error(f"cannot feed {unknown[0]}; the models are {', '.join(TASKS)}")
    header = ["model", "samples", "float", "qnn", "agree", "batches", "agree"]
    header += ["ORT", "agree", "its best", "noise"]
    print(table(header, [measure(path, args) for path in args.models]))


if __name__ == "__main__":
    main()

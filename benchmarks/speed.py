"""Time qnn beside LiteRT/XNNPACK, ONNX Runtime and OpenVINO.

    python -m benchmarks.speed MODEL... [--threads N] [--json OUT.json] [--chart OUT.svg]
    python -m benchmarks.speed FOLDER... --suite ten --photos IMAGE --text TOKENIZER.json TEXT

A model's ratio is the fastest peer's time over qnn's. It is taken on real data where there is
some for the model, and on random and worst-case inputs beside it. "differ" counts the output values
that are not the reference's. Each load is timed in a new process, after the engine's import.
"""

import argparse
import json
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import attrs
import numpy as np

import qnn
from benchmarks import chart
from benchmarks.support import engines, inputs, loads, method, suites
from qnn.cli.arguments import named_shape, positive
from qnn.cli.output import table
from qnn.codegen.target import host

_LOADS = {"load_ms": "load ms", "load_cpu_ms": "of CPU", "cached_load_ms": "cached"}


def as_list(outputs):
    return [outputs] if isinstance(outputs, np.ndarray) else list(outputs)


def differences(outputs, reference):
    """The count of values that differ, and the largest difference."""
    if [each.size for each in outputs] != [each.size for each in reference]:
        raise ValueError(f"gives the shapes {[each.shape for each in outputs]}")
    pairs = zip(outputs, reference, strict=True)
    gaps = np.concatenate([np.abs(a.ravel().astype(float) - b.ravel()) for a, b in pairs])
    return {
        "values": gaps.size,
        "differ": int(np.count_nonzero(gaps)),
        "largest_difference": float(np.nanmax(gaps, initial=0)),
    }


def measure(job, feeds, names, rounds, check):
    """Load, check and time each engine. One that refuses the model is reported and left out.

    `feeds` holds each kind of input. The first is the job's own, and the others get fewer rounds.
    """
    report, calls, firsts = {name: {} for name in names}, {}, {}
    for name in names:
        try:
            call = engines.ENGINES[name](job)
            firsts[name], calls[name] = as_list(call()), call
        except Exception as error:
            report[name] = {"error": f"{type(error).__name__}: {error}"}
    for name, found in compare(job, firsts).items() if check else ():
        report[name] |= found
    calls = {name: call for name, call in calls.items() if "error" not in report[name]}
    times = method.alternate(calls, rounds, job.threads)
    for name in calls:
        report[name]["ms"] = float(np.median(times[name]))
        if "qnn" in calls and name != "qnn":
            report[name]["ratio"] = method.ratio(times, name, "qnn")
    for kind, arrays in list(feeds.items())[1:] if "qnn" in calls else ():
        for name, array in arrays.items():
            job.feeds[name][...] = array  # which every engine reads at each call
        times = method.alternate(calls, max(rounds // 3, 1), job.threads)
        ratios = [method.ratio(times, name, "qnn") for name in calls if name != "qnn"]
        report["qnn"][kind] = {
            "ms": float(np.median(times["qnn"])),
            "ratio": min(ratios, default=None),
        }
    return report


def compare(job, outputs):
    try:
        reference = engines.reference_engine(job)()
    except Exception as error:
        print(f"{job.path.name} has no reference: {error}")
        return {}
    found = {}
    for name, arrays in outputs.items():
        try:
            found[name] = differences(arrays, reference)
        except ValueError as error:
            found[name] = {"error": str(error)}
    return found


def benchmark(path, args):
    shapes = dict(args.shape or ())
    options = {"threads": args.threads, "target": args.target, "tune": args.tune}
    job = engines.make_job(path, batch=args.batch, length=args.length, shapes=shapes, **options)
    real = inputs.Sources(args.photos, args.text).real(job.feeds)
    kinds = {"real": real, "random": job.feeds, "worst": inputs.worst(job.feeds)}
    feeds = {kind: kinds[kind] for kind in args.inputs if kinds[kind]} or {"random": job.feeds}
    job = attrs.evolve(
        job, feeds={name: x.copy() for name, x in next(iter(feeds.values())).items()}
    )
    names = [name for name in engines.engines_for(job) if name in ("qnn", *args.peers)]
    report = method.in_new_process(measure, job, feeds, names, args.rounds, not args.quick)
    working = [name for name in names if "ms" in report[name] and not args.quick]
    for name, found in loads.load_times(job, working, args.loads).items():
        report[name] |= found
    ratios = [each["ratio"] for each in report.values() if "ratio" in each]
    return {
        "model": path.stem,
        "shapes": job.shapes,
        "input": next(iter(feeds)),
        "ratio": min(ratios, default=None),
        "engines": report,
    }


def rows(result):
    for name, found in result["engines"].items():
        if "error" in found:
            yield [name, *["-"] * (2 + len(_LOADS)), found["error"][:100]]
            continue
        ratio = f"{found['ratio']:.2f}" if "ratio" in found else ""
        times = [f"{found[key]:.0f}" if key in found else "" for key in _LOADS]
        differ = f"{found['differ']} of {found['values']}" if "differ" in found else ""
        if found.get("differ"):
            differ += f", by up to {found['largest_difference']:.3g}"
        yield [name, f"{found['ms']:.4f}", ratio, *times, differ]


def ratio_on(result, kind):
    if result.get("input") == kind:
        return result["ratio"]
    return result["engines"]["qnn"].get(kind, {}).get("ratio")


def summary_rows(report):
    def shown(number):
        return f"{number:.2f}" if number else "-"

    for result in report["models"]:
        ratios = [result["ratio"], *(ratio_on(result, kind) for kind in inputs.KINDS)]
        yield [result["model"], *map(shown, ratios)]
    for key, value in report["summary"].items():
        if value:
            yield [key.replace("_", " "), f"{value:.3g}", *[""] * len(inputs.KINDS)]


def summarize(results):
    def over_openvino(key, their_key="load_ms"):
        pairs = [(r["engines"]["qnn"], r["engines"].get("openvino", {})) for r in results]
        return [
            ours[key] / theirs[their_key]
            for ours, theirs in pairs
            if key in ours and their_key in theirs
        ]

    ratios = [result["ratio"] for result in results if result["ratio"]]
    return {
        "models_with_a_ratio": len(ratios),
        "geometric_mean_ratio": method.geometric_mean(ratios),
        "least_ratio": min(ratios, default=None),
        "first_compile_over_openvino_load": method.geometric_mean(over_openvino("load_ms")),
        "the_same_in_cpu_time": method.geometric_mean(over_openvino(*["load_cpu_ms"] * 2)),
        "cached_compile_over_openvino_load": method.geometric_mean(over_openvino("cached_load_ms")),
    }


def parse_arguments(argv):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, peers = parser.add_argument, [name for name in engines.ENGINES if name != "qnn"]
    add("models", nargs="+", type=Path, metavar="MODEL", help=".tflite or .onnx files")
    add("--suite", choices=suites.SUITES, help="take this suite's models from the given folders")
    inputs.add_sources(parser)
    add("--inputs", nargs="+", choices=inputs.KINDS, default=inputs.KINDS, help="the first counts")
    add("--threads", type=positive, default=1, help="for every engine (default: 1)")
    add("--target", default="native", help="qnn's target")
    add("--tune", action="store_true", help="let qnn time its candidates")
    add("--batch", type=positive, help="the first axis of every input (default: the file's, or 1)")
    add("--length", type=positive, default=128, help="any other open axis (default: 128)")
    add("--shape", type=named_shape, action="append", metavar="NAME=N,N...", help="one input's")
    add("--rounds", type=positive, default=method.ROUNDS)
    add("--peers", nargs="*", choices=peers, default=peers)
    add("--quick", action="store_true", help="skip the reference and the load times")
    add("--loads", type=positive, default=1, help="take the median of this many (default: 1)")
    add("--json", type=Path, metavar="OUT.json", help="write every figure")
    add("--chart", type=Path, metavar="OUT.svg", help="draw the ratios")
    return parser.parse_args(argv)


def main(argv=None):
    args = parse_arguments(argv)
    target = qnn.targets()[0] if args.target == "native" else args.target
    report = {"cpu": host.cpu_name(), "target": target, "threads": args.threads, "models": []}
    print(f"{report['cpu']}, target {target}, threads {args.threads}")
    for path in suites.find(args.suite, args.models) if args.suite else args.models:
        try:
            result = benchmark(path, args)
        except (qnn.QnnError, BrokenProcessPool) as error:
            result = {"model": path.stem, "ratio": None, "engines": {"qnn": {"error": str(error)}}}
        report["models"].append(result)
        header = [f"{path.stem:40}", "ms", "ratio", *_LOADS.values(), "differ"]
        print(f"\n{table(header, rows(result))}", flush=True)
    report["summary"] = summarize(report["models"])
    found = [each for result in report["models"] for each in result["engines"].items()]
    for name in dict.fromkeys(name for name, figures in found if "load_ms" in figures):
        report["summary"][f"ms_to_import_{name}"] = loads.import_ms(name)
    print(f"\n{table(['model', 'ratio', *inputs.KINDS], summary_rows(report))}")
    if args.json:
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    if args.chart:
        args.chart.write_text(chart.draw([report]))
    return int(any("error" in result["engines"]["qnn"] for result in report["models"]))


if __name__ == "__main__":
    raise SystemExit(main())

"""Show what `tune=True` gains over the cost model.

python -m benchmarks.tuning MODEL... [--threads N] [--photos IMAGE] [--text TOKENIZER.json TEXT]
"""

import argparse
from pathlib import Path

import attrs
import numpy as np

from benchmarks.support import engines, inputs, method
from qnn.cli.arguments import positive
from qnn.cli.output import table


def row(path, args):
    job = engines.make_job(path, threads=args.threads)
    job = attrs.evolve(
        job, feeds=inputs.Sources(args.photos, args.text).real(job.feeds) or job.feeds
    )
    tuned, ms = method.timed(engines.qnn_engine, attrs.evolve(job, tune=True))
    calls = {"estimated": engines.qnn_engine(job), "tuned": tuned}
    times = method.alternate(calls, args.rounds, args.threads)
    medians = [f"{np.median(each):.4g}" for each in times.values()]
    return [path.stem, *medians, f"{method.ratio(times, *calls):.2f}", f"{ms / 1e3:.1f}"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--rounds", type=positive, default=method.ROUNDS)
    inputs.add_sources(parser)
    args = parser.parse_args(argv)
    header = ["model", "estimated, ms", "tuned, ms", "gain", "seconds to tune"]
    print(table(header, [row(path, args) for path in args.models]))


if __name__ == "__main__":
    main()

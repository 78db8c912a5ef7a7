"""Time one network in float, in int8 and, if given, in int16x8, all in qnn.

python -m benchmarks.precision --network FLOAT INT8 [INT16X8] [--network ...]
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.support import engines, method
from qnn.cli.arguments import positive
from qnn.cli.output import table

PRECISIONS = ("float", "int8", "int16x8")


def measure(paths, args):
    calls = {
        precision: engines.qnn_engine(engines.make_job(path, threads=args.threads))
        for precision, path in zip(PRECISIONS, paths, strict=False)
    }
    times = method.alternate(calls, args.rounds, args.threads)
    medians = [f"{np.median(times[each]):.4f}" if each in times else "-" for each in PRECISIONS]
    ratios = [
        f"{method.ratio(times, each, 'int8'):.2f}" if each in times else "-"
        for each in ("float", "int16x8")
    ]
    return [paths[1].stem, *medians, *ratios]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", nargs="+", type=Path, action="append", required=True)
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--rounds", type=positive, default=method.ROUNDS)
    args = parser.parse_args(argv)
    if any(len(paths) not in (2, 3) for paths in args.network):
        parser.error("--network takes two or three files")
    header = ["network", *(f"{each} ms" for each in PRECISIONS), "float/int8", "int16x8/int8"]
    print(table(header, [measure(paths, args) for paths in args.network]))


if __name__ == "__main__":
    main()

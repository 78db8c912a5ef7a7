"""A long run of random ONNX graphs against ONNX Runtime."""

import argparse
import itertools
import os
from pathlib import Path

from tests.fuzz.graphs.cases import FAMILIES, Case


def fault(case):
    try:
        case.check()
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
    return None


def shortest(family, number, whole):
    """The fewest first steps of a failing graph that fail too."""
    starts = (Case.numbered(family, number, steps) for steps in range(1, 9))
    return next(filter(fault, starts), whole)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500, help="graphs of each family")
    parser.add_argument("--start", type=int, default=0, help="the number of the first graph")
    parser.add_argument("--family", choices=FAMILIES, action="append")
    parser.add_argument("--findings", type=Path, default=Path("build/findings"))
    args = parser.parse_args()
    os.environ["QNN_CACHE"] = "off"
    numbers, families = range(args.start, args.start + args.count), args.family or FAMILIES
    findings = 0
    for number, family in itertools.product(numbers, families):
        if fault(case := Case.numbered(family, number)):
            case, path = shortest(family, number, case), args.findings / f"{family}_{number}"
            case.save(path)
            findings += 1
            print(f"{path}.onnx: {fault(case)}", flush=True)
    print(f"{len(numbers) * len(families)} graphs, {findings} findings")
    return int(findings > 0)


if __name__ == "__main__":
    raise SystemExit(main())

"""A long run of the fuzzer.

python -m tests.fuzz [--count N] [--start N] [--kind KIND] [--findings DIR] [SEED_MODEL...]
"""

import argparse
import collections
from pathlib import Path

from qnn.cli.output import table
from tests.fuzz.campaign import KINDS, Campaign, gather_seeds

USUAL = ("refused", "ran", "repeated")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=Path, help="more small models to start from")
    parser.add_argument("--count", type=int, default=5000, help="files for each reader")
    parser.add_argument("--start", type=int, default=0, help="the number of the first case")
    parser.add_argument("--kind", choices=KINDS, action="append")
    parser.add_argument("--findings", type=Path, default=Path("build/findings"))
    args = parser.parse_args()
    rows = []
    for kind in args.kind or KINDS:
        campaign, counts = Campaign(kind, gather_seeds(kind, args.seeds)), collections.Counter()
        for number, outcome in campaign.run(range(args.start, args.start + args.count)):
            counts[outcome if outcome in USUAL else "findings"] += 1
            if outcome not in USUAL:
                path = args.findings / f"{number}.{kind}"
                args.findings.mkdir(parents=True, exist_ok=True)
                path.write_bytes(campaign.case(number))
                print(f"{path}: {' '.join(outcome.split())[:300]}", flush=True)
        rows.append([kind, args.count, *(counts[each] for each in (*USUAL, "findings"))])
    print(table(["reader", "files", *USUAL, "findings"], rows))
    return int(any(row[-1] for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())

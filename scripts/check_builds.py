"""Build models ahead of time, link them with gcc, run them, and compare with the JIT.

python -m scripts.check_builds MODEL... [--platform NAME] [--reference tflite-micro]

Programs for other CPUs run under qemu. A platform whose tools are missing is left out.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import qnn
from qnn.api.loading import REFERENCES
from qnn.api.step_clock import random_input
from qnn.cli.arguments import with_usual_sizes
from qnn.cli.output import table
from tests.support.c_programs import PLATFORMS

USUAL = ("host", "aarch64-generic", "neon", "neondot", "i8mm")


def check(graph, platform):
    """Return the flash, the RAM, the number of output values, and how many of them differ."""
    random = np.random.default_rng(0)
    inputs = [random_input(value, random) for value in graph.inputs]
    expected = qnn.compile(graph)(*inputs)
    expected = expected if isinstance(expected, tuple) else (expected,)
    with tempfile.TemporaryDirectory() as folder:
        built = qnn.build(graph, folder, target=platform.target, triple=platform.triple)
        found = platform.outputs(platform.link(built), inputs, expected)
    differing = sum(np.count_nonzero(a != b) for a, b in zip(found, expected, strict=True))
    return built.flash_bytes, built.ram_bytes, sum(each.size for each in found), differing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--platform", choices=PLATFORMS, action="append")
    parser.add_argument("--reference", choices=REFERENCES)
    args = parser.parse_args()
    rows = []
    for name in args.platform or USUAL:
        if missing := PLATFORMS[name].missing():
            print(f"{name}: {missing}")
            continue
        for path in args.models:
            graph = with_usual_sizes(qnn.load(path, reference=args.reference))
            rows.append([path.stem, name, *check(graph, PLATFORMS[name])])
    print(table(["model", "platform", "flash", "RAM", "values", "differing"], rows))
    return int(not rows or any(row[-1] for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())

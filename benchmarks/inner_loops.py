"""Count the instructions for each multiply-accumulate in the matrix kernel's inner loop.

    python -m benchmarks.inner_loops [TARGET...]

It reads the assembly of one pointwise layer, so it needs none of the targets' hardware.
"""

import re
import sys

import numpy as np

import qnn
from qnn.api import inspection
from qnn.cli.output import table

#: The multiply-accumulates in one instruction, for each 16 bytes of its result.
PRODUCTS = {"smmla": 32, "sdot": 16, "smull": 8, "smlal": 8, "vpdpbusd": 16, "vpmaddubsw": 16}


def layer():
    weights = np.random.default_rng(0).integers(-127, 128, (192, 1, 1, 256))
    x = qnn.input("x", (1, 24, 24, 256), qnn.QType("int8", 0.05, -128))
    total = qnn.op.conv2d(x, qnn.const(weights, qnn.QType("int8", 0.01)))
    return qnn.Graph(
        [x],
        [
            qnn.op.requantize(
                total, qnn.QType("int8", 2.0, -128), rounding=qnn.Rounding.TFLITE_DOUBLE
            )
        ],
    )


def loops(assembly):
    """The instructions of each block that jumps back to its own label."""
    for label, body in re.findall(r"^(\.LBB\w+):(.*?)(?=^\.L|\Z)", assembly, re.M | re.S):
        lines = [line.replace("{vex}", "").strip() for line in body.splitlines()]
        lines = [line for line in lines if line and line[0] not in ".#/"]
        back = [index for index, line in enumerate(lines) if line.endswith(label)]
        if back:
            yield lines[: back[0] + 1]


def products(line):
    name = line.split()[0]
    registers = 4 if "zmm" in line else 2 if "ymm" in line else 1
    return PRODUCTS.get(name, 8 * (name == "vpmaddwd")) * registers


def main(targets):
    rows = []
    for target in targets or ["neon", "neondot", "i8mm"]:
        loop = max(loops(inspection.assembly(layer(), target)), key=lambda x: sum(map(products, x)))
        count = sum(map(products, loop))
        rows.append([target, str(len(loop)), str(count), f"{len(loop) / count:.3f}"])
    print(table(["target", "instructions", "multiply-accumulates", "instructions each"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])

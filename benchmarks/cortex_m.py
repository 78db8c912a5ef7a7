"""Count the instructions and the loads of one inference on an emulated Cortex-M.

    python -m benchmarks.cortex_m [--platform NAME]... MODEL...

It runs the example program under qemu, which logs each block of code as it enters it. A load is an
instruction that reads memory, however many bytes. Neither count is one of cycles. "exact" compares
the outputs for random inputs with those of the reference runtime itself or, for a model that is
not TFLite's, with the interpreter's.
"""

import argparse
import bisect
import itertools
import re
import tempfile
from pathlib import Path

import attrs
import numpy as np

import qnn
from qnn.cli.output import table
from tests.support.c_programs import PLATFORMS, run
from tests.support.tflite import oracle

LOAD = re.compile(r"v?(ld|pop)|tb[bh]")


def listing(program):
    """The address of each instruction, and how many loads come before it."""
    text = run(["arm-none-eabi-objdump", "-d", "--no-show-raw-insn", program])
    found = sorted((int(at, 16), op) for at, op in re.findall(r"^ *(\w+):\t(\S+)", text, re.M))
    loads = itertools.accumulate((bool(LOAD.match(op)) for _, op in found), initial=0)
    return [at for at, _ in found], list(loads)


def count(program, log):
    """What runs between the call of `model_run` and its return to `main`."""
    addresses, loads_before = listing(program)
    blocks, translated, inside, instructions, loads = {}, [], False, 0, 0
    for line in log:
        if line.startswith("0x"):
            translated.append(int(line.partition(":")[0], 16))
        elif line.startswith("Trace"):
            _, _, block, *_, function = line.split()
            if translated:
                first = bisect.bisect_left(addresses, translated[0])
                end = bisect.bisect_right(addresses, translated[-1])
                blocks[block], translated = (
                    (end - first, loads_before[end] - loads_before[first]),
                    [],
                )
            inside = function == "model_run" or (inside and function != "main")
            if inside:
                instructions, loads = instructions + blocks[block][0], loads + blocks[block][1]
    return instructions, loads


def example(path, reference):
    """A model's graph, inputs for it, and the outputs that they must give."""
    is_tflite = path.suffix == ".tflite"
    graph = qnn.load(path, **({"reference": reference} if is_tflite else {}))
    random = np.random.default_rng(0)
    shapes = [[size if isinstance(size, int) else 1 for size in x.shape] for x in graph.inputs]
    inputs = [
        random.integers(-128, 128, shape).astype(x.dtype)
        for shape, x in zip(shapes, graph.inputs, strict=True)
    ]
    if is_tflite:
        return graph, inputs, oracle.run(path.read_bytes(), inputs, reference)
    expected = qnn.interpret(graph, *inputs)
    return graph, inputs, expected if isinstance(expected, tuple) else [expected]


def measure(graph, inputs, expected, platform, ram):
    with tempfile.TemporaryDirectory() as name:
        folder, budget = Path(name), {"ram": ram} if ram else {}
        built = qnn.build(graph, folder, triple=platform.triple, target=platform.target, **budget)
        program, (qemu, *options) = platform.link(built), platform.emulator
        logging = (qemu, "-d", "in_asm,exec,nochain", "-D", "log", *options)
        found = attrs.evolve(platform, emulator=logging).outputs(program, inputs, expected)
        with (folder / "log").open() as log:
            counts = count(program, log)
    exact = all(np.array_equal(*pair) for pair in zip(found, expected, strict=True))
    return [*(f"{each:,}" for each in (*counts, built.flash_bytes, built.ram_bytes)), str(exact)]


def main():
    boards = [name for name, each in PLATFORMS.items() if (each.triple or "").startswith("thumb")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--platform", action="append", choices=boards)
    parser.add_argument("--reference", default="tflite-micro", help="for a TFLite model")
    parser.add_argument("--ram", type=int, metavar="BYTES")
    args = parser.parse_args()
    rows = []
    for path in args.models:
        case = example(path, args.reference)
        for name in args.platform or ["dsp", "helium"]:
            rows.append([path.stem, name, *measure(*case, PLATFORMS[name], args.ram)])
    print(table(["model", "platform", "instructions", "loads", "flash", "RAM", "exact"], rows))


if __name__ == "__main__":
    main()

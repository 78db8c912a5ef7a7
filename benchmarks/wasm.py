"""Time qnn's WebAssembly in node, beside LiteRT.js or onnxruntime-web, on one thread.

    npm install --prefix FOLDER @litertjs/core onnxruntime-web
    python -m benchmarks.wasm FOLDER MODEL...

It needs wasm-ld, and LiteRT.js takes no model with int8 inputs or outputs.
A model's ratio is the peer's time over qnn's: the median over rounds that
alternate between the two. "exact" compares qnn's outputs with those of `qnn.compile`.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import qnn
from benchmarks.support import engines, method
from qnn.cli.output import table


def measure(path, packages, target):
    job = engines.make_job(path)
    graph = qnn.load(path, shapes=job.shapes)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        built = qnn.build(graph, folder, triple="wasm32-unknown-unknown", target=target)
        link = ["wasm-ld", "--no-entry", "--export-all", built.object_file, "-o", "model.wasm"]
        subprocess.run(link, cwd=folder, check=True)
        for index, array in enumerate(job.feeds.values()):
            array.tofile(folder / f"input{index}")
        ports = [{"dtype": x.dtype.name, "shape": x.shape} for x in job.feeds.values()]
        # Both engines get the optimizing compiler from the start.
        node = ["node", "--no-liftoff", Path(__file__).with_suffix(".mjs").resolve()]
        command = [*node, packages.resolve(), Path(path).resolve(), json.dumps(ports)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{path}: {done.stderr}")
        times = json.loads((folder / "times.json").read_text())
        times = {name: np.array(each) for name, each in times.items()}
        expected = qnn.compile(graph).run(job.feeds).values()
        found = [(folder / f"output{index}").read_bytes() for index in range(len(expected))]
    return times, found == [each.tobytes() for each in expected]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", type=Path, metavar="FOLDER")
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--target", default="simd128")
    args = parser.parse_args()
    rows = []
    for path in args.models:
        times, exact = measure(path, args.packages, args.target)
        (peer,) = times.keys() - {"qnn"}
        medians = (f"{np.median(times[name]):.3f}" for name in ("qnn", peer))
        ratio = f"{method.ratio(times, peer, 'qnn'):.2f}"
        rows.append([Path(path).stem, peer, *medians, ratio, "yes" if exact else "no"])
    print(table(["model", "peer", "qnn ms", "peer ms", "ratio", "exact"], rows))


if __name__ == "__main__":
    main()

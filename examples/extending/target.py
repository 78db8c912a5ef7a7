"""A new target: x86-64 CPUs that have SSE4 but no AVX2, with a dot step of its own.

A CPU of another kind runs the target's portable twin, and still builds an object file for it.
"""

import tempfile

import numpy as np

import qnn


def multiply_pairs(fn, total, x, w):
    """Add to each of four int32 lanes the products of two neighbouring int16."""
    pairs = fn.call("llvm.x86.sse2.pmadd.wd", total.dtype, total.lanes, x, w)
    return fn.binary("add", total, pairs)


class Sse4(qnn.Isa):
    def __init__(self, target):
        super().__init__(target)
        self.word_step = qnn.DotStep(
            "int16", "int16", "int32", depth=2, emit=multiply_pairs, cost=2, temporaries=1
        )


SSE4 = qnn.define_target(
    qnn.Target(
        name="sse4",
        triples=("x86_64-linux-gnu", "x86_64-windows-msvc"),
        isa=Sse4,
        cpu="x86-64-v2",
        features=("ssse3", "sse4.1", "sse4.2", "popcnt"),
        vector_bytes=16,
        registers=16,
        l2_bytes=256 << 10,
    )
)


def main():
    rng = np.random.default_rng(0)
    data, weights = (rng.integers(-128, 128, shape, np.int8) for shape in ((9, 50), (20, 50)))
    x = qnn.input("x", data.shape, qnn.QType("int8", 0.5, 3))
    graph = qnn.Graph([x], [qnn.op.dense(x, qnn.const(weights, qnn.QType("int8", 0.25)))])

    model = qnn.compile(graph, target="sse4" if "sse4" in qnn.targets() else SSE4.twin())
    assert np.array_equal(model(data), (data.astype(int) - 3) @ weights.T)
    with tempfile.TemporaryDirectory() as folder:
        built = qnn.build(graph, folder, target="sse4", triple="x86_64-linux-gnu")
    print(f"{model.target} is exact, and builds for {built.triple}")


if __name__ == "__main__":
    main()

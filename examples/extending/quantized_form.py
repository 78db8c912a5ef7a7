"""Tells the quantizer that a new float op quantizes to a new integer op.

Run it with `python examples/extending/quantized_form.py`.
"""

import attrs
import numpy as np

import qnn
from qnn.op import nn


@qnn.define_op("acme.distance")
@attrs.frozen
class Distance(qnn.Op):
    """|x - y| of floats."""

    def infer(self, x, y):
        return qnn.Tensor(qnn.broadcast(x.shape, y.shape), x.dtype)

    def reference(self, x, y):
        return np.abs(x - y)


@qnn.lowering(Distance)
def subtract(b, op, x, y):
    return b.abs(x - y)


@qnn.define_op("acme.quantized_distance")
@attrs.frozen
class QuantizedDistance(qnn.Op):
    """|x - y| of quantized tensors, in the type `out`."""

    free_output = True
    out: qnn.QType

    def infer(self, x, y):
        return qnn.Tensor(qnn.broadcast(x.shape, y.shape), self.out)

    def reference(self, x, y):
        return np.abs(x - y)

    def in_float(self):
        return Distance()


@qnn.lowering(QuantizedDistance)
def subtract_in_a_fine_scale(b, op, x, y):
    fine = max(x.qtype.scale, y.qtype.scale) / 2**14
    left, right = (b.multiply(b.centered(v), v.qtype.scale / fine) for v in (x, y))
    return b.rescale(b.abs(b.cast(left, "int64") - b.cast(right, "int64")), fine, op.out)


@qnn.quantized_form(Distance)
def quantized_distance(b, op, x, y):
    return QuantizedDistance(b.out)(x, y)


def kinds(graph):
    return {node.op.name for node in graph.nodes}


def main():
    generator = np.random.default_rng(0)

    def dense(x):
        return nn.Dense()(x, qnn.const(generator.normal(size=(16, 16)).astype("f4")))

    x = qnn.input("x", (64, 16), "float32")
    graph = qnn.Graph([x], [dense(Distance()(dense(x), dense(x)))])
    data = generator.normal(size=x.shape).astype("f4")

    quantized = qnn.ptq.quantize(graph, qnn.ptq.profile(graph, [data], progress=False))
    print(quantized)
    assert "acme.quantized_distance" in kinds(quantized) and "acme.distance" not in kinds(quantized)
    assert "acme.distance" in kinds(qnn.ptq.to_float(quantized))

    exact, got = qnn.compile(graph)(data), qnn.compile(quantized)(data)
    error = np.linalg.norm(got - exact) / np.linalg.norm(exact)
    assert error < 0.03
    print(f"The quantized model is within {error:.1%} of the float one.")


if __name__ == "__main__":
    main()

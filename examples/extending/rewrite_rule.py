"""Adds two rewrite rules: an exact one, which `qnn.compile` applies, and a lossy one.

Run it with `python examples/extending/rewrite_rule.py`.
"""

import numpy as np

import qnn
from qnn.op import nn
from qnn.rewrite import constant, match, once

INNER = once(match("nn.dense", "x", constant("first")))


@qnn.rule(match("nn.dense", INNER, constant("second"), "*bias"), exact=True)
def fold_denses(b, op, x, first, second, bias):
    """Two products with nothing between them are one. Only float rounding changes."""
    if second.shape[0] * first.shape[1] > first.data.size + second.data.size:
        return b.decline("one matrix would be larger than the two")
    return op(x, qnn.const(second.data @ first.data), *bias)


@qnn.rule(match("nn.gelu", "x"), exact=False)
def gelu_as_relu(b, op, x):
    return nn.Relu()(x)


def network(hidden):
    generator = np.random.default_rng(0)
    first, second = (generator.normal(size=s).astype("f4") for s in [(hidden, 8), (8, hidden)])
    x = qnn.input("x", (1, 8), "float32")
    y = nn.Dense()(nn.Dense()(x, qnn.const(first)), qnn.const(second)).named("projected")
    return qnn.Graph([x], [nn.Gelu()(y).named("y")])


def kinds(graph):
    return [node.op.name for node in graph.nodes]


def main():
    wide, narrow = network(hidden=64), network(hidden=2)
    assert kinds(qnn.rewrite.apply(wide, trace=print)) == ["nn.dense", "nn.gelu"]
    rough = qnn.rewrite.apply(narrow, lossy=True, trace=print)
    assert kinds(rough) == ["nn.dense", "nn.dense", "nn.relu"]

    # The interpreter applies no rule, so it shows what the graph meant.
    x = np.linspace(-1, 1, 8, dtype=np.float32)[None]
    np.testing.assert_allclose(qnn.compile(wide)(x), qnn.interpret(wide, x), atol=1e-4)
    print("The compiled model agrees with the interpreter.")


if __name__ == "__main__":
    main()

"""Float or integer graphs with branches and loops, which may nest. An integer input steers them."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.fuzz.graphs.draft import Tensor, need
from tests.fuzz.graphs.floats import Floats
from tests.fuzz.graphs.integers import Integers


def _rename(nodes, names):
    for node in nodes:
        node.name = ""
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            _rename(attribute.g.node, names)


class Control:
    def __init__(self, g):
        self.g, self.plain = g, g.pick(Floats, Integers)(g)
        self.depth = self.subgraphs = 0
        if len(g.feeds) == 1:
            g.feeds.append(dict(g.feeds[0]))
            for x in g.tensors:
                x.values.append(x.values[0])
        values = [np.array(number) for number in g.rng.permutation(4)[:2]]
        self.k = g.input(values[0])
        for feed, value in zip(g.feeds, values, strict=True):
            feed[self.k] = value

    def step(self, x):
        if self.depth == 2 or self.g.chance(0.5):
            return self.plain.step(x)
        self.depth += 1
        try:
            y = self.g.run(self.g.pick(self.branch, self.loop)(x))
        finally:
            self.depth -= 1
        need(y.dtype.kind != "f" or max(np.abs(value).max() for value in y.values) < 30)
        return y

    def chain(self, x):
        for _ in range(self.g.between(1, 2)):
            need(x.rank > 0)
            x = self.step(x)
        return x

    def subgraph(self, start, inputs, outputs):
        """Move the nodes from `start` on into a graph, where their tensors have other names."""
        outputs = [self.g("Identity", y) for y in outputs]
        nodes, self.g.nodes[start:] = self.g.nodes[start:], []
        self.subgraphs += 1
        own = [*(x.name for x in inputs), *(name for node in nodes for name in node.output)]
        names = {name: f"g{self.subgraphs}/{name}" for name in own}
        _rename(nodes, names)
        for x in inputs:
            x.name = names[x.name]
        results = [onnx.ValueInfoProto(name=names[name]) for name in outputs]
        return helper.make_graph(nodes, "body", inputs, results)

    def branch(self, x):
        g, start = self.g, len(self.g.nodes)
        one = self.chain(x)
        then = self.subgraph(start, [], [one])
        other = self.chain(x) if g.chance(0.7) else g.partner(one)
        need((one.rank, one.dtype) == (other.rank, other.dtype))
        otherwise = self.subgraph(start, [], [other])
        number = self.k if g.chance(0.7) else g("Size", x)
        odd = g("Cast", g("Mod", number, np.array(2)), to=TensorProto.BOOL)
        return g("If", odd, then_branch=then, else_branch=otherwise)

    def loop(self, x):
        g = self.g
        # The copy stands for the carry, so that the body may read x itself too.
        carry = Tensor(g("Identity", x), x.values)
        start = len(g.nodes)
        following = self.chain(carry)
        need((following.shapes, following.dtype) == (x.shapes, x.dtype))
        if grows := x.rank > 1 and x.shape[0] < 3 and g.chance(0.2):
            following = g("Concat", following, x, axis=0)
        ending = g.pick("count", "counter", "data")
        limit = self.k if ending == "data" else np.array(g.between(0, 2))
        more = "going" if ending == "count" else g("Less", "step", limit)
        stacks = not grows and g.chance(0.4)
        kinds = TensorProto.INT64, TensorProto.BOOL, helper.np_dtype_to_tensor_dtype(x.dtype)
        inputs = map(
            helper.make_tensor_value_info, ("step", "going", carry.name), kinds, ((), (), None)
        )
        body = self.subgraph(start, list(inputs), [more, following, *[carry] * stacks])
        count = np.array(g.between(1, 3)) if ending == "count" or g.chance(0.5) else ""
        last = g("Loop", count, np.array(True), carry, body=body, outputs=1 + stacks)
        return last[1] if stacks else last

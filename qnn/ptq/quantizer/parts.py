"""A float graph split as the settings ask, with the statistics of each of its tensors."""

from collections.abc import Iterator

from qnn.ir import Graph, Node, Value
from qnn.op.nn.layers.recurrent import Recurrent
from qnn.ptq.profiler.histogram import Histogram
from qnn.ptq.profiler.profiles import Profile
from qnn.ptq.quantizer.ranges import bounds
from qnn.ptq.quantizer.settings import Settings
from qnn.ptq.source.decomposition import Recurrence, decompose, with_recurrences
from qnn.ptq.source.naming import REARRANGING, is_activation, kind_of, origins, tensor_keys


class Parts:
    """The nodes inside recurrences count as nodes of the graph here."""

    def __init__(self, prepared: Graph, profile: Profile, settings: Settings) -> None:
        self.profile = profile
        keys = tensor_keys(prepared)
        ops = {
            keys[node.outputs[0]]: node.op
            for node in prepared.nodes
            if node.outputs[0] in keys and not isinstance(node.op, REARRANGING)
        }
        #: The keys of the ops in `lower`, and of the recurrent layers that are kept whole.
        self.lowered = {key for key, op in ops.items() if kind_of(op) in settings.lower}
        self.recurrent = {key for key, op in ops.items() if isinstance(op, Recurrent)}
        self.lowered -= settings.in_float
        self.recurrent -= self.lowered | settings.in_float

        def split(graph: Graph, chosen: set[str], nested: bool) -> Graph:
            names, kinds = tensor_keys(graph), settings.lower if nested else ()
            return decompose(graph, lambda node: names[node.outputs[0]] in chosen, kinds)

        self.graph = split(split(prepared, self.lowered, True), self.recurrent, False)
        self.nodes = list(with_recurrences(self.graph))
        self.keys = tensor_keys(self.graph)
        self.users = self.graph.users()
        for loop in self.loops():
            self.keys |= tensor_keys(loop.body)
            self.users |= loop.body.users()
        #: The values that a loop's input stands for.
        self.feeders: dict[Value, list[Value]] = {}
        for node in self.graph.nodes:
            if isinstance(node.op, Recurrence):
                body = node.op.body
                for at, (inner, outer) in enumerate(zip(body.inputs, node.inputs, strict=True)):
                    self.feeders[inner] = [outer, *body.outputs[: node.op.carries][at : at + 1]]
                for value, root in origins(body).items():
                    if root in self.feeders:
                        self.feeders[value] = self.feeders[root]
        #: For each node, the key of the op in `prepared` that it is, or is a component of.
        self.owners: dict[Node, str] = {}
        for node in reversed(self.graph.nodes):
            own = [key for key in map(self.keys.get, node.outputs) if key and key in ops]
            readers = (self.owners[user] for x in node.outputs for user in self.users[x])
            self.owners[node] = own[0] if own else next(readers, "")
            if isinstance(node.op, Recurrence):
                self.owners |= dict.fromkeys(node.op.body.nodes, self.owners[node])
        self._estimates: dict[Value, Histogram] = {}
        for node in self.graph.nodes:
            owner = self.owners[node]
            unseen = owner in self.recurrent and f"{owner}/input_projection" not in profile.tensors
            if unseen and isinstance(node.op, Recurrence):
                self._estimates |= bounds.estimate(node, self.histogram)

    def loops(self) -> Iterator[Recurrence]:
        return (node.op for node in self.graph.nodes if isinstance(node.op, Recurrence))

    def is_component(self, node: Node) -> bool:
        owner = self.owners[node]
        return owner in self.lowered or owner in self.recurrent

    def histogram(self, value: Value) -> Histogram:
        if value.data is not None:
            return Histogram.of(value.data)
        if value in self._estimates:
            return self._estimates[value]
        if value not in self.feeders:
            return self.profile.histogram(self.keys[value])
        first, *rest = map(self.histogram, self.feeders[value])
        return first.merge(*rest) if rest else first

    def activations(self, node: Node) -> list[Value]:
        """The float operands that are not constants."""
        return [value for value in node.inputs if is_activation(value)]

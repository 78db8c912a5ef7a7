"""Charges the noise that a comparison found to the layers that added it."""

from collections.abc import Mapping

import attrs

from qnn.ir import Graph, Node, Value
from qnn.op.nn.layers.recurrent import Recurrent
from qnn.ptq.source.layers import is_layer
from qnn.ptq.source.naming import kind_of, short_name

#: An input that clips more of its values than this needs a wider range, not more bits.
_MUCH_CLIPPING = 1e-3


@attrs.frozen
class Cause:
    """A layer of the first graph that makes the second noisier."""

    #: Short enough for a line. `keep_float` takes it.
    name: str
    kind: str
    #: Of the noise that all layers add.
    share: float
    #: The option of `qnn quantize` that would remove it.
    cure: str


def find_causes(
    graph: Graph, noises: Mapping[Value, float], clipped: Mapping[Value, float]
) -> tuple[Cause, ...]:
    """`noises` has the noise over the signal of each tensor that could be compared."""
    users, added = graph.users(), dict[Node, tuple[str, float]]()
    inherited: dict[Value, float] = {}
    for node in graph.nodes:
        level = max((inherited.get(x, 0.0) for x in node.inputs), default=0.0)
        if is_layer(node) or isinstance(node.op, Recurrent):
            shown = node.outputs[0]
            while shown not in noises and users[shown]:
                shown = users[shown][0].outputs[0]
            if shown in noises:
                own = min(noises[shown], 1.0)
                added[node], level = (node.name or shown.name, own - level), own
        inherited.update(dict.fromkeys(node.outputs, level))
    guilty = {node: entry for node, entry in added.items() if entry[1] > 0}
    total, causes = sum(noise for _, noise in guilty.values()), []
    for node, (name, noise) in guilty.items():
        clips = clipped.get(node.inputs[0], 0) > _MUCH_CLIPPING
        cure = "--calibration minmax, or more data" if clips else f"--keep-float {short_name(name)}"
        causes.append(Cause(short_name(name), kind_of(node.op), noise / total, cure))
    return tuple(sorted(causes, key=lambda cause: -cause.share))

"""The options of `quantize`, checked."""

from collections.abc import Collection, Iterable, Mapping

import attrs

from qnn.errors import InputError
from qnn.ir import Graph, Op
from qnn.ir.graph import all_nodes
from qnn.op.forms import Role, role_of
from qnn.op.runtimes import ONNXRUNTIME, TFLITE
from qnn.ptq.quantizer.ranges.schema import Schema
from qnn.ptq.source.naming import REARRANGING, all_keys, as_names, kind_of, known_kinds, short_name

ARITHMETICS = (ONNXRUNTIME, TFLITE)


@attrs.frozen(kw_only=True)
class Settings:
    schema: Schema
    arithmetic: str = ONNXRUNTIME
    calibration: str
    per_channel: bool
    bias_correction: bool
    equalize: bool
    #: Whether the outputs are spared rounding, and the ops that would round one tensor twice.
    float_outputs: bool
    #: The op kinds to quantize component by component.
    lower: Collection[str]
    #: The op kinds to leave in float, which applies to the components of lowered ops too.
    float_kinds: Collection[str]
    #: The keys of the ops to leave in float, and of those to compute in 16 bits.
    in_float: frozenset[str]
    in_int16: frozenset[str]
    #: The layers that take floats, and give each token a scale as they run.
    per_token: frozenset[str] = frozenset()

    def role(self, op: Op) -> Role | None:
        return role_of(op, self.arithmetic)

    @property
    def integers_only(self) -> bool:
        """Each op that can takes integers, all of one dtype, as TFLite's kernels need."""
        return self.arithmetic == TFLITE


def choice(option: str, given: object, known: Collection[str]) -> str:
    if not isinstance(given, str) or given not in known:
        raise InputError(f"{option} is {given!r}; expected one of {', '.join(known)}")
    return given


def selected(
    option: str,
    given: Iterable[str] | None,
    source: Graph,
    prepared: Graph,
    invented: Mapping[str, str],
) -> frozenset[str]:
    """The keys of the ops in `prepared` that a list of op kinds and node names means."""
    keys, kinds = all_keys(prepared), known_kinds(source)
    meanings: dict[str, set[str]] = {}
    by_kind: dict[str, set[str]] = {}
    for node in all_nodes(prepared):
        key = keys.get(node.outputs[0])
        own = set() if key is None or isinstance(node.op, REARRANGING) else {key}
        # A file may name a layer only by the result of its activation function.
        for name in (*(x.name for x in node.outputs), *own, *map(invented.get, own)):
            meanings.setdefault(name or "", set()).update(own)
        by_kind.setdefault(kind_of(node.op), set()).update(own)
    users = source.users()
    for node in reversed(source.nodes):
        # A layer that a batch norm was folded into goes by the name of the latter.
        if node.name not in meanings:
            heirs = (meanings.get(user.name, ()) for user in users[node.outputs[0]][:1])
            meanings[node.name] = set(next(heirs, ()))
    meanings |= {
        alias: {key for name in (alias, *names) for key in meanings.get(name, ())}
        for alias, names in source.aliases.items()
    }
    for name in list(meanings):
        meanings.setdefault(short_name(name), set()).update(meanings[name])
    chosen: set[str] = set()
    for name in as_names(option, given):
        if not name or (name not in meanings and name.lower() not in kinds):
            raise InputError(
                f"{option}: {name!r} is neither a node's name nor an op kind; "
                f"the kinds are {', '.join(sorted(kinds))}"
            )
        chosen.update(meanings.get(name, ()), by_kind.get(name.lower(), ()))
    return frozenset(chosen)

"""Checks that a profile is of a model, and fills in what one of version 1 calls otherwise."""

import attrs

from qnn.ir import Graph, Value
from qnn.op import nn
from qnn.op.prim.movement import Movement
from qnn.ptq import doubts
from qnn.ptq.profiler.histogram import Histogram
from qnn.ptq.profiler.profiles import Profile
from qnn.ptq.source.layers import checksums, with_half_weights
from qnn.ptq.source.naming import tensor_keys

#: In a profile of version 1, a file's operator may consist of other steps than these ops do.
_RESPELLED = (nn.Dft, nn.Conv3d, nn.Conv3dTranspose, nn.ScatterND)


def matched(profile: Profile, source: Graph, prepared: Graph) -> tuple[Profile, set[str]]:
    """The profile with every tensor of `prepared`, and the keys of the ops that it cannot serve."""
    profile, unknown = _with_moved_tensors(profile, prepared), set[str]()
    for owner in _respelled(source) if _is_version_1(profile) else ():
        profile, keys = _without_steps(profile, prepared, owner)
        unknown |= keys
    _require_same_model(prepared, profile)
    for key in tensor_keys(prepared).values():
        profile.histogram(key)
    if layers := sorted(unknown & profile.checksums.keys()):
        doubts.warn(
            f"the profile is of version 1, which does not describe {layers[0]!r}, so that stays "
            "in float; profile again to quantize it"
        )
    return profile, unknown


def _is_version_1(profile: Profile) -> bool:
    return not any(each.squares for each in profile.channels.values())


def _respelled(source: Graph) -> list[str]:
    """The names of the results of the file's operators that hold an op in _RESPELLED."""
    owners, found = dict[Value, str](), list[str]()
    for node in reversed(source.nodes):
        owner = node.name or owners.get(node.outputs[0], "")
        owners.update(dict.fromkeys(node.inputs, owner))
        found += [owner] if owner and isinstance(node.op, _RESPELLED) else []
    return list(dict.fromkeys(found))


def _without_steps(profile: Profile, prepared: Graph, owner: str) -> tuple[Profile, set[str]]:
    """Unless the profile knows the steps of this operator, stand in for them, and list them."""

    def is_step(key: str) -> bool:
        return key == owner or key.startswith(f"{owner}/")

    keys = set(filter(is_step, tensor_keys(prepared).values()))
    ours = {key: crc for key, crc in checksums(prepared).items() if is_step(key)}
    others = {key: crc for key, crc in profile.checksums.items() if not is_step(key)}
    seen = [each for key, each in profile.tensors.items() if is_step(key)]
    if not seen or (keys <= profile.tensors.keys() and others | ours == profile.checksums):
        return profile, set()
    # Only the operator's result can be read as integers.
    stand_in = profile.tensors.get(owner, seen[0])
    tensors = {**profile.tensors, **dict.fromkeys(keys, stand_in)}
    channels = {key: each for key, each in profile.channels.items() if not is_step(key)}
    return attrs.evolve(profile, tensors=tensors, channels=channels, checksums=others | ours), keys


def _require_same_model(prepared: Graph, profile: Profile) -> None:
    # A profile may leave out what bodies hold, which then stays in float.
    outer = {*tensor_keys(prepared).values(), *profile.checksums}
    sums = {key: crc for key, crc in checksums(prepared).items() if key in outer}
    differing = [key for key, crc in sums.items() if profile.checksums.get(key, crc) != crc]
    # Version 1 took weights as they were before a cast to 16 bits.
    if differing and _is_version_1(profile) and with_half_weights(prepared).issuperset(differing):
        profile.require_weights(sums | {key: profile.checksums[key] for key in differing})
        doubts.warn(
            "the profile is of version 1, which cannot tell whether the 16-bit weights of "
            f"{differing[0]!r} are this model's; profile again if they may not be"
        )
    else:
        profile.require_weights(sums)


def _with_moved_tensors(profile: Profile, prepared: Graph) -> Profile:
    """Give a tensor that the profile lacks the values that it is moved from.

    The steps within one of a file's operators may have had other names when it was made.
    """
    keys, tensors = tensor_keys(prepared), dict(profile.tensors)
    for node in prepared.nodes:
        key = keys.get(node.outputs[0])
        if key and key not in tensors and isinstance(node.op, Movement | nn.UpdateCache):
            sources = [x for x in node.inputs if x.dtype == node.outputs[0].dtype]
            if all(x.data is not None or keys[x] in tensors for x in sources):
                first, *rest = (
                    tensors[keys[x]] if x.data is None else Histogram.of(x.data) for x in sources
                )
                tensors[key] = first.merge(*rest) if rest else first
    return attrs.evolve(profile, tensors=tensors)

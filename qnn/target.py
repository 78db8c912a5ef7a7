"""The registry of targets. The built-in ones are defined in `codegen/target`, a file a family."""

import re
from collections.abc import Callable
from typing import Any

import attrs

from qnn import plugins, triples
from qnn.errors import TargetError


def _strings(given: Any) -> tuple[str, ...]:
    if isinstance(given, str) or not all(isinstance(each, str) for each in given):
        raise TargetError(f"a target was given {given!r}; expected a tuple of strings")
    return tuple(given)


@attrs.frozen(kw_only=True)
class Target:
    """CPUs that one set of kernels serves. Entries may share a name if their triples differ."""

    name: str
    #: With none, the code is portable, and serves whichever CPU qnn itself runs on.
    triples: tuple[str, ...] = attrs.field(default=(), converter=_strings)
    #: The subclass of `Isa` that has the dot steps.
    isa: Callable[["Target"], Any]
    #: LLVM's name for the CPU, whose scheduling model it then uses.
    cpu: str = ""
    #: LLVM's names for what a CPU must have to run the code.
    features: tuple[str, ...] = attrs.field(default=(), converter=_strings)
    #: Other changes to what LLVM assumes of `cpu`, each with its sign.
    options: tuple[str, ...] = attrs.field(default=(), converter=_strings)
    #: LLVM's name for the calling convention, where the triple does not settle it.
    abi: str = ""
    vector_bytes: int = 16
    registers: int = 16
    pointer_bytes: int = 8
    #: The data caches of one core, which tiles and blocks of weights are sized for.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 1 << 20
    #: Whether float additions have ports of their own, beside those of the multiply-adds.
    spare_adders: bool = False
    #: For a microcontroller: memory is scarcer than time, and 8-bit data is never widened.
    small: bool = False
    #: Whether `qnn.build` takes it for these triples when no target is named.
    default: bool = False
    #: Emit this target's tiling and packing with portable IR in place of its own instructions.
    portable: bool = False

    @property
    def lanes(self) -> int:
        """The number of 32-bit elements in a vector."""
        return self.vector_bytes // 4

    def twin(self) -> "Target":
        """The portable twin, which any host can run."""
        return attrs.evolve(self, triples=(), pointer_bytes=8, portable=True)

    def serves(self, triple: str) -> bool:
        return triples.platform_of(triple) in map(triples.platform_of, self.triples)

    @property
    def architectures(self) -> list[str]:
        return list(dict.fromkeys(map(triples.architecture_of, self.triples)))


_TARGETS: list[Target] = []


def define_target(target: Target, *, before: str = "generic") -> Target:
    """Register a target, as better than the one named `before`: "native" is the best that runs."""
    _check(target)
    if before != "generic" and all(other.name != before for other in _TARGETS):
        find_target(before)  # another plug-in may define it
    for other in _TARGETS:
        overlap = any(map(other.serves, target.triples)) or not (other.triples or target.triples)
        if other.name == target.name and overlap:
            raise TargetError(f"the target {target.name!r} is already defined for these triples")
    names = [other.name for other in _TARGETS]
    last = target.name == before or before not in names
    _TARGETS.insert(len(names) if last else names.index(before), target)
    return target


def _check(target: Target) -> None:
    if not isinstance(target, Target):
        raise TargetError(f"define_target: {target!r} is not a Target")
    name, sizes = target.name, (target.registers, target.l1_bytes, target.l2_bytes)
    demands = {
        "a name of letters, digits and _.-, other than 'native'": isinstance(name, str)
        and re.fullmatch(r"[\w.-]+", name, re.ASCII)
        and name != "native",
        "a subclass of Isa as its isa": isinstance(target.isa, type)
        and hasattr(target.isa, "step_for"),
        "vector_bytes of 4, 8, 16, 32 or 64": target.vector_bytes in (4, 8, 16, 32, 64),
        "pointer_bytes of 4 or 8": target.pointer_bytes in (4, 8),
        "at least 4 registers and bytes of cache": all(
            isinstance(size, int) and size >= 4 for size in sizes
        ),
        "features without a sign": not any(each[:1] in "+-" for each in target.features),
        "options that start with + or -": all(each[:1] in ("+", "-") for each in target.options),
    }
    for demand, met in demands.items():
        if not met:
            raise TargetError(f"the target {name!r} must have {demand}")


def registered_targets() -> list[Target]:
    """Every entry, best first."""
    plugins.load()
    return list(_TARGETS)


def target_names() -> list[str]:
    return list(dict.fromkeys(target.name for target in registered_targets()))


def find_target(name: str, triple: str | None = None) -> Target:
    """Return the entry of this name that serves `triple`, or else the name's first."""
    named = [target for target in registered_targets() if target.name == name]
    if not named:
        names = ", ".join(target_names())
        raise TargetError(f"the target {name!r} is unknown; expected one of {names}")
    if triple is None:
        return named[0]
    offered = targets_for(triple)
    if found := [target for target in offered if target.name == name]:
        return found[0]
    architectures = dict.fromkeys(each for target in named for each in target.architectures)
    raise TargetError(
        f"the target {name!r} is for {', '.join(architectures) or 'the host'}, and the triple "
        f"{triple!r} takes {', '.join(target.name for target in offered)}"
    )


def targets_for(triple: str) -> list[Target]:
    """Best first. Only triples that a target lists reach LLVM, which aborts on some others."""
    targets = registered_targets()
    if found := [target for target in targets if target.serves(triple)]:
        return found
    listed = dict.fromkeys(each for target in targets for each in target.triples)
    architecture = triples.architecture_of(triple)
    near = [each for each in listed if triples.architecture_of(each) == architecture]
    firsts = {triples.architecture_of(each): each for each in reversed(listed)}
    raise TargetError(
        f"cannot build for the triple {triple!r}; "
        f"expected one such as {', '.join(near or sorted(firsts.values()))}"
    )


def default_target(triple: str) -> Target:
    """The best that calls itself the default, or else the one that asks least of the CPU."""
    offered = targets_for(triple)
    return next((target for target in offered if target.default), offered[-1])

"""The targets, as data."""

import attrs

from qnn.errors import TargetError


@attrs.frozen
class Target:
    """A family of CPUs that one set of kernels serves."""

    name: str
    #: "x86_64", "aarch64", or "" for any.
    architecture: str
    #: The LLVM features that the kernels need.
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    #: Emit this target's tiling and packing with portable IR in place of its own instructions.
    portable: bool = False
    #: For a microcontroller: tiles fit its scalar registers, and 8-bit data is never widened.
    small: bool = False

    @property
    def lanes(self) -> int:
        """The number of 32-bit elements in a vector."""
        return self.vector_bytes // 4

    def twin(self) -> "Target":
        """The portable twin, which any host can run."""
        return attrs.evolve(self, architecture="", features=(), portable=True)

    def for_microcontroller(self) -> "Target":
        return attrs.evolve(self, vector_bytes=8, registers=6, small=True)


_AVX2 = ("avx2", "fma", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

#: Best first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512vnni", "x86_64", (*_AVX512, "avx512vnni"), 64, 32),
        # Second until it has been tested on hardware, so that "native" does not pick it.
        Target("amx", "x86_64", (*_AVX512, "avx512vnni", "amx-tile", "amx-int8"), 64, 32),
        Target("avxvnni", "x86_64", (*_AVX2, "avxvnni"), 32, 16),
        Target("avx512", "x86_64", _AVX512, 64, 32),
        Target("avx2", "x86_64", _AVX2, 32, 16),
        Target("i8mm", "aarch64", ("neon", "dotprod", "i8mm"), 16, 32),
        Target("neondot", "aarch64", ("neon", "dotprod"), 16, 32),
        Target("neon", "aarch64", ("neon",), 16, 32),
        Target("generic", "", (), 16, 16),
    )
}


def find_target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise TargetError(f"the target {name!r} is unknown; expected one of {', '.join(TARGETS)}")
    return TARGETS[name]

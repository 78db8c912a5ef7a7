"""What LLVM is told about the processor that it compiles for."""

import attrs

from qnn.errors import TargetError
from qnn.target import Target

_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}

# A level brings LLVM's scheduling model and tuning for that generation. Every CPU with the
# feature that selects a level has the rest of it too, but a hypervisor might hide some.
_LEVEL_3 = ("avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_LEVEL_4 = (*_LEVEL_3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

#: For each Cortex-M architecture: its usual core, and that core's floating-point unit.
CORTEX_M = {
    "thumbv6m": ("cortex-m0", None),
    "thumbv7m": ("cortex-m3", None),
    "thumbv7em": ("cortex-m4", "vfp4d16sp"),
    "thumbv8m.base": ("cortex-m23", None),
    "thumbv8m.main": ("cortex-m33", "fp-armv8d16sp"),
}


def architecture_of(triple: str) -> str:
    name = triple.partition("-")[0]
    return _ALIASES.get(name, name)


@attrs.frozen
class Machine:
    triple: str
    cpu: str
    #: The features that a processor must have to run the code.
    requires: tuple[str, ...] = ()
    #: Changes to what LLVM assumes of `cpu`, each with its sign.
    options: tuple[str, ...] = ()
    #: Whether the linker may put sections and imports any distance apart.
    scattered: bool = False

    @staticmethod
    def of(target: Target, triple: str) -> "Machine":
        architecture = architecture_of(triple)
        if target.architecture not in ("", architecture):
            raise TargetError(
                f"the target {target.name!r} is for {target.architecture}, and the triple "
                f"{triple!r} is for {architecture}"
            )
        if architecture == "x86_64":
            return _x86(target, triple)
        if architecture in CORTEX_M:
            return _cortex_m(target, triple)
        if architecture == "armv7":
            # Its NEON flushes tiny floats to zero, which would change results.
            return Machine(triple, "", ("vfp3d16",), options=("-neon", "-d32"))
        return Machine(triple, "", target.features)

    def for_jit(self) -> "Machine":
        """The same processor, for code that is linked into this process."""
        if "windows" not in self.triple:
            return self
        # There llvmlite has only LLVM's older linker, which aborts on COFF's 32-bit offsets if
        # sections lie far apart. ELF objects keep Windows's calling convention and stack probes.
        return attrs.evolve(self, triple=f"{self.triple}-elf", scattered=True)

    @property
    def features(self) -> str:
        """The features as LLVM spells them."""
        return ",".join([*(f"+{f}" for f in self.requires), *self.options])

    @property
    def bare_metal(self) -> bool:
        return "none" in self.triple.split("-")[1:] and "linux" not in self.triple


def _x86(target: Target, triple: str) -> Machine:
    # Otherwise LLVM may split vpdpwssd in two, for a latency that the tiles already hide.
    options = ("+fast-dpwssd",)
    if "avx512f" in target.features:
        requires = tuple(dict.fromkeys((*_LEVEL_4, *target.features)))
        return Machine(triple, "x86-64-v4", requires, (*options, "-prefer-256-bit"))
    if "avx2" in target.features:
        return Machine(
            triple, "x86-64-v3", tuple(dict.fromkeys((*_LEVEL_3, *target.features))), options
        )
    return Machine(triple, "x86-64", target.features)


def _cortex_m(target: Target, triple: str) -> Machine:
    cpu, unit = CORTEX_M[architecture_of(triple)]
    # LLVM's Cortex-M33 has the DSP extension, which a chip may leave out.
    options = ("-dsp",) if cpu == "cortex-m33" and "dsp" not in target.features else ()
    if not triple.endswith("hf"):
        aligned_only = ("+strict-align",) if cpu in ("cortex-m0", "cortex-m23") else ()
        return Machine(triple, cpu, options=("-fpregs", *aligned_only, *options))
    if unit is None:
        raise TargetError(f"{triple} asks for hardware floats, and a {cpu} has none")
    return Machine(triple, cpu, (unit,), options)

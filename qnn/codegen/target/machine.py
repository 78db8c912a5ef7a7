"""What LLVM is told about the processor that it compiles for."""

import attrs

from qnn.target import Target


@attrs.frozen
class Machine:
    triple: str
    cpu: str
    #: The features that a processor must have to run the code.
    requires: tuple[str, ...] = ()
    #: Changes to what LLVM assumes of `cpu`, each with its sign.
    options: tuple[str, ...] = ()
    abi: str = ""
    #: Whether the linker may put sections and imports any distance apart.
    scattered: bool = False

    @staticmethod
    def of(target: Target, triple: str) -> "Machine":
        return Machine(triple, target.cpu, target.features, target.options, target.abi)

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
        if self.triple.startswith("wasm"):
            return True
        return "none" in self.triple.split("-")[1:] and "linux" not in self.triple

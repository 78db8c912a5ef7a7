"""Arm's microcontrollers."""

from typing import NamedTuple

import attrs

from qnn.codegen.target.cortex_m.dsp import Dsp
from qnn.codegen.target.cortex_m.helium import Helium
from qnn.codegen.target.cortex_m.plain import Thumb1, Thumb2
from qnn.codegen.target.isa import SCALAR
from qnn.target import Target, define_target


class Core(NamedTuple):
    cpu: str
    #: The smallest floating-point unit that it can have.
    float_unit: str | None = None
    options: tuple[str, ...] = ()


#: The usual core of each architecture.
_CORES = {
    "thumbv6m": Core("cortex-m0", options=("+strict-align",)),
    "thumbv7m": Core("cortex-m3"),
    "thumbv7em": Core("cortex-m4", "vfp4d16sp"),
    "thumbv8m.base": Core("cortex-m23", options=("+strict-align",)),
    # LLVM's Cortex-M33 has the DSP extension, which a chip may leave out.
    "thumbv8m.main": Core("cortex-m33", "fp-armv8d16sp", ("-dsp",)),
    "thumbv8.1m.main": Core("cortex-m55", "fp-armv8d16sp", ("-dsp", "-mve", "-mve.fp", "-fp64")),
}


def _define(target: Target, architecture: str) -> None:
    """Define a target on an architecture, with floats in software and, if it can, in hardware."""
    cpu, float_unit, options = _CORES[architecture]
    options = (*(each for each in options if each[1:] not in target.features), *target.options)
    target = attrs.evolve(target, cpu=cpu, options=options)
    triple = f"{architecture}-none-eabi"
    # Helium's vectors lie in the registers of the floating-point unit.
    no_floats = "-vfp2sp" if "mve" in target.features else "-fpregs"
    define_target(attrs.evolve(target, triples=(triple,), options=(no_floats, *options)))
    if float_unit:
        features = (float_unit, *target.features)
        define_target(attrs.evolve(target, triples=(f"{triple}hf",), features=features))


_DSP = attrs.evolve(SCALAR, name="dsp", isa=Dsp, features=("dsp",))
_HELIUM = attrs.evolve(
    SCALAR, name="helium", isa=Helium, features=("dsp", "mve"), vector_bytes=16, registers=8
)

_define(attrs.evolve(_HELIUM, default=True), "thumbv8.1m.main")
_define(attrs.evolve(_DSP, default=True), "thumbv7em")
_define(_DSP, "thumbv8m.main")
_define(_DSP, "thumbv8.1m.main")
for _architecture in _CORES:
    _plain = Thumb1 if _architecture in ("thumbv6m", "thumbv8m.base") else Thumb2
    _define(attrs.evolve(SCALAR, isa=_plain), _architecture)

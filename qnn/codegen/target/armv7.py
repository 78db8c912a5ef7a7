"""32-bit Arm application processors.

Their NEON flushes tiny floats to zero, so floats go through the scalar unit, which does not.
"""

import attrs

from qnn.codegen.llvm.text import Function, Vec, like
from qnn.codegen.target.isa import Isa
from qnn.codegen.target.neon import LaneStep, Neon
from qnn.dtypes import BOOL, FLOAT32, INT16, INT32, DType
from qnn.target import Target, define_target

_NAMES = {
    "smull": "vmulls",
    "sqrdmulh": "vqrdmulh",
    "srshl": "vrshifts",
    "sqxtn": "vqmovns",
    "sqxtun": "vqmovnsu",
}


class _ScalarFloats(Function):
    """Splits float32 arithmetic into lanes, since LLVM would give whole vectors to NEON."""

    def __init__(self) -> None:
        super().__init__(4)
        self._integers: set[str] = set()
        #: The factors of each product of a converted integer.
        self.scaled: dict[str, tuple[Vec, Vec | float]] = {}

    def convert(self, opcode: str, x: Vec, dtype: DType) -> Vec:
        result = super().convert(opcode, x, dtype)
        if opcode == "sitofp":
            self._integers.add(result.ref)
        return result

    def flushing(self, opcode: str, x: Vec, y: Vec | float) -> Vec:
        return super().binary(opcode, x, y)

    def binary(self, opcode: str, x: Vec, y: Vec | float) -> Vec:
        if x.dtype != FLOAT32:
            return super().binary(opcode, x, y)
        right = y if isinstance(y, Vec) else like(x, y)
        result = Vec("poison", BOOL if opcode.startswith("fcmp") else FLOAT32, x.lanes)
        for lane in range(x.lanes):
            one = self.pure(f"{opcode} float {self.extract(x, lane)}, {self.extract(right, lane)}")
            result = self.insert(result, one, lane)
        if opcode == "fmul" and x.ref in self._integers:
            self.scaled[result.ref] = (x, y)
        return result


class Armv7(Neon):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        # Only the first four registers can give a lane to a 16-bit multiply.
        self.word_step = LaneStep(INT16, INT16, INT32, 1, self.word_step.emit, span=4)

    def function(self) -> Function:
        return _ScalarFloats()

    def call(self, fn: Function, name: str, dtype: DType, lanes: int, *operands: Vec) -> Vec:
        suffix = Vec("", dtype, lanes).suffix
        return fn.call(f"llvm.arm.neon.{_NAMES[name]}.{suffix}", dtype, lanes, *operands)

    def add_pairs(self, fn: Function, total: Vec, partial: Vec) -> Vec:
        return fn.call("llvm.arm.neon.vpadals.v4i32.v8i16", INT32, 4, total, partial)

    def nearest_int(self, fn: Function, x: Vec) -> Vec:
        """NEON may do this, and scale an integer for it: whatever it flushes rounds to zero."""
        if x.dtype != FLOAT32 or not isinstance(fn, _ScalarFloats):
            return super().nearest_int(fn, x)
        x = fn.flushing("fmul", *fn.scaled[x.ref]) if x.ref in fn.scaled else x
        whole = fn.intrinsic("copysign", like(x, 2.0**23), x)
        rounded = fn.flushing("fsub", fn.flushing("fadd", x, whole), whole)
        small = fn.flushing("fcmp olt", fn.intrinsic("fabs", x), 2.0**23)._replace(dtype=BOOL)
        return fn.convert("fptosi", fn.select(small, rounded, x), INT32)


_SYSTEMS = ("linux-gnueabihf", "linux-musleabihf")
_GENERIC = Target(
    name="generic",
    triples=tuple(f"armv7-{system}" for system in _SYSTEMS),
    isa=Isa,
    features=("vfp3d16",),
    options=("-neon", "-d32"),
    pointer_bytes=4,
)
_NEON = attrs.evolve(_GENERIC, name="neon", isa=Armv7, features=("vfp3", "neon"), options=())

define_target(_NEON)
define_target(_GENERIC)
# Android demands NEON.
define_target(attrs.evolve(_NEON, triples=("armv7-linux-androideabi",), default=True))
define_target(attrs.evolve(_GENERIC, triples=("armv7-linux-androideabi",)))

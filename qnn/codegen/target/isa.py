"""What kernels ask of an instruction set, in portable IR.

A target overrides the methods that it has instructions for. Its portable twin keeps its geometry
and its dot steps, and overrides nothing.
"""

import enum
from collections.abc import Sequence

from qnn import dtypes
from qnn.codegen.llvm.text import Function, Pointer, Vec, like, splat
from qnn.codegen.target.amx import MatrixUnit
from qnn.codegen.target.steps import ChainStep, DotStep, portable_dot
from qnn.codegen.target.strips import StripDots
from qnn.dtypes import FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, DType
from qnn.errors import TargetError
from qnn.target import Target, define_target


class TowardZero(enum.Enum):
    """How a float multiply-add can round toward zero, which makes float rescales worth proving."""

    UNAVAILABLE = enum.auto()
    BY_INSTRUCTION = enum.auto()
    #: For a whole kernel, so only in one with no other float arithmetic.
    BY_MODE = enum.auto()
    #: It cannot, but float64 vectors have the bits to spare, and beat 64-bit products.
    IN_FLOAT64 = enum.auto()
    #: It cannot, but one instruction gives the high word of a product.
    IN_WORDS = enum.auto()


class Isa:
    """The dot steps of a target, what they cost, and its other instructions."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lanes = target.lanes
        #: Vector instructions a cycle, and what a load into a register counts among them.
        self.ports, self.load_cost = 2.0, 0.25
        self.toward_zero = TowardZero.UNAVAILABLE
        #: Whether `multiply_rounding` and `shift_rounding` are cheap enough to use as they are.
        self.rounds_integers = False
        self.matrix_unit: type[MatrixUnit] | None = None
        self.strip_dots: type[StripDots] | None = None
        #: Whether `narrow` beats narrowing each vector as it is stored.
        self.narrows_together = True
        #: Off where memory is scarcer than time: it multiplies the size of weights.
        self.winograd = False
        #: What LLVM is told of each kernel's function.
        self.kernel_attributes: tuple[str, ...] = ()
        #: Whether `byte_pairs` is cheap enough to use in an inner loop.
        self.pairs_bytes = False
        #: Sums four 8-bit products a lane without saturating, if the target can.
        self.byte_step: DotStep | None = None
        #: The 8-bit steps for constant matrices. Each is faster than the one before, and takes
        #: smaller weights. With none, `byte_step` serves.
        self.matrix_steps: tuple[DotStep, ...] = ()
        self.word_step = DotStep(INT16, INT16, INT32, 2, portable_dot, 2, 1)
        self.float_step = DotStep(FLOAT32, FLOAT32, FLOAT32, 1, portable_dot, 2, 1)
        #: For large float products, if adders would otherwise idle beside the multipliers.
        self.paired_step: DotStep | None = None

    def finish(self) -> None:
        """Refuse a step that the kernels would feed the wrong types, and fill in defaults."""
        bytes_ = {(INT8, INT8, INT32), (UINT8, INT8, INT32)}
        roles = [
            ("word_step", self.word_step, {(INT16, INT16, INT32)}),
            ("float_step", self.float_step, {(FLOAT32, FLOAT32, FLOAT32)}),
            *(("byte_step", step, bytes_) for step in [self.byte_step] if step),
            *(("matrix_steps", step, bytes_) for step in self.matrix_steps),
        ]
        for role, step, allowed in roles:
            fits = isinstance(step, DotStep) and (step.x, step.w, step.total) in allowed
            if not fits or step.word_bytes not in (1, 2, 4, 8):
                types = " or ".join(sorted(", ".join(map(str, each)) for each in allowed))
                raise TargetError(
                    f"the {role} of the target {self.target.name!r} must be a DotStep of "
                    f"{types}, with 1, 2, 4 or 8 bytes of x a lane"
                )
        if self.byte_step and not self.matrix_steps:
            self.matrix_steps = (self.byte_step,)

    def twin(self) -> "Isa":
        """The same numbers and steps, with none of the overrides."""

        def portable(value: object) -> object:
            if isinstance(value, tuple):
                return tuple(map(portable, value))
            return value.twin() if isinstance(value, DotStep) else value

        twin = Isa(self.target)
        vars(twin).update({name: portable(getattr(self, name)) for name in vars(twin)})
        if self.toward_zero is TowardZero.BY_MODE:
            twin.toward_zero = TowardZero.BY_INSTRUCTION
        twin.matrix_unit = self.matrix_unit and MatrixUnit
        twin.strip_dots, twin.kernel_attributes = None, ()
        return twin

    def function(self) -> Function:
        return Function(self.target.pointer_bytes)

    @property
    def register_lanes(self) -> int:
        """Vectors of eight bytes are really pairs of scalar registers."""
        return 1 if self.target.vector_bytes <= 8 else self.lanes

    @property
    def stored_bytes(self) -> DType | None:
        """The 8-bit dtype that the dot steps take x in, if there are any."""
        return self.matrix_steps[0].x if self.matrix_steps else None

    @property
    def saturating_step(self) -> ChainStep | None:
        """The 8-bit step, if it adds pairs of products in 16 bits, which may not hold them."""
        step = self.matrix_steps[0] if self.matrix_steps else None
        return step if isinstance(step, ChainStep) and step.x == UINT8 else None

    def step_for(self, weights: DType) -> DotStep:
        """The plain step that multiplies by legalized weights of this dtype."""
        if weights == INT8 and self.byte_step:
            return self.byte_step
        if weights in (INT16, FLOAT32):
            return self.word_step if weights == INT16 else self.float_step
        return DotStep(weights, weights, weights, 1, portable_dot, 3, 1)

    def rounding_toward_zero(self, fn: Function, call: str) -> None:
        """Emit `call`, with float results rounded toward zero meanwhile."""
        raise NotImplementedError

    def pinned(self, fn: Function, total: Vec) -> Vec:
        """A running sum, computed here. LLVM may otherwise regroup a tile's adds, and spill."""
        return total

    def dot_pair(self, fn: Function, total: Vec, x: Vec, w: Vec) -> Vec:
        """Add to each int32 lane the products of two neighbouring int16."""
        native = total.lanes == self.lanes and self.word_step.depth == 2
        return (self.word_step.emit if native else portable_dot)(fn, total, x, w)

    def byte_pairs(self, fn: Function, first: Pointer, second: Pointer) -> Vec:
        """Load a uint8 for each lane from both places, as its two int16."""
        rows = [fn.load(place, UINT8, self.lanes) for place in (first, second)]
        return fn.resize(fn.concat(self.interleave(fn, rows)), INT16)

    def multiply_high(self, fn: Function, x: Vec, y: Vec, addend: Vec, shift: int) -> Vec:
        """The low word of (x * y + addend) >> shift: int32 x and y, int64 addend, shift <= 32."""
        total = fn.binary("add", fn.binary("mul", fn.resize(x, INT64), fn.resize(y, INT64)), addend)
        return fn.resize(fn.binary("lshr", total, shift), INT32)

    def high_word(self, fn: Function, x: Vec, y: Vec, z: Vec, doubled: bool, rounded: bool) -> Vec:
        """z plus the high word of x * y, or of 2x * y, rounded to nearest or else down."""
        addend = fn.binary("shl", fn.resize(z, INT64), 32)
        addend = fn.binary("or", addend, 2**31) if rounded else addend
        return self.multiply_high(fn, fn.binary("add", x, x) if doubled else x, y, addend, 32)

    def multiply_rounding(self, fn: Function, x: Vec, y: Vec) -> Vec:
        """The high half of 2 * x * y, ties up. The one product that overflows may wrap."""
        if x.dtype == INT32:
            return self.multiply_high(fn, x, y, splat(2**30, INT64, x.lanes), 31)
        product = fn.binary("mul", fn.resize(x, INT32), fn.resize(y, INT32))
        halves = fn.binary("add", fn.binary("lshr", product, 14), 1)
        return fn.resize(fn.binary("lshr", halves, 1), INT16)

    def shift_rounding(self, fn: Function, x: Vec, count: Vec, plain: bool) -> Vec:
        """Shift right, ties away from zero. `plain` rules out a count of 0 and the least x."""
        # The magnitude plus a half fits the unsigned type.
        half = fn.binary("lshr", fn.binary("shl", like(count, 1), count), 1)
        size = fn.binary("lshr", fn.binary("add", fn.intrinsic("abs", x, "i1 false"), half), count)
        return fn.select(fn.compare("slt", x, 0), fn.binary("sub", like(x, 0), size), size)

    def narrow(self, fn: Function, parts: Sequence[Vec], dtype: DType) -> Vec:
        """Saturate up to a register's worth of int32 vectors to `dtype`, end to end."""
        return fn.resize(fn.clamp(fn.concat(parts), *dtypes.int_range(dtype)), dtype)

    def interleave(self, fn: Function, rows: Sequence[Vec]) -> list[Vec]:
        """Zip the rows' elements, and return the result in as many vectors."""
        count, length = len(rows), rows[0].lanes
        if count != 4 or length != 4 * self.lanes or rows[0].dtype.itemsize != 1:
            joined = fn.concat(rows)
            order = [row * length + lane for lane in range(length) for row in range(count)]
            return [
                fn.shuffle(joined, order[at : at + length]) for at in range(0, len(order), length)
            ]
        # Unpacking works within 128-bit blocks, so first deal each row's words out to the blocks.
        blocks = self.lanes // 4
        order = [part * blocks + block for block in range(blocks) for part in range(4)]
        a, b, c, d = (
            fn.bitcast(fn.shuffle(fn.bitcast(row, INT32), order), row.dtype) for row in rows
        )
        quads = []
        for top, bottom in zip(fn.zip_blocks(a, b, 16), fn.zip_blocks(c, d, 16), strict=True):
            quads += fn.zip_blocks(fn.bitcast(top, INT16), fn.bitcast(bottom, INT16), 8)
        return [fn.bitcast(quad, a.dtype) for quad in quads]

    def round(self, fn: Function, x: Vec, mode: str) -> Vec:
        """Round to `even`, `floor`, `ceil` or `trunc`, without the C library."""
        size = fn.intrinsic("fabs", x)
        whole = 2.0 ** (23 if x.dtype == FLOAT32 else 52)
        nearest = fn.binary("fsub", fn.binary("fadd", size, whole), whole)
        nearest = fn.select(fn.compare("olt", size, whole), nearest, size)
        if mode == "trunc":
            above = fn.compare("ogt", nearest, size)
            nearest = fn.select(above, fn.binary("fsub", nearest, 1), nearest)
        elif mode != "even":
            nearest = fn.intrinsic("copysign", nearest, x)
            past = fn.compare("ogt" if mode == "floor" else "olt", nearest, x)
            stepped = fn.binary("fsub" if mode == "floor" else "fadd", nearest, 1)
            nearest = fn.select(past, stepped, nearest)
        return fn.intrinsic("copysign", nearest, x)

    def nearest_int(self, fn: Function, x: Vec) -> Vec:
        """Round floats that int32 holds, ties to even."""
        return fn.convert("fptosi", self.round(fn, x, "even"), INT32)

    def widen_halves(self, fn: Function, bits: Vec) -> Vec:
        """float32 from the bits of float16."""
        words = fn.resize(bits, INT32)
        size = fn.binary("and", words, 0x7FFF)
        special = fn.compare("sge", size, 0x7C00)
        bias = fn.select(special, like(size, 224 << 23), like(size, 112 << 23))
        normal = fn.binary("add", fn.binary("shl", size, 13), bias)
        tiny = fn.bitcast(fn.binary("fmul", fn.convert("sitofp", size, FLOAT32), 2.0**-24), INT32)
        sign = fn.binary("shl", fn.binary("and", words, 0x8000), 16)
        found = fn.select(fn.compare("slt", size, 0x400), tiny, normal)
        return fn.bitcast(fn.binary("or", found, sign), FLOAT32)

    def narrow_to_halves(self, fn: Function, x: Vec) -> Vec:
        """The bits of the nearest float16, ties to even."""
        bits = fn.bitcast(x, INT32)
        size = fn.binary("and", bits, 0x7FFFFFFF)
        odd = fn.binary("and", fn.binary("lshr", size, 13), 1)
        rounded = fn.binary("add", fn.binary("add", size, 0xFFF - (112 << 23)), odd)
        # Beside one half, a float32 counts in the steps of a subnormal float16.
        shifted = fn.bitcast(fn.binary("fadd", fn.bitcast(size, FLOAT32), 0.5), INT32)
        normal, tiny = fn.binary("lshr", rounded, 13), fn.binary("and", shifted, 0x7FF)
        huge = fn.select(fn.compare("sgt", size, 255 << 23), like(size, 0x7E00), like(size, 0x7C00))
        half = fn.select(fn.compare("slt", size, 113 << 23), tiny, normal)
        half = fn.select(fn.compare("slt", size, 143 << 23), half, huge)
        sign = fn.binary("and", fn.binary("lshr", bits, 16), 0x8000)
        return fn.resize(fn.binary("or", half, sign), INT16)

    def fma(self, fn: Function, x: Vec, y: Vec, z: Vec) -> Vec:
        return fn.convert("fptrunc", _sum_rounded_to_odd(fn, x, y, z), FLOAT32)

    def truncated_fma(self, fn: Function, x: Vec, y: Vec, z: Vec) -> Vec:
        """The integer part of the exact x * y + z, for float32 operands, wherever under 2^24."""
        return fn.convert("fptosi", _sum_rounded_to_odd(fn, x, y, z), INT32)

    def gather(self, fn: Function, base: Pointer, offsets: Vec, dtype: DType) -> Vec:
        """Load one element from each of the given byte offsets."""
        result = Vec("poison", dtype, offsets.lanes)
        wide = fn.resize(offsets, fn.index_dtype)
        for lane in range(offsets.lanes):
            element = fn.load_element(fn.advance(base, fn.extract(wide, lane), 1), dtype)
            result = fn.insert(result, element, lane)
        return result

    def look_up_bytes(self, fn: Function, table: Pointer, index: Vec, dtype: DType) -> Vec | None:
        """Index a table of 256 bytes by a whole register of them, if that is the faster way."""
        return None

    def look_up(self, fn: Function, table: Pointer, size: int, index: Vec, dtype: DType) -> Vec:
        """Index a constant table, past whose end it is safe to read, by int32 lanes."""
        return self.gather(fn, table, fn.binary("mul", index, dtype.itemsize), dtype)


class FloatUnit(Isa):
    """A target with instructions that round floats, and a fused multiply-add."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.float_step = DotStep(
            FLOAT32, FLOAT32, FLOAT32, 1, lambda fn, t, x, w: self.fma(fn, x, w, t)
        )

    def round(self, fn: Function, x: Vec, mode: str) -> Vec:
        return fn.intrinsic("roundeven" if mode == "even" else mode, x)

    def fma(self, fn: Function, x: Vec, y: Vec, z: Vec) -> Vec:
        return fn.intrinsic("fma", x, y, z)


def ties_away(fn: Function, x: Vec, count: Vec, plain: bool) -> Vec:
    """Take 1 off whatever is negative and will shift, for an instruction that sends ties up."""
    last = 8 * x.dtype.itemsize - 1
    if plain:
        return fn.binary("add", x, fn.binary("ashr", x, last))
    shifts = fn.binary("and", x, fn.binary("sub", like(x, 0), count))
    return fn.intrinsic("sadd.sat", x, fn.binary("ashr", shifts, last))


class Scalar(Isa):
    """A microcontroller with no vectors: a tile is a few scalar registers."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.word_step = DotStep(INT16, INT16, INT32, 1, portable_dot, 3)
        self.byte_step = DotStep(INT8, INT8, INT32, 1, portable_dot, 2)


#: What each family starts its `generic` entries from.
GENERIC = define_target(Target(name="generic", isa=Isa))
SCALAR = Target(
    name="generic", isa=Scalar, vector_bytes=8, registers=6, pointer_bytes=4, small=True
)


def _sum_rounded_to_odd(fn: Function, x: Vec, y: Vec, z: Vec) -> Vec:
    """x * y + z in float64 with a sticky last bit, so that a further rounding is the only one."""
    x, y, z = (fn.convert("fpext", each, FLOAT64) for each in (x, y, z))
    product = fn.binary("fmul", x, y)
    total = fn.binary("fadd", product, z)
    part = fn.binary("fsub", total, product)
    lost = fn.binary("fsub", product, fn.binary("fsub", total, part))
    error = fn.binary("fadd", lost, fn.binary("fsub", z, part))
    bits = fn.bitcast(total, INT64)
    overshot = fn.binary("lshr", fn.binary("xor", bits, fn.bitcast(error, INT64)), 63)
    odd = fn.binary("or", fn.binary("sub", bits, overshot), splat(1, INT64, x.lanes))
    return fn.select(fn.compare("one", error, like(error, 0)), fn.bitcast(odd, FLOAT64), total)

"""AVX2 and AVX-512, with and without VNNI."""

from collections.abc import Sequence

import attrs

from qnn import triples
from qnn.codegen.llvm.text import Function, Pointer, Vec, like, splat
from qnn.codegen.target.amx import Amx
from qnn.codegen.target.isa import GENERIC, FloatUnit, TowardZero
from qnn.codegen.target.steps import ChainStep, DotStep, PairedStep, portable_dot
from qnn.dtypes import BOOL, FLOAT32, INT8, INT16, INT32, INT64, UINT8, DType
from qnn.target import Target, define_target

_TOWARD_ZERO = "i32 11"
_CURRENT_ROUNDING = "i32 4"
_MXCSR_TOWARD_ZERO = 0x6000


def _pair(fn: Function, totals: Sequence[Vec], x: Sequence[Vec], w: Sequence[Vec]) -> list[Vec]:
    """In assembly, since LLVM reorders these and spills: the tile leaves no register free."""
    plain = "vfmadd231ps $8, $2, $0; vfmadd231ps $9, $3, $0"
    paired = "vaddps $11, $2, $2; vaddps $10, $3, $3; vfmadd231ps $2, $3, $1"
    code = f'asm sideeffect "{plain}; {paired}", "=&x,=&x,=&x,=&x,0,1,2,3,x,x,x,x"'
    four = f"{{{', '.join([totals[0].type] * 4)}}}"
    result = fn.emit(f"call {four} {code}({', '.join(map(str, [*totals, *x, *w]))})")
    return [totals[0]._replace(ref=fn.emit(f"extractvalue {four} {result}, {at}")) for at in (0, 1)]


class X86(FloatUnit):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        #: Whether this is AVX-512.
        self.wide = target.vector_bytes == 64
        self.winograd = True
        # Otherwise spilled vectors straddle cache lines in some processes, and take twice as long.
        self.kernel_attributes = (f"alignstack({target.vector_bytes})",)
        self.toward_zero = TowardZero.BY_INSTRUCTION if self.wide else TowardZero.BY_MODE
        has_vnni = not {"avxvnni", "avx512vnni"}.isdisjoint(target.features)
        if not has_vnni and not self.wide:
            self.ports, self.load_cost = 3.3, 0.7
            self.pairs_bytes = True
        self.matrix_unit = Amx if "amx-int8" in target.features else None
        if not has_vnni:
            # Measured beside the 8-bit steps on Zen 3, its two instructions cost less than two.
            cost = 2 if self.wide else 1.75
            self.word_step = attrs.evolve(
                self.word_step, emit=self._pmaddwd, cost=cost, pinned=self.pinned
            )
            self.matrix_steps = tuple(map(self._chain, (1, 2, 4)))
        else:
            self.word_step = attrs.evolve(self.word_step, emit=self._vnni, cost=1, temporaries=0)
            self.byte_step = DotStep(UINT8, INT8, INT32, 4, self._vnni)
            self.matrix_steps = (self.byte_step,)
        if target.spare_adders and not self.wide:
            floats = FLOAT32, FLOAT32, FLOAT32
            # Measured on Zen 3, beside the estimate of a plain step.
            self.paired_step = PairedStep(*floats, 1, portable_dot, 0.8, span=4, pair=_pair)

    def _chain(self, span: int) -> ChainStep:
        def halves(fn: Function, x: Vec, w: Vec) -> Vec:
            name = "avx2.pmadd.ub.sw" if x.lanes == 32 else "avx512.pmaddubs.w.512"
            return fn.call(f"llvm.x86.{name}", INT16, x.lanes // 2, x, w)

        def flush(fn: Function, total: Vec, partial: Vec) -> Vec:
            return self._pmaddwd(fn, total, partial, like(partial, 1))

        return ChainStep(
            x=UINT8,
            w=INT8,
            total=INT32,
            depth=4,
            emit=portable_dot,
            cost=2 + 1 / span,
            temporaries=4,
            span=span,
            halves=halves,
            flush=flush,
            folds_loads=True,
            pinned=self.pinned,
        )

    def rounding_toward_zero(self, fn: Function, call: str) -> None:
        before, during = (f"ptr {fn.emit('alloca i32')}" for _ in range(2))
        fn.do(fn.declare("void", "llvm.x86.sse.stmxcsr", [before]))
        mode = fn.emit(f"or i32 {fn.emit(f'load i32, {before}')}, {_MXCSR_TOWARD_ZERO}")
        fn.do(f"store i32 {mode}, {during}")
        fn.do(fn.declare("void", "llvm.x86.sse.ldmxcsr", [during]))
        fn.do(call)
        fn.do(fn.declare("void", "llvm.x86.sse.ldmxcsr", [before]))

    def pinned(self, fn: Function, total: Vec) -> Vec:
        return total._replace(ref=fn.emit(f'call {total.type} asm sideeffect "", "=v,0"({total})'))

    def _name(self, avx2: str, avx512: str) -> str:
        return f"llvm.x86.avx512.{avx512}.512" if self.wide else f"llvm.x86.avx2.{avx2}"

    def _pmaddwd(self, fn: Function, total: Vec, x: Vec, w: Vec) -> Vec:
        pairs = fn.call(self._name("pmadd.wd", "pmaddw.d"), INT32, self.lanes, x, w)
        return fn.binary("add", total, pairs)

    def _vnni(self, fn: Function, total: Vec, x: Vec, w: Vec) -> Vec:
        name = "vpdpwssd" if x.dtype == INT16 else "vpdpbusd"
        return fn.call(f"llvm.x86.avx512.{name}.{32 * self.lanes}", INT32, self.lanes, total, x, w)

    def byte_pairs(self, fn: Function, first: Pointer, second: Pointer) -> Vec:
        # Loads repeat the bytes for free, so no shuffle has to cross the halves of a register.
        rows = (fn.spread(fn.load_scalar(at, "i64"), INT64, 4) for at in (first, second))
        a, b = (fn.bitcast(row, INT32) for row in rows)
        both = self.pinned(fn, fn.shuffle(a, [0, 1, 10, 11, 4, 5, 14, 15], b))
        picks = [16 * (lane // 4) + lane + 8 * row for lane in range(8) for row in (0, 1)]
        order = [index for pick in picks for index in (pick, 32)]
        return fn.bitcast(fn.shuffle(fn.bitcast(both, UINT8), order, splat(0, UINT8, 32)), INT16)

    def multiply_high(self, fn: Function, x: Vec, y: Vec, addend: Vec, shift: int) -> Vec:
        lanes = x.lanes
        if lanes % 2:
            return super().multiply_high(fn, x, y, addend, shift)

        def pairs(words: Vec, first: int) -> Vec:
            moved = fn.shuffle(words, [lane | 1 for lane in range(lanes)]) if first else words
            return fn.binary("ashr", fn.binary("shl", fn.bitcast(moved, INT64), 32), 32)

        halves = []
        for first in (0, 1):
            product = fn.binary("mul", pairs(x, first), pairs(y, first))
            total = fn.binary("add", product, fn.shuffle(addend, range(first, lanes, 2)))
            raised = total if shift == 32 else fn.binary("shl", total, 32 - shift)
            halves.append(fn.bitcast(raised, INT32))
        order = [(lane | 1) + lanes * (lane & 1) for lane in range(lanes)]
        return fn.shuffle(halves[0], order, halves[1])

    def narrow(self, fn: Function, parts: Sequence[Vec], dtype: DType) -> Vec:
        if parts[0].lanes != self.lanes:
            return super().narrow(fn, parts, dtype)
        count = 4 // dtype.itemsize
        level = [parts[index % len(parts)] for index in range(count)]
        for step, narrower in (("dw", INT16), ("wb", dtype))[: count // 2]:
            last = len(level) == 2
            name = f"pack{'us' if last and dtype.kind == 'u' else 'ss'}{step}"
            lanes = 2 * level[0].lanes
            pairs = zip(level[::2], level[1::2], strict=True)
            level = [fn.call(self._name(name, name), narrower, lanes, *pair) for pair in pairs]
        # Packing works within 128-bit blocks, each of which now holds a piece of every part.
        pieces = fn.bitcast(level[0], INT32 if count == 4 else INT64)
        blocks = self.lanes // 4
        order = [block * count + part for part in range(count) for block in range(blocks)]
        return fn.bitcast(fn.shuffle(pieces, order), dtype)

    def widen_halves(self, fn: Function, bits: Vec) -> Vec:
        # LLVM moves a later shuffle before the conversion, and then picks the wrong lanes.
        return fn.intrinsic("arithmetic.fence", fn.widen_halves(bits))

    def narrow_to_halves(self, fn: Function, x: Vec) -> Vec:
        return fn.narrow_to_halves(x)

    def nearest_int(self, fn: Function, x: Vec) -> Vec:
        if x.dtype != FLOAT32 or x.lanes != self.lanes:
            return super().nearest_int(fn, x)
        if not self.wide:
            return fn.call("llvm.x86.avx.cvt.ps2dq.256", INT32, 8, x)
        unmasked = (splat(0, INT32, 16), "i16 -1", _CURRENT_ROUNDING)
        return fn.call("llvm.x86.avx512.mask.cvtps2dq.512", INT32, 16, x, *unmasked)

    def truncated_fma(self, fn: Function, x: Vec, y: Vec, z: Vec) -> Vec:
        if not self.wide:
            return fn.convert("fptosi", self.fma(fn, x, y, z), INT32)
        if x.lanes != 16:
            return super().truncated_fma(fn, x, y, z)
        total = fn.call("llvm.x86.avx512.vfmadd.ps.512", FLOAT32, 16, x, y, z, _TOWARD_ZERO)
        return fn.convert("fptosi", total, INT32)

    def look_up(self, fn: Function, table: Pointer, size: int, index: Vec, dtype: DType) -> Vec:
        if index.lanes != self.lanes or dtype.itemsize > 4:
            return super().look_up(fn, table, size, index, dtype)
        if self.wide and size * dtype.itemsize <= 1024:
            words = self._permute(fn, table, size * dtype.itemsize, index, dtype.itemsize)
        else:
            base = f"ptr {fn.address(table)}"
            offsets = fn.binary("mul", index, dtype.itemsize)
            if self.wide:
                name, mask = "llvm.x86.avx512.mask.gather.dpi.512", splat(1, BOOL, 16)
            else:
                name, mask = "llvm.x86.avx2.gather.d.d.256", like(index, -1)
            scale = "i32 1" if self.wide else "i8 1"
            words = fn.call(name, INT32, self.lanes, like(index, 0), base, offsets, mask, scale)
        return fn.bitcast(words, dtype) if dtype.itemsize == 4 else fn.resize(words, dtype)

    def look_up_bytes(self, fn: Function, table: Pointer, index: Vec, dtype: DType) -> Vec | None:
        if self.wide:
            return None
        # vpshufb picks by the low four bits, and gives 0 where the top bit is set.
        lower, upper = index, fn.binary("xor", index, 128)
        found = []
        for start in range(0, 128, 16):
            rows = (fn.load(table.plus(start + half), dtype, 16, False) for half in (0, 128))
            picks = [
                fn.call("llvm.x86.avx2.pshuf.b", dtype, 32, fn.concat([row, row]), each)
                for row, each in zip(rows, (lower, upper), strict=True)
            ]
            found.append(fn.binary("or", *picks))
        for shift in (3, 2, 1):
            bit = fn.bitcast(fn.binary("shl", fn.bitcast(index, INT16), shift), INT8)
            pairs = zip(found[::2], found[1::2], strict=True)
            found = [fn.select(fn.compare("slt", bit, 0), high, low) for low, high in pairs]
        return found[0]

    def _permute(self, fn: Function, table: Pointer, size: int, index: Vec, width: int) -> Vec:
        """Look up in registers, 128 bytes at a time: gathers are slow on many AVX-512 CPUs."""
        per_word = 4 // width
        word = fn.binary("lshr", index, per_word.bit_length() - 1)
        found = []
        for start in range(0, size, 128):
            low, high = (fn.load(table.plus(start + half), INT32, 16) for half in (0, 64))
            found.append(fn.call("llvm.x86.avx512.vpermi2var.d.512", INT32, 16, low, word, high))
        bit = 32
        while len(found) > 1:
            upper = fn.compare("ne", fn.binary("and", word, bit), 0)
            pairs = [found[at : at + 2] for at in range(0, len(found), 2)]
            found, bit = [fn.select(upper, pair[-1], pair[0]) for pair in pairs], 2 * bit
        if per_word == 1:
            return found[0]
        place = fn.binary("mul", fn.binary("and", index, per_word - 1), 8 * width)
        return fn.binary("lshr", found[0], place)


def _extended(base: Target, name: str, *features: str) -> Target:
    return attrs.evolve(base, name=name, features=(*base.features, *features))


_TRIPLES = triples.of_64_bit_systems("x86_64")
# A level brings LLVM's scheduling model and tuning for that generation. Every CPU with the
# feature that selects a level has the rest of it too, but a hypervisor might hide some.
_AVX2 = Target(
    name="avx2",
    triples=_TRIPLES,
    isa=X86,
    cpu="x86-64-v3",
    features=("avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"),
    # Otherwise LLVM may split vpdpwssd in two, for a latency that the tiles already hide.
    options=("+fast-dpwssd",),
    vector_bytes=32,
)
_AVX512 = attrs.evolve(
    _extended(_AVX2, "avx512", "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    cpu="x86-64-v4",
    options=(*_AVX2.options, "-prefer-256-bit"),
    vector_bytes=64,
    registers=32,
)

define_target(_extended(_AVX512, "avx512vnni", "avx512vnni"))
# Second until it has been tested on hardware, so that "native" does not pick it.
define_target(_extended(_AVX512, "amx", "avx512vnni", "amx-tile", "amx-int8"))
define_target(_extended(_AVX2, "avxvnni", "avxvnni"))
define_target(_AVX512)
define_target(_AVX2)
define_target(attrs.evolve(GENERIC, triples=_TRIPLES, cpu="x86-64"))

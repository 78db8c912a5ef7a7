"""WebAssembly, with and without its 128-bit vectors.

Relaxed SIMD is left out: its results differ from one CPU to the next.
"""

from collections.abc import Sequence

import attrs

from qnn.codegen.llvm.text import Function, Index, Pointer, Vec
from qnn.codegen.target.isa import SCALAR, Isa, TowardZero
from qnn.codegen.target.steps import DotStep, Effort, portable_dot
from qnn.dtypes import FLOAT32, INT8, INT16, INT32, INT64, DType
from qnn.ir.dims import Size
from qnn.target import Target, define_target


class _FoldedOffsets(Function):
    """An offset fits in a load only if adding it cannot wrap, which LLVM must be told."""

    def advance(self, pointer: Pointer, index: Index | Size, stride: Index | Size) -> Pointer:
        if isinstance(self.times(index, stride), int):
            return super().advance(pointer, index, stride)
        # Without its offset, a pointer that moves backward might pass below address zero.
        if not (isinstance(stride, int) and stride > 1):
            pointer = Pointer(super().address(pointer))
        moved = super().advance(pointer, index, stride)
        # This keeps LLVM from rewriting the addresses in a loop, and losing the promise.
        return Pointer(self.pure(f"freeze ptr {moved.ref}"), moved.offset)

    def address(self, pointer: Pointer) -> str:
        if not isinstance(pointer.offset, int) or pointer.offset <= 0:
            return super().address(pointer)
        return self.pure(f"getelementptr inbounds nuw i8, ptr {pointer.ref}, i32 {pointer.offset}")


@attrs.frozen
class _EagerStep(DotStep):
    """V8 does all of a loop's loads before its arithmetic, so they all need registers at once."""

    def registers(self, pixels: int, vectors: int) -> int:
        return pixels * vectors + pixels + vectors

    def effort(self, pixels: int, vectors: int) -> Effort:
        return Effort(pixels * vectors * self.cost, pixels + vectors)


def _dot(fn: Function, total: Vec, x: Vec, w: Vec) -> Vec:
    return fn.binary("add", total, fn.call("llvm.wasm.dot", INT32, 4, x, w))


class Simd128(Isa):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.ports, self.load_cost, self.winograd = 3.3, 0.7, True
        self.toward_zero = TowardZero.IN_FLOAT64
        self.word_step = _EagerStep(INT16, INT16, INT32, 2, _dot, 2, unrolls=False)
        self.float_step = _EagerStep(FLOAT32, FLOAT32, FLOAT32, 1, portable_dot, 2, unrolls=False)

    def function(self) -> Function:
        return _FoldedOffsets(4)

    def multiply_high(self, fn: Function, x: Vec, y: Vec, addend: Vec, shift: int) -> Vec:
        if x.lanes != 4:
            return super().multiply_high(fn, x, y, addend, shift)
        halves = []
        for lanes in ((0, 1), (2, 3)):
            product = fn.binary("mul", *(fn.resize(fn.shuffle(v, lanes), INT64) for v in (x, y)))
            total = fn.binary("add", product, fn.shuffle(addend, lanes))
            raised = total if shift == 32 else fn.binary("shl", total, 32 - shift)
            halves.append(fn.bitcast(raised, INT32))
        return fn.shuffle(halves[0], (1, 3, 5, 7), halves[1])

    def narrow(self, fn: Function, parts: Sequence[Vec], dtype: DType) -> Vec:
        if parts[0].lanes != 4:
            return super().narrow(fn, parts, dtype)
        level = [parts[index % len(parts)] for index in range(4 // dtype.itemsize)]
        while len(level) > 1:
            narrower, lanes = dtype if len(level) == 2 else INT16, 2 * level[0].lanes
            types = f"{Vec('', narrower, lanes).suffix}.{level[0].suffix}"
            name = f"llvm.wasm.narrow.{'un' * (narrower.kind == 'u')}signed.{types}"
            pairs = zip(level[::2], level[1::2], strict=True)
            level = [fn.call(name, narrower, lanes, *pair) for pair in pairs]
        return level[0]

    def interleave(self, fn: Function, rows: Sequence[Vec]) -> list[Vec]:
        # Engines have one instruction for these shuffles, and a dozen for those of LLVM's choosing.
        if len(rows) != 2 or rows[0].lanes != 8:
            return super().interleave(fn, rows)
        wide = [fn.bitcast(fn.resize(row, INT16), INT8) for row in rows]
        zipped = []
        for half in (0, 8):
            words = (half + at + side for at in range(0, 8, 2) for side in (0, 16))
            order = (f"i32 {word + byte}" for word in words for byte in (0, 1))
            zipped.append(fn.bitcast(fn.call("llvm.wasm.shuffle", INT8, 16, *wide, *order), INT16))
        return zipped

    def round(self, fn: Function, x: Vec, mode: str) -> Vec:
        return fn.intrinsic("nearbyint" if mode == "even" else mode, x)


_GENERIC = attrs.evolve(
    SCALAR,
    triples=("wasm32-unknown-unknown", "wasm32-wasi", "wasm32-wasip1"),
    cpu="mvp",
    features=("sign-ext", "nontrapping-fptoint"),
    small=False,
)

define_target(
    attrs.evolve(
        _GENERIC,
        name="simd128",
        isa=Simd128,
        features=(*_GENERIC.features, "simd128"),
        vector_bytes=16,
        # What an engine has left of x86-64's sixteen.
        registers=14,
        default=True,
    )
)
define_target(_GENERIC)

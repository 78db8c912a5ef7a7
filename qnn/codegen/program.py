"""A compiled model before LLVM sees it, and the ABI that the JIT and object files share.

The module defines one external function:

    i32 qnn_run(ptr constants, ptr arena, ptr state, ptr io, ptr parallel_for, ptr pool)

`constants`, `arena` and `state` are aligned to ALIGNMENT. `io` points to the addresses of the
inputs, then of the outputs, all dense and in row-major order. The result is 0, or 1 + the index
of a message in `Program.errors`. The code is reentrant and calls only its imports and this:

    void parallel_for(ptr pool, ptr kernel, ptr args, i32 count, ptr scratch, i32 scratch_size)
    void kernel(ptr args, i32 begin, i32 end, ptr scratch)

It must run `kernel` over ranges that are not empty and cover [0, count) once, handing worker i
the memory at `scratch + i * scratch_size`, and return when all are done. If it is null,
everything runs on the calling thread. The JIT's pool also adds RESUMED to a `begin` at which the
same worker's last range of the job ended.
"""

from typing import TYPE_CHECKING

import attrs

from qnn.dtypes import Array, DType
from qnn.ir import Size
from qnn.op.prim.external import CFunction

if TYPE_CHECKING:
    from qnn.codegen.open_sizes import OpenSizes
    from qnn.codegen.plan.packing import Weights

ALIGNMENT = 64
#: Kernels may read, and ignore, this many bytes past any buffer that is not the caller's.
OVERREAD = 256
RESUMED = 2**31
ENTRY = "qnn_run"


@attrs.frozen
class StepInfo:
    """One kernel call, as a per-layer report shows it."""

    name: str
    algorithm: str
    #: Multiplies plus adds of the direct algorithm, or elements for a kernel without products.
    operations: Size
    function: str
    #: Its parameters, and the weights that no earlier call reads.
    constant_bytes: int
    #: The arena's live tensors, and its scratch memory.
    arena_bytes: Size


@attrs.frozen
class Import:
    """A C function that a program calls."""

    function: CFunction
    #: Each one's dtype, and whether it goes by value.
    operands: tuple[tuple[DType, bool], ...]
    results: tuple[DType, ...]

    def address(self) -> int:
        return self.function.address(len(self.operands) + len(self.results))


@attrs.frozen(eq=False)
class Program:
    #: LLVM IR without a triple or data layout. It needs no optimization passes.
    llvm_ir: str
    #: Parameters and packed weights, as aligned uint8.
    constants: Array
    #: What `state` holds before the first call, as uint8.
    initial_state: Array
    #: Bytes of the arena that hold tensors. The workers' scratch memory follows them.
    tensor_bytes: int
    scratch_bytes: int
    errors: tuple[str, ...]
    #: A timed program takes one more address in `io`: an int64 per step, to which it adds ticks.
    steps: tuple[StepInfo, ...]
    #: How many threads its kernels are large enough for. If 1, it never calls `parallel_for`.
    most_threads: int
    imports: tuple[Import, ...] = ()
    #: Weights that are kept apart, not yet packed. Their addresses begin `constants`.
    weights: "tuple[Weights, ...]" = ()
    #: With open sizes, the address of their table follows the outputs' in `io`. Ticks follow it.
    sizes: "OpenSizes | None" = None
    #: Where the inputs and outputs lie in the arena, if they do. Then `io` is not read.
    offsets: tuple[int, ...] = ()

    def arena_bytes(self, workers: int) -> int:
        """With open sizes, only the part that does not depend on them."""
        return self.tensor_bytes + workers * self.scratch_bytes

"""Every kernel. Selection asks each for its candidates, and takes the cheapest."""

from qnn.codegen.kernel.attention.plan import Attention
from qnn.codegen.kernel.blocked.gather import BlockedRows
from qnn.codegen.kernel.blocked.product import BlockedProduct
from qnn.codegen.kernel.border import Border
from qnn.codegen.kernel.chunked.paired import PairedGemm
from qnn.codegen.kernel.chunked.sparse import SparseGemm
from qnn.codegen.kernel.counting import Iota, Sizes
from qnn.codegen.kernel.depthwise.paired import PairedDepthwise
from qnn.codegen.kernel.depthwise.zipped import Depthwise
from qnn.codegen.kernel.elementwise import Elementwise
from qnn.codegen.kernel.external import External
from qnn.codegen.kernel.extremes import Extremes
from qnn.codegen.kernel.gemm import Gemm
from qnn.codegen.kernel.guarded.product import GuardedGemm
from qnn.codegen.kernel.matrix_unit import MatrixUnitGemm
from qnn.codegen.kernel.row import Rows
from qnn.codegen.kernel.scatter import Scatter
from qnn.codegen.kernel.strip.depthwise import StripDepthwise
from qnn.codegen.kernel.strip.product import StripProduct
from qnn.codegen.kernel.winograd.product import Winograd
from qnn.codegen.plan.call import KernelPlan

KERNELS: tuple[type[KernelPlan], ...] = (
    Gemm,
    PairedGemm,
    SparseGemm,
    GuardedGemm,
    MatrixUnitGemm,
    Winograd,
    StripProduct,
    StripDepthwise,
    Depthwise,
    PairedDepthwise,
    BlockedProduct,
    BlockedRows,
    Attention,
    Rows,
    Extremes,
    Elementwise,
    Border,
    Scatter,
    External,
    Iota,
    Sizes,
)

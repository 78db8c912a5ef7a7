"""The pipelines that do not depend on the target."""

from qnn.rewrite.driver import Pass
from qnn.transform.attention import FIND_ATTENTION
from qnn.transform.canonicalization import CANONICALIZE
from qnn.transform.idioms import IDIOMS
from qnn.transform.layer_folding import FOLD_LAYERS
from qnn.transform.packed_weights import KEEP_PACKED
from qnn.transform.qdq import RECOGNIZE_QDQ
from qnn.transform.simplification import SIMPLIFY

IMPORT = Pass("import", is_open=True)

AFTER_TFLITE = (KEEP_PACKED, IMPORT)
AFTER_ONNX = (FOLD_LAYERS, *RECOGNIZE_QDQ, KEEP_PACKED, IDIOMS, IMPORT)
#: Compilation starts with these, wherever the graph came from.
TO_PRIMITIVES = (
    Pass("optimize", is_open=True),
    FIND_ATTENTION,
    KEEP_PACKED,
    CANONICALIZE,
    SIMPLIFY,
    # A rule may emit any op, but what follows takes only simplified primitives.
    Pass("peephole", then=(CANONICALIZE, SIMPLIFY), is_open=True),
)

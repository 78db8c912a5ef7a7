"""The pipelines that do not depend on the target."""

from qnn.ir import Graph
from qnn.rewrite.driver import Pass, Rewriter
from qnn.transform.canonicalization import CANONICALIZE
from qnn.transform.idioms import IDIOMS
from qnn.transform.layer_folding import FOLD_LAYERS
from qnn.transform.qdq import RECOGNIZE_QDQ
from qnn.transform.simplification import SIMPLIFY


class _Peephole(Rewriter):
    def run(self, graph: Graph) -> Graph:
        """A rule may emit any op, but the passes that follow take only simplified primitives."""
        result = super().run(graph)
        if result is graph:
            return graph
        return SIMPLIFY(CANONICALIZE(result, self.options), self.options)


IMPORT = Pass("import", is_open=True)

AFTER_TFLITE = (IMPORT,)
AFTER_ONNX = (FOLD_LAYERS, *RECOGNIZE_QDQ, IDIOMS, IMPORT)
#: Compilation starts with these, wherever the graph came from.
TO_PRIMITIVES = (
    Pass("optimize", is_open=True),
    CANONICALIZE,
    SIMPLIFY,
    Pass("peephole", _Peephole, is_open=True),
)

"""What runs over a graph once its nodes are converted, in order."""

from collections.abc import Callable

from qnn.ir import Graph
from qnn.transform.idioms import recognize_idioms
from qnn.transform.layer_folding import fold_into_layers
from qnn.transform.qdq import recognize_qdq

PASSES: tuple[Callable[[Graph], Graph], ...] = (fold_into_layers, recognize_qdq, recognize_idioms)

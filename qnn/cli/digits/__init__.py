"""The demo's float classifier and its data, as scripts/make_demo.py wrote them.

The images are from "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak (UCI
Machine Learning Repository, 1998; CC BY 4.0), through scikit-learn.
"""

from importlib import resources

import attrs
import numpy as np

from qnn import ir
from qnn.dtypes import FLOAT32, Array
from qnn.ir import Graph, Op, Value
from qnn.op import nn, prim

CREDIT = "handwritten digits by E. Alpaydin and C. Kaynak (UCI repository, CC BY 4.0)"


@attrs.frozen(eq=False)
class Digits:
    graph: Graph
    #: Images from the training set.
    calibration: Array
    #: Images that training never saw, and their digits.
    test: Array
    labels: Array


def load_digits() -> Digits:
    with resources.files(__name__).joinpath("digits.npz").open("rb") as file:
        stored = dict(np.load(file))

    def layer(name: str, op: Op, x: Value) -> Value:
        parts = [f"{name}.weight", f"{name}.bias"]
        return op(x, *(ir.const(stored[part], name=part) for part in parts)).named(name)

    x = image = ir.input("image", ("batch", 8, 8, 1), FLOAT32)
    for index in (1, 2):
        x = layer(f"conv{index}", nn.Conv2d(strides=(index, index), padding=(1, 1, 1, 1)), x)
        x = nn.Relu()(x).named(f"relu{index}")
    features = prim.Reshape((x.shape[0], -1))(x).named("features")
    graph = Graph([image], [layer("logits", nn.Dense(), features)])
    calibration, test = (stored[name].astype(FLOAT32) / 16 for name in ("calibration", "test"))
    return Digits(graph, calibration, test, stored["labels"])

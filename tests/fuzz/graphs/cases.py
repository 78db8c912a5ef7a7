"""A number decides a graph: its family, whether its sizes are open, and all else."""

import contextlib

import attrs
import numpy as np
import onnx

import qnn
from tests.fuzz.graphs.control import Control
from tests.fuzz.graphs.draft import REFUSALS, Draft
from tests.fuzz.graphs.floats import Floats
from tests.fuzz.graphs.integers import Integers
from tests.fuzz.graphs.quantized import Qdq, QOperator
from tests.support.onnx.quantized import run_ort_on

FAMILIES = {
    "float": Floats,
    "integer": Integers,
    "qdq": Qdq,
    "qoperator": QOperator,
    "control": Control,
}
#: Of float graphs, as a share of an output's largest magnitude or of 1. All others are exact.
TOLERANCE = 1e-4
#: A graph with open sizes is also called this often, with sizes that it was not built around.
OTHER_FEEDS, OTHER_SIZES = 4, (1, 1, 2, 3, 7, 16, 33)


@attrs.frozen
class Case:
    family: str
    model: onnx.ModelProto
    feeds: list

    @staticmethod
    def numbered(family, number, most_steps=None):
        """With `most_steps`, the graph is the start of the whole one."""
        rng = np.random.default_rng([list(FAMILIES).index(family), number])
        draft = Draft(rng, open_sizes=number % 3 == 2)
        step, count = FAMILIES[family](draft).step, draft.between(3, 9)
        for _ in range(min(count, most_steps or count)):
            any(draft.grow(step) for _ in range(20))
        return Case(family, draft.finished(), draft.feeds)

    def check(self):
        """Raise unless the compiled model gives ONNX Runtime's results for every feed."""
        compiled = qnn.compile(qnn.load(self.model.SerializeToString()), threads=1)
        for feed, expected in self._answers():
            try:
                got = compiled.run(feed)
            except qnn.InputError as error:
                # ONNX Runtime pools with some windows that are larger than the image.
                if "the window spans" in str(error) and all(feed is not x for x in self.feeds):
                    continue
                raise
            for output, theirs in zip(self.model.graph.output, expected, strict=True):
                options = {"strict": True, "err_msg": output.name}
                if self.family in ("float", "control") and theirs.dtype.kind == "f":
                    bound = TOLERANCE * np.abs(theirs).max(initial=1)
                    np.testing.assert_allclose(got[output.name], theirs, 0, bound, **options)
                else:
                    np.testing.assert_array_equal(got[output.name], theirs, **options)
        reasons = (compiled._dispatcher.recipe._pinned or {}).values()
        assert all("an image's height" in reason for reason in reasons), reasons

    def _answers(self):
        """Each feed with ONNX Runtime's results, then feeds of other sizes that it takes too."""
        yield from zip(self.feeds, run_ort_on(self.model, self.feeds), strict=True)
        shapes = {x.name: x.type.tensor_type.shape.dim for x in self.model.graph.input}
        names = sorted({dim.dim_param for shape in shapes.values() for dim in shape} - {""})
        rng = np.random.default_rng(len(self.model.graph.node))
        for _ in range(OTHER_FEEDS if names else 0):
            sizes = dict(zip(names, rng.choice(OTHER_SIZES, len(names)), strict=True))
            feed = {
                name: np.resize(
                    x, [sizes.get(dim.dim_param, dim.dim_value) for dim in shapes[name]]
                )
                for name, x in self.feeds[-1].items()
            }
            with contextlib.suppress(*REFUSALS):
                (expected,) = run_ort_on(self.model, [feed])
                if all(np.isfinite(y).all() for y in expected):
                    yield feed, expected

    def save(self, path):
        """Write the model, and its last feed with the results, as tests/cases keeps them."""
        feed = self.feeds[-1]
        (outputs,) = run_ort_on(self.model, [feed])
        groups = {"input": feed.values(), "output": outputs}
        arrays = {f"{kind}_{at}": x for kind, xs in groups.items() for at, x in enumerate(xs)}
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(self.model, path.with_suffix(".onnx"))
        np.savez(path.with_suffix(".npz"), **arrays)

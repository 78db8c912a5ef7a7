import pytest

from qnn.api import binaries, loading
from qnn.frontend.onnx.registry import CONVERTERS as ONNX
from qnn.frontend.tflite.registry import CONVERTERS as TFLITE
from qnn.op.external import KERNELS
from qnn.op.lowering import remove_lowering
from qnn.rewrite.pipeline import remove_rule


@pytest.fixture
def register():
    """`register(decorator, function)` lasts for one test, or until `register.undo()`."""
    functions = []

    def add(decorator, function):
        functions.append(decorator(function))

    def undo():
        while functions:
            function = functions.pop()
            for remove in (
                ONNX.remove,
                TFLITE.remove,
                KERNELS.remove,
                remove_lowering,
                remove_rule,
            ):
                remove(function)

    add.undo = undo
    yield add
    undo()


@pytest.fixture
def work(monkeypatch):
    """The stages that compiles have gone through."""
    done = []

    def note(name, owner, attribute):
        function = getattr(owner, attribute)
        monkeypatch.setattr(
            owner, attribute, lambda *a, **k: done.append(name) or function(*a, **k)
        )

    note("import", loading.ModelFile, "parse")
    note("passes", binaries, "make_legal")
    note("emit", binaries, "generate_legal")
    return done

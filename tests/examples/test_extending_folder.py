"""Each file of examples/extending stands alone, on public names, and checks its own result."""

import shutil

import pytest

from tests.support.processes import ROOT, finish, start_python
from tests.support.public_names import private_names

EXAMPLES = sorted(ROOT.glob("examples/extending/*.py"))
each_example = pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)


@each_example
def test_it_runs(path):
    if "C compiler" in path.read_text() and not shutil.which("cc"):
        pytest.skip("cc is not installed")
    assert finish(start_python(f"import runpy; runpy.run_path({str(path)!r}, {{}}, '__main__')"))


@each_example
def test_it_is_public_and_described(path):
    assert private_names(path) == []
    assert "assert" in path.read_text()
    assert f"(../examples/extending/{path.name})" in (ROOT / "docs/extending.md").read_text()


def test_private_names_are_found(tmp_path):
    (tmp_path / "m.py").write_text(
        "import qnn\n"
        "from qnn.op import nn\n"
        "from qnn.op.linear import Dense\n"
        "from qnn.ir.node import next_serial\n"
        "nn.Relu, nn.base, qnn.Rounding.HALF_EVEN, qnn.codegen, qnn.Graph._check"
    )
    found = ["qnn.Graph._check", "qnn.codegen", "qnn.ir.node.next_serial", "qnn.op.nn.base"]
    assert private_names(tmp_path / "m.py") == found

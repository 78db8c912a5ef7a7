"""Entry points load once, before any model does."""

import pickle
from importlib import metadata

import numpy as np
import pytest

import qnn
from qnn import plugins
from tests.plugins.test_converters import X, onnx_file

DATA = onnx_file("Relu(x)")


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Start afresh, with one plug-in of this source."""

    def add(source):
        name = f"acme_{tmp_path.name}"
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        entry = metadata.EntryPoint("acme", name, plugins.GROUP)
        monkeypatch.setattr(metadata, "entry_points", lambda group: [entry])
        monkeypatch.setattr(plugins, "_started", False)
        monkeypatch.setattr(plugins, "_failure", None)

    return add


def test_every_way_in_names_a_broken_plugin(install, tmp_path, capsys):
    graph = qnn.load(DATA)
    pickled, profile = pickle.dumps(qnn.compile(graph)), qnn.ptq.profile(graph, [X])
    install("print('loading'); raise OSError('no driver')")
    for action in (
        lambda: qnn.load(DATA),
        lambda: qnn.compile(DATA),
        lambda: qnn.compile(graph),
        lambda: qnn.build(graph, tmp_path),
        lambda: qnn.interpret(graph, X),
        lambda: qnn.ptq.profile(graph, [X]),
        lambda: qnn.ptq.quantize(graph, profile),
        lambda: pickle.loads(pickled),
    ):
        with pytest.raises(qnn.QnnError, match="^the plug-in 'acme_.*OSError: no driver"):
            action()
    assert capsys.readouterr().out == "loading\n"


def test_a_plugin_may_run_a_model_as_it_loads(install, capsys):
    install(f"import qnn; print(qnn.interpret({DATA!r}, [-1, 2]))")
    assert np.array_equal(qnn.interpret(DATA, X), [0, 2])
    assert capsys.readouterr().out == "[0. 2.]\n"

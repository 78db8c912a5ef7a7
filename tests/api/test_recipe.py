import attrs
import numpy as np
import pytest

import qnn
from qnn.api import binaries, loading
from qnn.codegen.jit import cache
from qnn.codegen.target import host
from qnn.op.lowering import remove_lowering
from qnn.op.quantized.quantization import Dequantize
from tests.support.processes import finish, start_python
from tests.support.small_graphs import INPUT, affine


@pytest.fixture
def work(monkeypatch):
    """The imports and compiles that have been done."""
    done = []

    def noting(name, function):
        return lambda *args, **kwargs: done.append(name) or function(*args, **kwargs)

    monkeypatch.setattr(binaries, "generate_legal", noting("compile", binaries.generate_legal))
    monkeypatch.setattr(loading.ModelFile, "parse", noting("import", loading.ModelFile.parse))
    return done


def test_an_equal_graph_hits_for_any_thread_count(work):
    assert [qnn.compile(affine((1,)), threads=n)([3]) for n in (1, 2)] == [7, 7]
    assert work == ["compile"]


@pytest.mark.parametrize("shape", [(1,), ("n",)])
def test_a_hit_on_a_file_skips_the_import(work, tmp_path, shape):
    path = tmp_path / "model.qnn"
    qnn.save(affine(shape), path)
    for source in (path, path, path.read_bytes()):
        assert qnn.compile(source).run({"x": [3]}) == {"y": 7}
    assert work == ["import", "compile"]
    qnn.save(affine(shape, by=3), path)
    assert qnn.compile(path)([3]) == 10


def test_another_target_cpu_version_or_limit_misses(work, monkeypatch):
    qnn.compile(affine())
    qnn.compile(affine(), target=host.resolve("native").twin())
    monkeypatch.setattr(cache, "_VERSIONS", "another")
    qnn.compile(affine())
    machine_for = host.machine_for
    monkeypatch.setattr(host, "machine_for", lambda t: attrs.evolve(machine_for(t), cpu=""))
    qnn.compile(affine())
    assert work == ["compile"] * 4
    monkeypatch.setattr(qnn.limits, "nodes", 1)
    with pytest.raises(qnn.LimitError):
        qnn.compile(affine())


def test_a_third_party_rule_is_never_stale(tmp_path):
    x, path, settings = qnn.input("x", (1,), INPUT), tmp_path / "model.qnn", {}
    qnn.save(qnn.Graph([x], [qnn.op.dequantize(x)]), path)
    assert qnn.compile(path)([23]) == 1

    @qnn.lowering(Dequantize)
    def scaled_by_a_setting(b, op, x):
        return b.cast(b.centered(x), np.dtype("float32")) * settings["scale"]

    try:
        for settings["scale"] in (2, 3):
            assert qnn.compile(path)([23]) == qnn.compile(qnn.load(path))([23])
            assert qnn.compile(path)([23]) == 20 * settings["scale"]
    finally:
        remove_lowering(scaled_by_a_setting)
    assert qnn.compile(path)([23]) == 1


def test_external_data_is_part_of_the_key(work, tmp_path):
    from onnx import TensorProto, helper, numpy_helper, save_model

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    weights = numpy_helper.from_array(np.float32([2]), "w")
    graph = helper.make_graph(
        [helper.make_node("Add", ["x", "w"], ["y"])], "g", [x], [y], [weights]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    path = tmp_path / "model.onnx"
    save_model(model, path, save_as_external_data=True, location="w.bin", size_threshold=0)
    assert qnn.compile(path)([1]) == 3
    (tmp_path / "w.bin").write_bytes(np.float32(5).tobytes())
    assert qnn.compile(path)([1]) == 6


def test_damage_reaches_neither_a_live_model_nor_a_new_one(work, cache_folder):
    qnn.compile(affine((1,)))
    live = qnn.compile(affine((1,)))
    for path in cache_folder.iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    assert [live([3]), qnn.compile(affine((1,)))([3]), qnn.compile(affine((1,)))([3])] == [7] * 3
    assert work == ["compile"] * 2


def test_an_interrupted_compile_leaves_no_entry(work, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("os.replace", interrupt)
        qnn.compile(affine((1,)))
    assert qnn.cache.size() == 0
    assert qnn.compile(affine((1,)))([3]) == 7


def test_two_processes_fill_one_cache_and_a_third_compiles_nothing():
    script = """
        import sys, qnn
        from tests.support.small_graphs import affine
        if sys.argv[1:]:
            qnn.codegen.llvm.object_code = qnn.codegen.llvm.Compilation = None
        print([int(qnn.compile(affine((), by=by))(1.0)) for by in range(4)])
    """
    both = [start_python(script), start_python(script)]
    assert [*map(finish, both), finish(start_python(script, "cached"))] == ["[1, 2, 3, 4]\n"] * 3


def test_a_thread_compiles_after_the_main_one_has_returned():
    script = """
        import threading, qnn
        from tests.support.small_graphs import affine

        def serve():
            threading.main_thread().join()
            print(qnn.compile(affine((1,)))([3]))

        threading.Thread(target=serve).start()
    """
    assert finish(start_python(script)) == "[7.]\n"

import enum
import io
import json
import zipfile
from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np
import pytest

import qnn
from qnn.export import archive
from qnn.ir import Dim, State

SAMPLE = Path(__file__).with_name("version1.qnn")
b = qnn.Builder()


def sample_graph():
    """Per-axis weights, an open batch, a scan and state, with results that are easy to work out."""
    x = qnn.input("x", ("batch", 2), "float32")
    q = qnn.op.quantize(x, qnn.QType("int8", 0.5, 3), rounding=qnn.Rounding.HALF_EVEN)
    w = qnn.const([[1, 2], [3, -4]], qnn.QType("int8", [1.0, 0.25], 0, axis=0), name="w")
    y = qnn.op.dequantize(qnn.op.dense(q, w)).named("y")
    kept = qnn.input("kept", (2,), "float32")
    (total,), (sums,) = b.scan(lambda c, s, _: ([c[0] + s[0]], [c[0] + s[0]]), [kept], [y])
    flat = b.reshape(sums, (2 * Dim.named("batch"),)).named("sums")
    return qnn.Graph([x], [y, flat], [State(kept, total, np.float32([100, 200]))])


def narrow_graph():
    """Blocks with offsets and a short last one, and two bits with zero points."""
    x = qnn.input("x", (1, 17), "float32")
    blocks = qnn.QType("int4", [[0.5, -2.0]], 0, axis=1, block=16, offset=[[0.1, 0]])
    w = qnn.const([[*range(-8, 8), 3]], blocks, name="w")
    crumbs = qnn.const([[0, 1, 2]], qnn.QType("uint2", [[1, 4]], [[3, 1]], 1, 2), name="crumbs")
    outputs = [qnn.op.blocked_dense(x, w, x_block=None), qnn.op.dequantize(crumbs)]
    return qnn.Graph([x], outputs)


@pytest.mark.parametrize("source", ["written now", "version 2"])
def test_narrow_and_blocked_types_reload(source):
    stored = SAMPLE.with_name("version2.qnn").read_bytes()
    graph = archive.from_bytes(
        stored if source == "version 2" else archive.to_bytes(narrow_graph())
    )
    assert str(graph) == str(narrow_graph())
    total, reals = qnn.interpret(graph, np.ones((1, 17), np.float32))
    assert total.item() == pytest.approx(-4 + 1.6 - 6) and reals.tolist() == [[-3, -2, 4]]


def test_narrow_weights_are_stored_packed_and_only_they_need_version_2():
    qtype = qnn.QType("int4", np.ones((256, 8)), axis=1, block=32)
    w = qnn.const(np.random.default_rng(0).integers(-8, 8, (256, 256)), qtype)
    data = archive.to_bytes(qnn.Graph([], [qnn.op.dequantize(w)]))
    assert len(data) < 256 * 256 * 5.2 / 8 and b'"version": 2' in data
    np.testing.assert_array_equal(qnn.interpret(archive.from_bytes(data)), w.data)
    assert b'"version": 1' in archive.to_bytes(sample_graph())


@pytest.mark.parametrize("source", ["written now", "version 1"])
def test_a_graph_reloads(source):
    data = SAMPLE.read_bytes() if source == "version 1" else archive.to_bytes(sample_graph())
    graph = archive.from_bytes(data)
    assert str(graph) == str(sample_graph())
    y, sums = qnn.interpret(graph, np.float32([[1, 2], [4, -1]]))
    assert y.tolist() == [[5, -1.25], [2, 4]]
    assert sums.tolist() == [105, 198.75, 107, 202.75]


def test_equal_graphs_give_equal_bytes():
    data = archive.to_bytes(sample_graph())
    assert archive.is_archive(data)
    assert data == archive.to_bytes(sample_graph()) == archive.to_bytes(archive.from_bytes(data))


class Side(enum.Enum):
    LEFT = 0
    RIGHT = 1


class Pair(NamedTuple):
    side: Side
    weight: float


@attrs.frozen
class Part:
    qtype: qnn.QType | None
    pairs: tuple[Pair, ...]


@qnn.define_op("test_archive.anything")
@attrs.frozen
class Anything(qnn.Op):
    part: Part | None = None
    _loose: object = None

    def infer(self, x):
        return x


def reloaded(op):
    x = qnn.input("x", (2,), "float32")
    return archive.from_bytes(archive.to_bytes(qnn.Graph([x], [op(x)]))).nodes[0].op


N = Dim.named("n")


@pytest.mark.parametrize(
    "value",
    [True, 2**70, 1.0, 0.1, -np.inf, "é\n", b"\0\1", np.float32(0.1), np.dtype("uint16")]
    + [((), (1, None)), (N * N + 3) // 2 - N % 7, qnn.ir.dims.maximum(N, 4)]
    + [qnn.QType("uint32", 1e-300, [0, 2**32 - 1], axis=-1)],
    ids=repr,
)
def test_attrs_keep_their_values_and_types(value):
    found = reloaded(Anything(loose=value))._loose
    assert found == value
    assert type(found) is type(value)


def test_annotated_enums_and_records_reload():
    op = Anything(Part(qnn.QType("int8", 0.1), (Pair(Side.RIGHT, 0.5),)))
    assert reloaded(op) == op
    assert type(reloaded(op).part.pairs[0]) is Pair


def test_an_attr_that_cannot_be_read_back_is_refused_when_writing():
    with pytest.raises(qnn.UnsupportedError, match="test_archive.anything .* frozenset"):
        reloaded(Anything(loose=frozenset()))


def edited(change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(SAMPLE) as source:
        document, arrays = json.loads(source.read("graph.json")), source.read("arrays.bin")
    change(document)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as result:
        result.writestr("graph.json", json.dumps(document))
        result.writestr("arrays.bin", arrays)
    return file.getvalue()


def first_node(**changes):
    return lambda document: document["graph"]["nodes"][0].update(changes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(version=3), "has version 3; this qnn reads versions 1 to 2"),
        (lambda d: d.pop("qtypes"), "'qtypes' is missing"),
        (lambda d: d["arrays"][0].update(offset=10**6), "is not within"),
        (lambda d: d["arrays"][0].update(shape=[-1]), "is not within"),
        (lambda d: d["arrays"][0].update(dtype="object"), "'object' is not a dtype"),
        (lambda d: d["qtypes"][0].update(scale=-1), "finite and positive"),
        (lambda d: d["graph"]["constants"][0].update(shape=[2, 3]), r"holds int8\[2, 2\]"),
        (first_node(inputs=[7]), "index 7 is out of range"),
        (first_node(inputs=[-1]), "index -1 is out of range"),
        (first_node(inputs=[2]), "takes a float tensor"),
        (first_node(attrs={"out": 3}), "Quantize.out is 3; expected QType"),
        (first_node(attrs={"colour": 3}), "no attr 'colour'"),
        (first_node(attrs={"out": {"record": ["Popen", {}]}}), "'Popen' is missing"),
        (first_node(op="acme.gone"), "not defined: acme.gone"),
    ],
)
def test_a_wrong_document_is_refused(change, message):
    with pytest.raises(qnn.QnnError, match=message):
        archive.from_bytes(edited(change))


def test_a_wrong_container_is_refused():
    data = SAMPLE.read_bytes()
    with pytest.raises(qnn.ModelError, match="truncated or damaged"):
        archive.from_bytes(data[:-30])
    with pytest.raises(qnn.ModelError, match="Bad CRC"):
        archive.from_bytes(data.replace(b'"batch"', b'"botch"'))
    with pytest.raises(qnn.ModelError, match="is compressed"):
        archive.from_bytes(edited(lambda _: None, zipfile.ZIP_DEFLATED))
    arrays = io.BytesIO()
    np.savez(arrays, x=[1])
    with pytest.raises(qnn.ModelError, match="holds x.npy; expected a .qnn archive"):
        archive.from_bytes(arrays.getvalue())


def test_float_results_do_not_follow_the_memory_layout_that_saving_loses():
    rng = np.random.default_rng(0)
    weights = np.asfortranarray(rng.standard_normal((256, 10), np.float32))
    weights.flags.writeable = False
    x = qnn.input("x", (1, 256), "float32")
    graph = qnn.Graph([x], [qnn.op.nn.MatMul()(x, qnn.const(weights))])
    data = rng.standard_normal(x.shape, np.float32)
    assert np.array_equal(qnn.interpret(archive.to_bytes(graph), data), qnn.interpret(graph, data))

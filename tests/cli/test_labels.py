from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import qnn
from qnn.cli.data import DataOptions, Dataset

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


def identity(*shape):
    x = qnn.input("x", shape, "float32")
    return qnn.Graph([x], [x])


SCORES, PIXEL = identity("n", 3), identity("n", 1, 1, 3)
ONE_HOT = np.eye(3, dtype="float32")[[2, 0, 1, 1]]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", ONE_HOT)


def photos(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (1, 1), COLOURS.get(Path(name).stem)).save(name)


def labels(source=None, data="x.npy", **options):
    graph = PIXEL if Path(data).is_dir() else SCORES
    found = Dataset(graph, [data], DataOptions(**options)).labels(source, 3)
    return None if found is None else found.tolist()


def listed(text, data="x.npy"):
    Path("labels.txt").write_bytes(text.encode())
    return labels("labels.txt", data)


@pytest.mark.parametrize(
    "text",
    [
        "2\n0\n1\n1",
        "2 0  1 1\n",
        "2,0,1,1",
        "\ufefflabel\r\n2\r\n\r\n0\r\n1\r\n1\r\n",
        "0 2\n1 0\n2 1\n3 1\n",
        "4\t1\n1\t2\n2\t0\n3\t1\n",
        ",0\n0,2\n1,0\n2,1\n3,1\n",
        "Label;id\n2;70\n0;50\n1;60\n1;80\n",
        "d.png 2\nc.png 0\nb.png 1\na.png 1\n",
    ],
)
def test_the_forms_of_a_label_file(text):
    assert listed(text) == [2, 0, 1, 1]


def test_labels_from_savetxt():
    np.savetxt("y.txt", [2, 0, 1, 1], header="the classes")
    np.savetxt("pairs.txt", list(enumerate([2, 0, 1, 1])))
    assert labels("y.txt") == labels("pairs.txt") == [2, 0, 1, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 2\n1 0\n", r"shape \(2,\); expected 4 integers"),
        ("2 0\n0 1\n1 2\n1 3\n", "line 1 of labels.txt has 2 and 0, and the first column does not"),
        ("0 0 2\n1 0 0\n2 0 1\n3 0 1\n", "line 1 of labels.txt has 3 columns; name the one"),
        ("2\n0.5\n1\n1\n", "line 2 of labels.txt has '0.5'; expected a class number"),
        ("2\n0\ncat\n1\n", "line 3 of labels.txt has 'cat'"),
        ("3\n1\n2\n2\n", "from 1 to 3, but the model's classes from 0 to 2; .*subtract 1"),
        ("3\n0\n2\n2\n", "background class"),
        ("2\n-1\n1\n1\n", "a sample without a class"),
        ("2\n70\n1\n1\n", "another data set"),
        ("", "no rows"),
    ],
)
def test_a_doubtful_label_file_is_refused(text, message):
    with pytest.raises(qnn.InputError, match=message):
        listed(text)


def test_rows_are_matched_to_files_by_name():
    photos("p/1.png", "p/10.png", "p/2.png")
    assert listed("2.png 2\n1.png 0\nother.png 0\n10.png 1\n", "p") == [0, 1, 2]
    assert listed("id,label\n1,0\n2,2\n10,1\n", "p") == [0, 1, 2]
    assert listed("2,p\\2.png\n0,./1.png\n1,p/10.png\n", "p") == [0, 1, 2]
    for text in ("2.png 2\n1.png 0\n11.png 1\n", "id,label\n1,0\n2,2\n3,1\n"):
        with pytest.raises(qnn.InputError, match="no line for .*10.png"):
            listed(text, "p")
    with pytest.raises(qnn.InputError, match="line 3 of labels.txt names 1.png again"):
        listed("2.png 2\n1.png 0\n1.png 1\n10.png 1\n", "p")
    photos("q/a/1.png", "q/b/1.png")
    assert listed("b/1.png 0\na/1.png 2\n", "q") == [2, 0]
    with pytest.raises(qnn.InputError, match="fits several files"):
        listed("1.png 0\n2.png 1\n", "q")


@pytest.mark.parametrize("y", [np.float32([2, 0, 1, 1]), np.c_[[2.0, 0, 1, 1]], ONE_HOT])
def test_a_float_y_is_used(y):
    np.savez("data.npz", x=ONE_HOT, y=y)
    assert labels(data="data.npz") == labels("y", "data.npz") == labels("data.npz") == [2, 0, 1, 1]


@pytest.mark.parametrize("odd", [0.5, np.nan])
def test_a_y_that_holds_no_classes_is_not_passed_over_in_silence(odd):
    np.savez("data.npz", x=ONE_HOT, y=[2, odd, 1, 1])
    with pytest.warns(UserWarning, match=f"not measured: 'y' in data.npz has {odd} for sample 1"):
        assert labels(data="data.npz") is None
    with pytest.raises(qnn.InputError, match="for sample 1"):
        labels("y", "data.npz")


def test_named_folders_count_in_sorted_order():
    photos("p/cat/a.png", "p/cat/more/b.png", "p/ant/c.png", "elsewhere/d.png")
    Path("p/bee").symlink_to("../elsewhere")
    Path("p/loop").symlink_to(".")
    with pytest.warns(UserWarning, match="ant=0, bee=1, cat=2"):
        assert labels(data="p") == labels("p", "p") == [0, 1, 2, 2]
        assert labels("p", "p/cat") == [2, 2]
        assert labels(data="p", limit=2) == [0, 1]


def test_folders_that_are_not_the_classes():
    photos("p/cat/a.png", "p/dog/b.png", "q/2023/a.png", "q/2024/b.png", "flat/a.png")
    for data, message in [("p", "2 folders and the model has 3"), ("q", "from 2023 to 2024")]:
        with pytest.warns(UserWarning, match="accuracy is not measured"):
            assert labels(data=data) is None
        with pytest.raises(qnn.InputError, match=message):
            labels(data, data)
    assert labels(data="flat") is None
    with pytest.raises(qnn.InputError, match="in no class folder"):
        labels("flat", "flat")


def test_compare_scores_numbered_folders(command):
    qnn.save(PIXEL, "m.qnn")
    photos("p/0/red.png", "p/2/blue.png", "p/2/green.png", "p/02/blue.png")
    assert command("compare m.qnn m.qnn p --json")["accuracy"] == {"first": 0.75, "second": 0.75}


def test_labels_outside_the_classes_are_refused_everywhere(command):
    qnn.save(SCORES, "m.qnn")
    np.savez("data.npz", x=ONE_HOT, y=[1, 1, 2, 3])
    assert "subtract 1" in command("quantize m.qnn --data data.npz --limit 2 -o q.qnn", code=1)
    assert command("compare m.qnn m.qnn data.npz --labels none --json")["accuracy"] is None
    with pytest.raises(qnn.InputError, match="subtract 1"):
        qnn.ptq.compare(SCORES, SCORES, [ONE_HOT], [1, 1, 2, 3])


@pytest.mark.parametrize("name", ["Label", "y"])
def test_a_table_brings_its_labels(name):
    Path("t.csv").write_text(f"{name},a,b,c\n2,0,0,1\n0,1,0,0\n")
    assert labels(data="t.csv") == labels(name, "t.csv") == [2, 0]

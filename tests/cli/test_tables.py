import numpy as np
import pytest

import qnn
from tests.cli.test_data import INT8, batches, model

ROWS = [[1.5, -2, 3], [4, 5, 0.25]]


@pytest.fixture
def table(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "x.csv").write_bytes(text.encode(encoding))
        return tmp_path / "x.csv"

    return write


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,3\n4,5,.25",
        '\ufeffx, y, z\r\n"1.5", -2, 3\r\n\r\n4, 5, 2.5E-1\r\n,,\r\n',
        "a;b;c\n1,5;-2;3\n4;5;0,25\n",
        "# a comment\n1.5\t-2\t3\n4\t5\t0.25\n",
        "1.5,-2,3,\n4,5,0.25,\n",
        " 1.5  -2  3\n 4  5  0.25\n",
        ",0,1,2\n0,1.5,-2,3\n1,4,5,0.25\n",
        "a,class,b,c\n1.5,cat,-2,3\n4,dog,5,0.25\n",
    ],
)
def test_rows_are_samples(table, text):
    assert np.concatenate(batches(model((1, 3)), table(text))).tolist() == ROWS


@pytest.mark.parametrize("shape", [(3,), ("n", 3), (2, 3), (1, 1, 3), (1, 3, 1), ("n", "m")])
def test_any_vector_input_takes_rows(table, shape):
    found = batches(model(shape), table("1.5,-2,3\n4,5,.25"))
    assert np.concatenate(found, axis=None).reshape(2, 3).tolist() == ROWS


def test_rows_for_integer_inputs(table):
    (found,) = batches(model((1, 2), dtype="int32"), table("7,16777217"))
    assert (found.dtype, found.tolist()) == (np.int32, [[7, 16777217]])
    with pytest.raises(qnn.InputError, match="takes int32"):
        batches(model((1, 2), dtype="int32"), table("7,0.5"))
    with pytest.raises(qnn.InputError, match="--quantize-input"):
        batches(model((2,), dtype=INT8), table("1,2"))
    assert batches(model((2,), dtype=INT8), table("1,2"), quantize_input=True)[0].tolist() == [5, 7]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n4,,6\n", "line 2 of .* has '' in column 2"),
        ("1,NA,3\n4,5,6\n", "line 1 of .* has 'NA' in column 2"),
        ("1,2,3\n\n4,nan,6\n", "line 3 of .* has 'nan'"),
        ("1;2;1,234\n", "has '1,234' in column 3; expected a number such as"),
        ("1,5;2;1.234\n", "has '1,5' in column 1"),
        ("1,2,3\n4,5\n", "line 2 of .* has 2 columns, but line 1 has 3"),
        ("1,2,3,0\n", "has 4 values, but input 'a' takes 3; .*'label'"),
        ("a,b,label\n1,2,0\n", "has 2 values"),
        ("0,1,2\n4,5,6\n", "a sample or the names"),
        ("1,2,3\n#DIV/0!,5,6\n", "line 2 of .* has '#DIV/0!'"),
        ("#N/A,#N/A,#N/A\n4,5,6\n", "line 1 of .* has '#N/A'"),
        ("Title,,\na,b,c\n1,2,3\n", "line 2 of .* keep only one line of column names"),
        ("a,b,c\n", "no rows"),
    ],
)
def test_a_doubtful_table_is_refused(table, text, message):
    with pytest.raises(qnn.InputError, match=message):
        batches(model((1, 3)), table(text))


def test_a_table_is_utf8(table):
    with pytest.raises(qnn.InputError, match="not UTF-8"):
        batches(model((1, 3)), table("1,2,3", "utf-16"))


def test_negative_lists_are_values_of_options(table, command, tmp_path):
    qnn.save(model((1, 3)), tmp_path / "m.qnn")
    options = "--scale -1/2 --mean -0.5,-1.5,-.5 --std -1e0 --interpret --json"
    report = command(f"run {tmp_path / 'm.qnn'} {table('2,4,6')} {options}")
    assert report["outputs"][0]["values"] == [[0.5, 0.5, 2.5]]

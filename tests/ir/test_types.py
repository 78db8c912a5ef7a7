import numpy as np
import pytest

import qnn
from qnn import QType


def test_a_qtype_keeps_its_arguments():
    qtype = QType("uint8", scale=[0.5, 0.25], zero_point=3, axis=-1)
    assert (qtype.dtype, qtype.scale.tolist()) == (np.uint8, [0.5, 0.25])
    assert (qtype.zero_point, qtype.axis) == (3, -1)


def test_qtypes_compare_and_hash_by_value():
    one, same = QType("int8", [1, 2], 0, 0), QType(np.int8, np.float32([1, 2]), [0, 0], 0)
    assert len({one, same}) == 1
    assert one not in (QType("int8", [1, 2], 0, 1), QType("int16", [1, 2], 0, 0), QType("int8", 1))


def test_a_qtype_does_not_follow_the_array_it_was_given():
    scales = np.array([1.0, 2.0])
    qtype = QType("int8", scales, axis=0)
    scales[0] = 9
    assert qtype.scale[0] == 1


def test_real_numbers_round_away_and_saturate():
    qtype = QType("int8", [0.5, 2.0], [1, -1], axis=0)
    integers = qtype.from_real([[0.25, -0.25, 1e9], [3.0, -np.inf, np.nan]])
    assert integers.tolist() == [[2, 0, 127], [1, -128, -128]]
    assert qtype.to_real(integers).tolist() == [[0.5, -0.5, 63], [4, -254, -254]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("float32", 1), "dtype is float32"),
        (("int3", 1), "int3 is not one of"),
        (("int8", 0), "finite and positive"),
        (("int8", np.nan), "finite and positive"),
        (("int8", "big"), "expected a number"),
        (("uint8", 1, -1), "from 0 to 255"),
        (("int8", 1, 0.5), "takes an integer"),
        (("int8", [1, 2]), "needs an axis"),
        (("int8", [1, 2], [0, 0, 0], 0), "2 scales, but 3 zero points"),
        (("int8", [1, 2], 0, 0.0), "axis is 0.0"),
    ],
)
def test_a_wrong_qtype_is_refused(arguments, message):
    with pytest.raises(qnn.GraphError, match=message):
        QType(*arguments)


@pytest.mark.parametrize(
    ("shape", "element", "message"),
    [
        ((-1,), "int8", "negative size"),
        ((1.5,), "int8", "not a size"),
        (3, "int8", "not a sequence"),
        ((3,), QType("int8", [1, 2], axis=0), "has 2 entries"),
        ((2,), QType("int8", [1, 2], axis=1), "out of range"),
    ],
)
def test_a_wrong_tensor_type_is_refused(shape, element, message):
    with pytest.raises(qnn.GraphError, match=f"input 'x': .*{message}"):
        qnn.input("x", shape, element)

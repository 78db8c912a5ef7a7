import numpy as np
import pytest
from flatbuffers import flexbuffers

import qnn
from tests.support.tflite import oracle
from tests.support.tflite.operators import Operand, arrays, build, result

OPTIONS = {
    "max_detections": 12,
    "max_classes_per_detection": 1,
    "num_classes": 40,
    "nms_score_threshold": 0.3,
    "nms_iou_threshold": 0.3,
    "y_scale": 10.0,
    "x_scale": 9.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}


def operands(rng, dtype, scores=41, boxes=150):
    """Crowded boxes, of which a few classes have all the high scores."""
    offsets, anchors = rng.integers(0, 256, (1, boxes, 6)), rng.integers(60, 120, (boxes, 4))
    levels = rng.random((1, boxes, scores)) * rng.choice([1, 0.5], scores, p=[0.1, 0.9])
    if dtype == "uint8":
        parts = [(offsets, 0.02, 128), (levels * 256, 1 / 256, 0), (anchors, 0.006, 0)]
    else:
        parts = [(offsets / 50 - 2.5, None, 0), (levels, None, 0), (anchors * 0.006, None, 0)]
    offsets, levels, anchors = (Operand(data.astype(dtype), *rest) for data, *rest in parts)
    return [offsets, levels, anchors.fixed]


def detector(inputs, custom=None, **changes):
    custom = bytes(flexbuffers.Dumps(OPTIONS | changes)) if custom is None else custom
    return build("TFLite_Detection_PostProcess", inputs, [result("float32")] * 4, custom=custom)


def assert_same_detections(inputs, slots=1, **changes):
    """LiteRT leaves unused slots as it finds them. Return the number of detections."""
    data = detector(inputs, **changes)
    *expected, count = oracle.run(data, arrays(inputs))
    *got, number = qnn.interpret(qnn.load(data), *arrays(inputs))
    assert number.tolist() == count.tolist()
    used = int(count[0]) * slots
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_array_equal(ours[:, :used], theirs[:, :used])
        assert not ours[:, used:].any()
    return int(count[0])


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"max_detections": 100},
        {"nms_iou_threshold": 1.0},
        {"use_regular_nms": True},
        {"use_regular_nms": True, "detections_per_class": 2, "max_detections": 100},
        {"use_regular_nms": True, "max_classes_per_detection": 2, "nms_iou_threshold": 0.05},
    ],
)
def test_detections_are_exact(rng, dtype, changes):
    for scores in (40, 41):
        assert assert_same_detections(operands(rng, dtype, scores), **changes) > 1


@pytest.mark.parametrize("regular", [False, True])
def test_nothing_found(rng, regular):
    changes = {"nms_score_threshold": 1.5, "use_regular_nms": regular}
    assert assert_same_detections(operands(rng, "uint8"), **changes) == 0


def test_several_classes_for_a_box(rng):
    assert assert_same_detections(operands(rng, "float32"), 3, max_classes_per_detection=3) > 1


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"custom": b""}, "its options are damaged"),
        ({"custom": b"\x07\xff\x24\x01"}, "its options are damaged"),
        ({"num_classes": 7}, "has 41 scores for 7 classes"),
        ({"max_detections": -1}, "asks for -1 boxes"),
        ({"h_scale": 0.0}, "four finite numbers, none zero"),
        ({"nms_iou_threshold": 0.0}, "max_overlap is 0.0"),
    ],
)
def test_refusals(rng, changes, message):
    with pytest.raises(qnn.ModelError, match=message):
        qnn.load(detector(operands(rng, "uint8"), **changes))

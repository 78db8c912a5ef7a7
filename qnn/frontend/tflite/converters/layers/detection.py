"""Non-maximum suppression, and the custom operator that ends an SSD detector."""

from math import isfinite
from typing import Any

import numpy as np

from qnn.dtypes import INT32
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value, dims
from qnn.op import nn
from qnn.op.quantized.quantization import Dequantize
from qnn.op.support.checks import require_rank

_DEFAULTS = {"detections_per_class": 100, "use_regular_nms": False}
_COUNTS = ("max_detections", "max_classes_per_detection", "num_classes", *_DEFAULTS)
_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")
_THRESHOLDS = ("nms_score_threshold", "nms_iou_threshold")


def _options(call: TfliteOperator) -> dict[str, Any]:
    call.require(call.custom_bytes, "its options are damaged: there are none")
    options = {}
    for name in (*_COUNTS, *_SCALES, *_THRESHOLDS):
        number = call.custom_option(name, _DEFAULTS.get(name, 0))
        is_usable = isinstance(number, int | float) and (name not in _COUNTS or isfinite(number))
        call.require(is_usable, f"its options are damaged: {name} is no number")
        options[name] = int(number) if name in _COUNTS else float(np.float32(number))
    return options


def _real(x: Value) -> Value:
    return x if x.qtype is None else Dequantize()(x)


def _rows(call: TfliteOperator, index: int, role: str) -> Value:
    x = call.input(index)
    require_rank(role, x.type, 3)
    call.require(dims.may_equal(x.shape[0], 1), f"{role} is {x.type}; expected a batch of one")
    return b.reshape(x, x.shape[1:])


@converter("CUSTOM:TFLite_Detection_PostProcess")
def detection_postprocess(call: TfliteOperator) -> list[Value]:
    options = _options(call)
    offsets, scores = _rows(call, 0, "the box encodings"), _rows(call, 1, "the scores")
    decode = nn.DecodeBoxes(tuple(options[name] for name in _SCALES))
    boxes = decode(_real(b.slice(offsets, 1, 0, 4)), _real(call.input(2)))

    classes, count = options["num_classes"], options["max_detections"]
    background = scores.shape[1] - classes
    call.require(background in (0, 1), f"has {scores.shape[1]} scores for {classes} classes")
    stride = options["max_classes_per_detection"]
    call.require(0 < count * stride < 2**31, f"asks for {count} boxes of {stride} classes")
    per_class = options["detections_per_class"] if options["use_regular_nms"] else None
    labels = min(stride, classes) if per_class is None else 1
    min_score, max_overlap = (options[name] for name in _THRESHOLDS)
    select = nn.SelectDetections(count, min_score, max_overlap, per_class, labels)
    *found, number = select.apply(boxes, _real(b.slice(scores, 1, background, classes)))

    # Each detection has `stride` slots. Suppression by class fills one, and packs those together.
    spare = (
        [(0, 0), (0, stride - labels)] if per_class is None else [(0, count * (stride - 1)), (0, 0)]
    )
    padded = [b.pad(each, [*spare, (0, 0)][: each.rank], 0) for each in found]
    return [
        *(b.reshape(each, (1, -1, *each.shape[2:])) for each in padded),
        b.reshape(number, (1,)),
    ]


@converter("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def suppress(call: TfliteOperator) -> list[Value]:
    """The results have room for the most boxes, and are 0 past the number taken."""
    is_soft, count = call.name.endswith("V5"), dims.product(call.sizes(2))
    rows = [b.reshape(x, (1, *x.shape)) for x in map(call.input, range(2))]
    limits = [b.reshape(call.input(index), ()) for index in range(3, 5 + is_soft)]
    results = nn.NonMaxSuppression(count, strict=True).apply(*rows, *limits)
    indices, scores = (b.reshape(each, (count,)) for each in results)
    taken = b.reshape(b.reduce("sum", b.cast(b.ge(indices, 0), INT32), [0]), ())
    return [b.max(indices, 0), *[scores] * is_soft, taken]

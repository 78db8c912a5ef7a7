"""Imports a custom TFLite operator, with its options.

Run it with `python examples/extending/tflite_converter.py`.
"""

import flatbuffers
import numpy as np
import tflite
from flatbuffers import flexbuffers

import qnn
from qnn.frontend.tflite import converter


@converter("CUSTOM:ChannelShuffle")
def channel_shuffle(call):
    """Deal the channels of `groups` groups out in turn, as ShuffleNet does."""
    x, groups = call.input(0), call.custom_option("groups")
    *rest, channels = x.shape
    if groups < 1 or channels % groups:
        return call.decline(f"{channels} channels do not make {groups} groups")
    grouped = qnn.op.reshape(x, (*rest, groups, channels // groups))
    dealt = qnn.op.transpose(grouped, (*range(len(rest)), x.rank, x.rank - 1))
    return qnn.op.requantize(qnn.op.reshape(dealt, x.shape), call.out_qtype())


def model_file(groups):
    """A file of that one operator, from int8 in the scale 0.5 to int8 in the scale 0.25."""
    builder = flatbuffers.Builder()

    def table(kind, **fields):
        getattr(tflite, f"{kind}Start")(builder)
        for name, value in fields.items():
            getattr(tflite, f"{kind}Add{name}")(builder, value)
        return builder.EndObject()

    def tables(*offsets):
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def numbers(*values, dtype="int32"):
        return builder.CreateNumpyVector(np.array(values, dtype))

    def tensor(name, scale):
        scales, zero_points = numbers(scale, dtype="float32"), numbers(0, dtype="int64")
        return table(
            "Tensor",
            Name=builder.CreateString(name),
            Shape=numbers(1, 6),
            Type=tflite.TensorType.INT8,
            Quantization=table("QuantizationParameters", Scale=scales, ZeroPoint=zero_points),
        )

    ports = {"Inputs": numbers(0), "Outputs": numbers(1)}
    options = builder.CreateByteVector(flexbuffers.Dumps({"groups": groups}))
    operators = tables(table("Operator", CustomOptions=options, **ports))
    tensors = tables(tensor("x", 0.5), tensor("y", 0.25))
    code = table(
        "OperatorCode",
        DeprecatedBuiltinCode=tflite.BuiltinOperator.CUSTOM,
        CustomCode=builder.CreateString("ChannelShuffle"),
    )
    root = table(
        "Model",
        Version=3,
        OperatorCodes=tables(code),
        Subgraphs=tables(table("SubGraph", Tensors=tensors, Operators=operators, **ports)),
        Buffers=tables(table("Buffer")),
    )
    builder.Finish(root, b"TFL3")
    return bytes(builder.Output())


def main():
    y = qnn.compile(model_file(groups=2))(np.int8([[1, 2, 3, 10, 20, 100]]))
    print(y)
    assert y.tolist() == [[2, 20, 4, 40, 6, 127]]
    try:
        qnn.load(model_file(groups=4))
    except qnn.UnsupportedError as error:
        print(error)
    else:
        raise AssertionError("the converter should have declined")


if __name__ == "__main__":
    main()

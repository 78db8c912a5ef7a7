"""The float ops. Apply one as `nn.Conv2d(strides=(2, 2))(x, w, bias)`."""

from qnn.op.nn.assumption import Assume
from qnn.op.nn.cumulative import Cumulative
from qnn.op.nn.elementwise.activation import (
    Clip,
    Elu,
    Gelu,
    HardSigmoid,
    HardSwish,
    LeakyRelu,
    Mish,
    Relu,
    Sigmoid,
    Silu,
    Softplus,
    Softsign,
    Tanh,
)
from qnn.op.nn.elementwise.arithmetic import (
    Add,
    Div,
    Maximum,
    Minimum,
    Mul,
    Pow,
    PRelu,
    SquaredDifference,
    Sub,
)
from qnn.op.nn.elementwise.functions import (
    Abs,
    Atan,
    Cos,
    Erf,
    Exp,
    Expm1,
    Log,
    Log1p,
    Neg,
    Reciprocal,
    Round,
    Rsqrt,
    Sign,
    Sin,
    Sqrt,
    Square,
)
from qnn.op.nn.elementwise.narrowing import Narrow
from qnn.op.nn.layers.attention import Attention
from qnn.op.nn.layers.conv3d import Conv3d, Conv3dTranspose
from qnn.op.nn.layers.fourier import Dft, Stft
from qnn.op.nn.layers.linear import Conv2d, Conv2dTranspose, Dense, MatMul
from qnn.op.nn.layers.normalization import BatchNorm, LayerNorm, LogSoftmax, Softmax
from qnn.op.nn.layers.pool import AveragePool2d, MaxPool2d
from qnn.op.nn.layers.recurrent import Gru, Lstm, Rnn
from qnn.op.nn.layers.regions import RoiAlign
from qnn.op.nn.layers.resize import Resize, ResizeNearest
from qnn.op.nn.movement.blocks import DepthToSpace, SpaceToDepth, Tile
from qnn.op.nn.movement.gather import GatherElements, GatherND, OneHot, ReverseSequence
from qnn.op.nn.movement.pad import Pad
from qnn.op.nn.movement.scatter import ScatterElements, ScatterND, UpdateCache
from qnn.op.nn.random import Random
from qnn.op.nn.reduction import ArgMax, ArgMin, Mean, Prod, ReduceMax, ReduceMin, Sum
from qnn.op.nn.selection.compaction import NonZero, Unique
from qnn.op.nn.selection.detection import DecodeBoxes, SelectDetections
from qnn.op.nn.selection.ranking import TopK
from qnn.op.nn.selection.suppression import NonMaxSuppression

__all__ = [
    "Abs",
    "Add",
    "ArgMax",
    "ArgMin",
    "Assume",
    "Atan",
    "Attention",
    "AveragePool2d",
    "BatchNorm",
    "Clip",
    "Conv2d",
    "Conv2dTranspose",
    "Conv3d",
    "Conv3dTranspose",
    "Cos",
    "Cumulative",
    "DecodeBoxes",
    "Dense",
    "DepthToSpace",
    "Dft",
    "Div",
    "Elu",
    "Erf",
    "Exp",
    "Expm1",
    "GatherElements",
    "GatherND",
    "Gelu",
    "Gru",
    "HardSigmoid",
    "HardSwish",
    "LayerNorm",
    "LeakyRelu",
    "Log",
    "Log1p",
    "LogSoftmax",
    "Lstm",
    "MatMul",
    "MaxPool2d",
    "Maximum",
    "Mean",
    "Minimum",
    "Mish",
    "Mul",
    "Narrow",
    "Neg",
    "NonMaxSuppression",
    "NonZero",
    "OneHot",
    "PRelu",
    "Pad",
    "Pow",
    "Prod",
    "Random",
    "Reciprocal",
    "ReduceMax",
    "ReduceMin",
    "Relu",
    "Resize",
    "ResizeNearest",
    "ReverseSequence",
    "Rnn",
    "RoiAlign",
    "Round",
    "Rsqrt",
    "ScatterElements",
    "ScatterND",
    "SelectDetections",
    "Sigmoid",
    "Sign",
    "Silu",
    "Sin",
    "Softmax",
    "Softplus",
    "Softsign",
    "SpaceToDepth",
    "Sqrt",
    "Square",
    "SquaredDifference",
    "Stft",
    "Sub",
    "Sum",
    "Tanh",
    "Tile",
    "TopK",
    "Unique",
    "UpdateCache",
]

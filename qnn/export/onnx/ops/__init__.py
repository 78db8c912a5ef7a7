"""How each op is written, one family a file. Importing this package registers them all."""

from qnn.export.onnx.ops import (  # noqa: F401
    blocked,
    control,
    elementwise,
    float_layers,
    float_math,
    indexing,
    kernels,
    layers,
    movement,
    quantization,
    recurrent,
    sums,
)

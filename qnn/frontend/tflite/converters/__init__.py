"""One family of operators a file. Importing a file registers its converters."""

from qnn.frontend.tflite.converters import (  # noqa: F401
    activations,
    arithmetic,
    arrangement,
    linear,
    lstm,
    pooling,
    quantization,
    svdf,
    variables,
)

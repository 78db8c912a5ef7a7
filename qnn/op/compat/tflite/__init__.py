"""The arithmetic of LiteRT's and tflite-micro's reference kernels."""

from qnn.op.compat.tflite import arithmetic, forms, lstm, pooling, sigmoids, softmax

__all__ = ["arithmetic", "forms", "lstm", "pooling", "sigmoids", "softmax"]

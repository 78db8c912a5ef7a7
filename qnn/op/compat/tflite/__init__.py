"""The arithmetic of LiteRT's and tflite-micro's reference kernels."""

from qnn.op.compat.tflite import arithmetic, lstm, pooling, sigmoids, softmax

__all__ = ["arithmetic", "lstm", "pooling", "sigmoids", "softmax"]
